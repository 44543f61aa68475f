#include "cli/screen.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/fd.h"
#include "base/text.h"

namespace stoker::cli {
namespace {

// The alternate screen, no cursor and no wrapping of lines; and back.
constexpr std::string_view kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr std::string_view kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";
constexpr std::array kEndingSignals{SIGINT, SIGQUIT, SIGTERM, SIGHUP};

termios original_mode;

void give_back() {
  ::tcsetattr(STDOUT_FILENO, TCSANOW, &original_mode);
  std::ignore = ::write(STDOUT_FILENO, kLeave.data(), kLeave.size());
}

// A handler, not a flag to poll, so that Ctrl-C works while a supervisor is slow to answer.
void give_back_and_exit(int /*signal*/) {
  give_back();
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace

Screen::Screen() : keyboard_(::isatty(STDIN_FILENO) != 0 ? STDIN_FILENO : -1) {
  if (::tcgetattr(STDOUT_FILENO, &original_mode) != 0) fail_errno("cannot use the terminal");
  for (const int number : kEndingSignals) std::ignore = std::signal(number, give_back_and_exit);
  termios mode = original_mode;
  mode.c_lflag &= ~(ICANON | ECHO);
  mode.c_cc[VMIN] = 1;
  mode.c_cc[VSUSP] = _POSIX_VDISABLE;  // a suspended process would leave the shell this screen
  ::tcsetattr(STDOUT_FILENO, TCSANOW, &mode);
  write_all(STDOUT_FILENO, kEnter, "the terminal");
}

Screen::~Screen() {
  give_back();
  for (const int number : kEndingSignals) std::ignore = std::signal(number, SIG_DFL);
}

void Screen::draw(std::string_view text) const {  // NOLINT(readability-convert-member-functions-to-static)
  winsize size{};
  ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  std::string frame;
  int row = 0;
  for (const std::string_view line : split(text, '\n')) {
    if (size.ws_row != 0 && row == size.ws_row) break;
    frame += formatted("\x1b[{}H\x1b[K{}", ++row, line);
  }
  write_all(STDOUT_FILENO, frame + "\x1b[J", "the terminal");
}

char Screen::wait_for_key(Duration limit) {
  pollfd input{.fd = keyboard_, .events = POLLIN};
  char key = 0;
  if (::poll(&input, 1, static_cast<int>(to_ms(limit))) > 0 && ::read(keyboard_, &key, 1) != 1) keyboard_ = -1;
  return key;
}

}  // namespace stoker::cli

#include "cli/delegate.h"

#include <unistd.h>

#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/install.h"

namespace stoker::cli {
namespace {

// How many arguments are flags of `stoker` itself, ahead of the command.
size_t count_leading_flags(const std::vector<std::string>& arguments) {
  size_t count = 0;
  while (count < arguments.size() && arguments[count].starts_with("--")) {
    count += arguments[count] == "--state-dir" || arguments[count] == "--snapshot-dir" ? 2 : 1;
  }
  return std::min(count, arguments.size());
}

[[noreturn]] void exec(std::vector<std::string> command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  ::execv(argv.front(), argv.data());
  fail_errno("cannot run {}", command.front());
}

std::string gpu_program(const std::string& name) {
  std::string path = own_program(name);
  if (!fs::exists(path)) fail("this Stoker was built without the CUDA toolkit, so it has no GPU kernels");
  return path;
}

}  // namespace

void exec_if_delegated(const std::vector<std::string>& arguments) {
  const auto flags = std::span(arguments).first(count_leading_flags(arguments));
  const auto words = std::span(arguments).subspan(flags.size());
  const std::string benchmark = words.size() >= 2 && words[0] == "bench" ? words[1] : "";

  std::vector<std::string> command;
  if (benchmark == "recovery" || benchmark == "serve") {
    command = {own_program("stoker-bench"), benchmark};
  } else if (benchmark == "kernels") {
    command = {gpu_program("stoker-bench-kernels")};
  } else if (!words.empty() && words[0] == "tune") {
    command = {gpu_program("stoker-tune")};
  } else {
    return;
  }
  command.insert(command.end(), flags.begin(), flags.end());
  command.insert(command.end(), words.begin() + (benchmark.empty() ? 1 : 2), words.end());
  exec(std::move(command));
}

}  // namespace stoker::cli

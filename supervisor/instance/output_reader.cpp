#include "supervisor/instance/output_reader.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/text.h"
#include "base/units.h"

namespace stoker {
namespace {

constexpr size_t kRememberedLines = 20;
constexpr size_t kMaxLineBytes = 16 * kKiB;
// Small, since each line of a block costs a write to the log.
constexpr size_t kBlockBytes = 512;
constexpr auto kLongestTurn = std::chrono::microseconds(200);
constexpr int kShareOfTime = 10;
// The rest that may be owed before reading stops.
constexpr auto kLongestDebt = std::chrono::seconds(1);

}  // namespace

OutputReader::OutputReader(UniqueFd pipe, OnLine on_line)
    : pipe_(std::move(pipe)),
      on_line_(std::move(on_line)),
      rest_([this] { watch_.want(true, false); }),
      watch_(pipe_.get(), [this] { take_turn(); }) {
  watch_.want(true, false);
}

void OutputReader::take_turn() {
  const Instant began = Clock::now();
  bool more = true;
  while (more && Clock::now() < began + kLongestTurn) more = read_some();
  rested_at_ = std::max(rested_at_, began) + kShareOfTime * (Clock::now() - began);
  if (rested_at_ <= after(kLongestDebt)) return;
  watch_.want(false, false);
  rest_.set(rested_at_ - kLongestDebt);
}

void OutputReader::finish() {
  // No more than is there now, because a child of the process may still be writing.
  int left_bytes = 0;
  ::ioctl(pipe_.get(), FIONREAD, &left_bytes);
  while (left_bytes > 0 && read_some()) left_bytes -= kBlockBytes;
  end_line();
}

bool OutputReader::read_some() {
  std::array<char, kBlockBytes> block{};
  const ssize_t got = TEMP_FAILURE_RETRY(::read(pipe_.get(), block.data(), block.size()));
  if (got == 0 || (got < 0 && errno != EAGAIN)) watch_.want(false, false);
  if (got <= 0) return false;
  for (const char letter : std::string_view(block.data(), static_cast<size_t>(got))) {
    const bool ends_line = letter == '\n' || letter == '\r';  // progress bars end theirs with a carriage return
    if (!ends_line) line_ += letter;
    if (ends_line || line_.size() == kMaxLineBytes) end_line();
  }
  return true;
}

void OutputReader::end_line() {
  if (line_.empty()) return;
  last_lines_.push_back(one_line(std::exchange(line_, {})));
  if (last_lines_.size() > kRememberedLines) last_lines_.pop_front();
  on_line_(last_lines_.back());
}

}  // namespace stoker

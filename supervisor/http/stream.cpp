#include "supervisor/http/stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>

namespace stoker {

Stream::Stream(UniqueFd socket, std::optional<Duration> write_timeout)
    : socket_(std::move(socket)),
      write_timeout_(write_timeout),
      // The kernel reports room only when there is much of it, so a slow reader gets a last try.
      write_timer_([this] {
        if (!send_queued()) abort();
      }),
      watch_(socket_.get(), [this] {
        if (blocked_) send_queued();
        receive();
      }) {
  const int on = 1;
  ::setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  update_watch();
}

void Stream::consume(size_t bytes) {
  input_.erase(0, bytes);
  update_watch();
}

void Stream::receive() {
  static thread_local std::array<char, kReadAheadBytes> block;
  if (!input_ended_ && input_.size() < kReadAheadBytes) {
    const ssize_t got = TEMP_FAILURE_RETRY(::recv(fd(), block.data(), block.size() - input_.size(), 0));
    if (got >= 0 || errno != EAGAIN) {
      input_ended_ = got <= 0;
      if (got > 0) append(input_, {block.data(), static_cast<size_t>(got)});
      if (got < 0) break_output();
      changed_.notify_all();
    }
  }
  update_watch();
}

Task<bool> Stream::wait_for_input(Instant deadline) {
  return changed_.until([this] { return !input_.empty() || input_ended_; }, deadline);
}

void Stream::queue(std::string_view bytes) {
  if (!broken_) append(output_, bytes);
}

void Stream::append(std::string& buffer, std::string_view bytes) {
  try {
    buffer.append(bytes);
  } catch (const std::bad_alloc&) {
    cut();
  }
}

void Stream::queue_chunk(std::string_view bytes) {
  std::array<char, 2 * sizeof(size_t)> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), bytes.size(), 16).ptr;
  queue({digits.data(), end});
  queue("\r\n");
  queue(bytes);
  queue("\r\n");
}

void Stream::flush() {
  if (!blocked_ && queued_bytes() > 0) send_queued();
}

// False if the kernel took nothing.
bool Stream::send_queued() {
  const ssize_t sent = TEMP_FAILURE_RETRY(::send(fd(), &output_[sent_bytes_], queued_bytes(), MSG_NOSIGNAL));
  if (sent < 0 && errno != EAGAIN) {
    break_output();
    return false;
  }
  if (sent > 0) sent_bytes_ += static_cast<size_t>(sent);
  if (sent_bytes_ >= queued_bytes()) output_.erase(0, std::exchange(sent_bytes_, 0));

  const bool was_blocked = std::exchange(blocked_, queued_bytes() > 0);
  if (!was_blocked && !blocked_) return true;
  if (write_timeout_ && (sent > 0 || !was_blocked)) write_timer_.set(blocked_ ? after(*write_timeout_) : kNever);
  if (was_blocked && sent > 0) changed_.notify_all();
  update_watch();
  return sent > 0;
}

Task<> Stream::drained(size_t max_bytes) {
  while (queued_bytes() > max_bytes) co_await changed_.wait();
}

void Stream::end_output() { ::shutdown(fd(), SHUT_WR); }

void Stream::look_for_reset() {
  pollfd socket{.fd = fd()};
  if (!broken_ && ::poll(&socket, 1, 0) > 0) break_output();
}

void Stream::abort() {
  if (before_abort) before_abort();
  cut();
}

void Stream::cut() {
  ::shutdown(fd(), SHUT_RDWR);
  input_ended_ = true;
  break_output();
}

void Stream::shrink() {
  constexpr size_t kKeptBytes = 4096;
  if (input_.empty() && input_.capacity() > kKeptBytes) input_.shrink_to_fit();
  if (output_.empty() && output_.capacity() > kKeptBytes) output_.shrink_to_fit();
}

void Stream::break_output() {
  broken_ = true;
  blocked_ = false;
  output_.clear();
  sent_bytes_ = 0;
  write_timer_.set(kNever);
  changed_.notify_all();
  update_watch();
}

void Stream::update_watch() { watch_.want(!input_ended_ && input_.size() < kReadAheadBytes, blocked_); }

}  // namespace stoker

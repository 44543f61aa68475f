#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/fd.h"
#include "supervisor/async/loop.h"
#include "supervisor/async/wait.h"

namespace stoker {

// A connected socket on the event loop, with a buffer each way. It reads ahead by a bounded amount, which is how a
// hang-up is noticed while nobody is reading. No call waits or calls back, except through its Task. If a buffer
// cannot be allocated, the stream is aborted.
class Stream {
 public:
  static constexpr size_t kReadAheadBytes = size_t{32} * 1024;

  // The stream breaks when the peer has taken none of the queued output for `write_timeout`.
  explicit Stream(UniqueFd socket, std::optional<Duration> write_timeout = std::nullopt);
  Stream(Stream&&) = delete;

  // Valid until the next wait.
  std::string_view input() const { return input_; }
  void consume(size_t bytes);
  // Takes in now what has already arrived.
  void receive();
  // Waits for input or its end. False if the deadline came first.
  Task<bool> wait_for_input(Instant deadline);

  // Puts bytes in front of the input, as if they had arrived first.
  void unread(std::string_view bytes) { input_.insert(0, bytes); }

  void queue(std::string_view bytes);
  void queue_chunk(std::string_view bytes);  // in HTTP's chunked coding; an empty one ends the body
  void flush();
  std::string_view unsent() const { return std::string_view(output_).substr(sent_bytes_); }
  // Waits until no more than `max_bytes` are queued.
  Task<> drained(size_t max_bytes = kWindowBytes);

  // Tells the peer that no more will come. Call it once the output has drained.
  void end_output();
  // Drops the output and ends both directions, as if the peer had gone.
  void abort();
  std::function<void()> before_abort;  // the last chance to send
  // Once the input has ended nothing watches the socket, so this looks whether the peer has reset it.
  void look_for_reset();
  // Gives back the memory that a large message needed.
  void shrink();

  bool input_ended() const { return input_ended_; }  // nothing will follow what input() holds
  bool broken() const { return broken_; }            // nothing more can be sent
  int fd() const { return socket_.get(); }

  // Notified when input arrives or ends, when output that had to wait has gone, and when the stream breaks.
  Condition& changed() { return changed_; }

 private:
  static constexpr size_t kWindowBytes = size_t{128} * 1024;

  size_t queued_bytes() const { return output_.size() - sent_bytes_; }
  void append(std::string& buffer, std::string_view bytes);
  void cut();
  bool send_queued();
  void break_output();
  void update_watch();

  UniqueFd socket_;
  std::optional<Duration> write_timeout_;
  std::string input_;
  std::string output_;
  size_t sent_bytes_ = 0;  // of `output_`
  bool blocked_ = false;   // the kernel's buffer was full at the last try
  bool input_ended_ = false;
  bool broken_ = false;
  Condition changed_;
  Timer write_timer_;
  FdWatch watch_;
};

}  // namespace stoker

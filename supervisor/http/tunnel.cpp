#include "supervisor/http/tunnel.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/finally.h"

namespace stoker {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kGoingAway = "\x88\x02\x03\xe9";
constexpr std::string_view kGoingAwayMasked = "\x88\x82\0\0\0\0\x03\xe9"sv;  // as a client sends it
constexpr std::string_view kInternalError = "\x88\x02\x03\xf3";

// Follows the frames of one direction (RFC 6455, section 5.2).
class FrameTracker {
 public:
  // True if the bytes hold any part of a message, as opposed to control frames.
  bool feed(std::string_view bytes) {
    bool message = false;
    while (!bytes.empty()) {
      size_t used = std::min<uint64_t>(payload_left_, bytes.size());
      payload_left_ -= used;
      if (used == 0) {
        add_to_header(bytes.front());
        used = 1;
      }
      message = message || opcode_ < kClose;
      bytes.remove_prefix(used);
    }
    return message;
  }

  // Whether a close frame could be sent now, and would be the first.
  bool can_close() const { return header_.empty() && payload_left_ == 0 && !closed_; }

 private:
  static constexpr int kClose = 8;

  void add_to_header(char byte) {
    header_ += byte;
    opcode_ = header_[0] & 0x0f;
    closed_ = closed_ || opcode_ == kClose;
    if (header_.size() < 2) return;
    const int short_length = header_[1] & 0x7f;
    const size_t length_bytes = short_length == 127 ? 8 : short_length == 126 ? 2 : 0;
    const size_t mask_bytes = (header_[1] & 0x80) != 0 ? 4 : 0;
    if (header_.size() < 2 + length_bytes + mask_bytes) return;
    payload_left_ = length_bytes == 0 ? short_length : 0;
    for (size_t i = 0; i < length_bytes; ++i) payload_left_ = payload_left_ << 8 | static_cast<uint8_t>(header_[2 + i]);
    header_.clear();
  }

  std::string header_;
  uint64_t payload_left_ = 0;
  int opcode_ = 0;
  bool closed_ = false;
};

class Tunnel {
 public:
  Tunnel(Stream& client, Stream& program, TunnelIdleness idleness)
      : client_(client), program_(program), idleness_(std::move(idleness)) {}

  Task<> run() {
    program_.before_abort = [this] { say_going_away(); };
    const Finally unhook([this] { program_.before_abort = nullptr; });
    Task<> up = pump(client_, program_, upward_, idleness_.after_question);
    Task<> down = pump(program_, client_, downward_, idleness_.after_answer);
    up.start();
    down.start();
    while (!up.done() && !down.done() && !going_away_) {
      if (Clock::now() >= idle_from_) set_idle(true);
      if (idle_ && idleness_.must_close()) {
        say_going_away();
      } else {
        co_await client_.changed().wait(idle_ ? kNever : std::min(idle_from_, after(idleness_.after_answer)));
      }
    }
    if (!going_away_ && !client_.input_ended()) send_close(client_, downward_, kInternalError);
  }

 private:
  // Passes bytes on until `from` has ended and all that it sent has left.
  Task<> pump(Stream& from, Stream& to, FrameTracker& frames, Duration quiet) {
    while (!to.broken()) {
      co_await from.wait_for_input(kNever);
      if (from.input().empty() || going_away_) break;
      if (frames.feed(from.input())) {
        idle_from_ = after(quiet);
        set_idle(false);
      }
      to.queue(from.input());
      from.consume(from.input().size());
      to.flush();
      co_await to.drained(0);
    }
    client_.changed().notify_all();
  }

  void set_idle(bool idle) {
    if (idle == std::exchange(idle_, idle)) return;
    if (idleness_.on_change) idleness_.on_change(idle);
    client_.changed().notify_all();
  }

  static void send_close(Stream& to, const FrameTracker& frames, std::string_view frame) {
    if (!frames.can_close()) return;
    to.queue(frame);
    to.flush();
  }

  void say_going_away() {
    if (std::exchange(going_away_, true)) return;
    send_close(client_, downward_, kGoingAway);
    send_close(program_, upward_, kGoingAwayMasked);
    client_.changed().notify_all();
  }

  Stream& client_;
  Stream& program_;
  TunnelIdleness idleness_;
  FrameTracker upward_;
  FrameTracker downward_;
  Instant idle_from_ = after(idleness_.after_answer);
  bool idle_ = false;
  bool going_away_ = false;
};

}  // namespace

Task<> run_tunnel(Stream& client, Stream& program, TunnelIdleness idleness) {
  Tunnel tunnel(client, program, std::move(idleness));
  co_await tunnel.run();
}

}  // namespace stoker

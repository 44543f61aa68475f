#include "ipc/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "base/units.h"

namespace stoker {
namespace {

struct Header {
  uint32_t payload_bytes;
  uint16_t type;
  uint16_t fds;
};

constexpr size_t kMaxPayloadBytes = kGiB;
constexpr size_t kMaxFds = 253;  // the kernel's limit for one sendmsg

struct alignas(cmsghdr) FdBuffer {
  std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> bytes{};
};

void wait_for(int fd, int16_t events) {
  pollfd watch{.fd = fd, .events = events};
  if (TEMP_FAILURE_RETRY(::poll(&watch, 1, -1)) < 0) fail_errno("cannot wait for a channel");
}

ssize_t send_with_fds(int socket, iovec bytes, const std::vector<UniqueFd>& fds) {
  FdBuffer buffer;
  msghdr message{.msg_iov = &bytes, .msg_iovlen = 1};
  if (!fds.empty()) {
    message.msg_control = buffer.bytes.data();
    message.msg_controllen = CMSG_SPACE(fds.size() * sizeof(int));
    cmsghdr* control = CMSG_FIRSTHDR(&message);
    control->cmsg_len = CMSG_LEN(fds.size() * sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    for (size_t i = 0; i < fds.size(); ++i) {
      const int fd = fds[i].get();
      std::memcpy(CMSG_DATA(control) + i * sizeof fd, &fd, sizeof fd);
    }
  }
  return TEMP_FAILURE_RETRY(::sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

}  // namespace

void Channel::send(Frame frame) {
  queue(std::move(frame));
  while (!flush()) wait_for(fd(), POLLOUT);
}

void Channel::queue(Frame frame) {
  if (frame.payload.size() > kMaxPayloadBytes || frame.fds.size() > kMaxFds) {
    fail("cannot send a message of {} bytes and {} descriptors", frame.payload.size(), frame.fds.size());
  }
  const Header header{static_cast<uint32_t>(frame.payload.size()), frame.type, static_cast<uint16_t>(frame.fds.size())};
  if (outgoing_.empty() || !frame.fds.empty() || outgoing_.back().sent > 0) {
    outgoing_.push_back({.fds = std::move(frame.fds)});
  }
  std::string& bytes = outgoing_.back().bytes;
  bytes.reserve(bytes.size() + sizeof header + frame.payload.size());  // a failure must not leave half a frame
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(frame.payload);
}

bool Channel::flush() {
  while (!outgoing_.empty()) {
    Chunk& chunk = outgoing_.front();
    const ssize_t sent = send_with_fds(fd(), {&chunk.bytes[chunk.sent], chunk.bytes.size() - chunk.sent}, chunk.fds);
    if (sent >= 0) {
      chunk.fds.clear();
      chunk.sent += static_cast<size_t>(sent);
      if (chunk.sent == chunk.bytes.size()) outgoing_.pop_front();
    } else if (errno == EAGAIN) {
      return false;
    } else if (errno == EPIPE || errno == ECONNRESET) {
      outgoing_.clear();  // the receiving side reports the loss
    } else {
      fail_errno("cannot write to a channel");
    }
  }
  return true;
}

std::optional<Frame> Channel::receive() {
  while (true) {
    if (auto frame = try_receive()) return frame;
    if (peer_gone_) return std::nullopt;
    wait_for(fd(), POLLIN);
  }
}

std::optional<Frame> Channel::try_receive() {
  while (true) {
    if (auto frame = take_frame()) return frame;
    if (!read_more()) return std::nullopt;
  }
}

std::optional<Frame> Channel::take_frame() {
  const std::string_view unread = std::string_view(incoming_).substr(consumed_);
  Header header{};
  if (unread.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, unread.data(), sizeof header);
  if (header.payload_bytes > kMaxPayloadBytes) fail("a message claims to have {} bytes", header.payload_bytes);
  if (unread.size() < sizeof header + header.payload_bytes) return std::nullopt;
  if (header.fds > incoming_fds_.size()) fail("a message arrived without its descriptors; are too many files open?");

  Frame frame{.type = header.type, .payload = std::string(unread.substr(sizeof header, header.payload_bytes))};
  for (int i = 0; i < header.fds; ++i) {
    frame.fds.push_back(std::move(incoming_fds_.front()));
    incoming_fds_.pop_front();
  }
  consumed_ += sizeof header + header.payload_bytes;
  return frame;
}

bool Channel::read_more() {
  if (peer_gone_) return false;
  incoming_.erase(0, std::exchange(consumed_, 0));

  std::array<char, 64 * kKiB> block;  // not zeroed: this is on the path of every token
  FdBuffer buffer;
  iovec bytes{block.data(), block.size()};
  msghdr message{
      .msg_iov = &bytes, .msg_iovlen = 1, .msg_control = buffer.bytes.data(), .msg_controllen = buffer.bytes.size()};
  const ssize_t got = TEMP_FAILURE_RETRY(::recvmsg(fd(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
  if (got < 0 && errno == EAGAIN) return false;
  if (got < 0 && errno != ECONNRESET) fail_errno("cannot read from a channel");
  if (got <= 0) {
    peer_gone_ = true;
    return false;
  }
  for (cmsghdr* control = CMSG_FIRSTHDR(&message); control != nullptr; control = CMSG_NXTHDR(&message, control)) {
    if (control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at) < control->cmsg_len; at += sizeof(int)) {
      int received = -1;
      std::memcpy(&received, CMSG_DATA(control) + at, sizeof received);
      incoming_fds_.emplace_back(received);
    }
  }
  incoming_.append(block.data(), static_cast<size_t>(got));
  return true;
}

}  // namespace stoker

#include "worker/sdk/c/session.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace stoker {
namespace {

// The socket keeps its number, because that is where a restore puts the new supervisor's. Programs that this one
// starts get neither it nor the variable, and so run as if outside Stoker.
UniqueFd take_socket() {
  const char* variable = std::getenv(kWorkerFdVariable);
  if (variable == nullptr) return {};
  const std::string_view text = variable;
  int fd = -1;
  int domain = 0;
  socklen_t length = sizeof domain;
  if (std::from_chars(text.begin(), text.end(), fd).ptr != text.end() ||
      ::getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &length) != 0 || domain != AF_UNIX) {
    fail_input(R"(cannot reach Stoker: {} is "{}", which is not an open Unix socket; did a parent process close it?)",
               kWorkerFdVariable, one_line(text));
  }
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  ::unsetenv(kWorkerFdVariable);
  return UniqueFd(fd);
}

template <typename Message>
Message expect(Frame frame) {
  ToWorker message = decode<ToWorker>(std::move(frame));
  if (!std::holds_alternative<Message>(message)) fail("the supervisor sent message {} out of turn", message.index());
  return std::get<Message>(std::move(message));
}

}  // namespace

Session::Session() {
  if (UniqueFd socket = take_socket()) channel_.emplace(std::move(socket));
  send(Hello{});
}

Region& Session::open(const RegionSpec& spec, bool may_create) {
  // All is checked before asking: once told to create a region, this process keeps the others waiting for it.
  check_region_spec(spec);
  if (may_create && spec.bytes == 0) fail_input(R"(cannot create the region "{}" with a size of 0)", spec.name);
  if (warm_) fail_input(R"(cannot open the region "{}": regions are opened before the worker is warm)", spec.name);
  if (std::ranges::find(regions_, spec.name, &Region::name) != regions_.end()) {
    fail_input(R"(the region "{}" is already open in this process)", spec.name);
  }

  const RegionHandle granted = request(spec.name, may_create);
  if (granted.fd) return regions_.emplace_back(Region::open(spec, granted));
  if (may_create) return regions_.emplace_back(Region::create(spec));
  fail_input(R"(cannot open the region "{}": {})", spec.name,
             supervised() ? "no worker creates it" : "outside Stoker no other process can create it");
}

void Session::commit(Region& region) { send(RegionCommit{region.commit()}); }

void Session::warm() {
  if (warm_) fail_input("the worker has already said that it is warm");
  for (const Region& region : regions_) {
    if (!region.committed()) fail_input(R"(the worker is not warm: the region "{}" is not committed)", region.name());
  }
  if (supervised()) send(Warm{renew_lifeline()});
  warm_ = true;
}

stoker_event Session::poll() {
  if (!supervised()) return STOKER_EVENT_NONE;
  while (std::optional<Frame> frame = channel_->try_receive()) {
    expect<Detach>(std::move(*frame));
    detach_asked_ = true;
  }
  if (channel_->peer_gone()) return STOKER_EVENT_GONE;
  return detach_asked_ ? STOKER_EVENT_DETACH : STOKER_EVENT_NONE;
}

void Session::suspend() {
  if (!std::exchange(detach_asked_, false)) fail_input("cannot suspend: the supervisor has not asked for it");
  for (Region& region : regions_) region.detach();
  lifeline_.reset();
  send(Detached{});

  {  // the descriptors are closed before the supervisor may ask again
    const auto attach = await<Attach>();
    for (Region& region : regions_) {
      const auto handle = std::ranges::find(attach.regions, region.name(), &RegionHandle::name);
      if (handle == attach.regions.end()) fail(R"(the supervisor no longer has the region "{}")", region.name());
      region.attach(*handle);
    }
  }
  send(Attached{renew_lifeline()});
}

void Session::send(const FromWorker& message) {
  if (!supervised()) return;
  const std::scoped_lock lock(sending_);
  channel_->send(encode(message));
}

template <typename Message>
Message Session::await() {
  std::optional<Frame> frame = channel_->receive();
  if (!frame) fail("the supervisor has gone");
  return expect<Message>(std::move(*frame));
}

RegionHandle Session::request(const std::string& name, bool may_create) {
  if (!supervised()) return {};
  send(RegionRequest{name, may_create});
  return await<RegionGrant>().region;
}

UniqueFd Session::renew_lifeline() { return lifeline_.emplace().share(); }

}  // namespace stoker

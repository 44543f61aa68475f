#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "ipc/channel.h"
#include "ipc/lifeline.h"
#include "ipc/region.h"
#include "worker/sdk/c/stoker.h"

namespace stoker {

// The worker's side of ipc/worker_protocol.h. stoker.h is its C face, and says what the calls promise.
class Session {
 public:
  Session();

  bool supervised() const { return channel_.has_value(); }
  int fd() const { return channel_ ? channel_->fd() : -1; }

  // The region lives as long as the session.
  Region& open(const RegionSpec& spec, bool may_create);
  void commit(Region& region);
  void warm();
  stoker_event poll();
  void suspend();
  void report(const Fault& fault) { send(fault); }

 private:
  void send(const FromWorker& message);
  template <typename Message>
  Message await();
  RegionHandle request(const std::string& name, bool may_create);
  UniqueFd renew_lifeline();

  std::optional<Channel> channel_;
  std::mutex sending_;  // a fault may be reported while another thread is in a call
  std::list<Region> regions_;
  std::optional<Lifeline> lifeline_;
  bool warm_ = false;
  bool detach_asked_ = false;
};

}  // namespace stoker

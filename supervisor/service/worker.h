#pragma once

#include "supervisor/http/exchange.h"
#include "supervisor/service/controller.h"
#include "supervisor/service/hosted_version.h"

namespace stoker {

// One named service of a supervisor: a controller whose versions run on this host.
class Worker : public Controller, public Tenant {
 public:
  static std::shared_ptr<Worker> make(Host& host, const WorkerConfig& config);
  Worker(Host& host, const WorkerConfig& config);

  // Answers a request, or goes on with one whose journal the supervisor before an exec has left.
  Task<> serve(Exchange& exchange);
  Task<> resume(Exchange& exchange, Json journal);
  Json status();
  // Brings the status's `changed` up to date, if that can be done by the deadline.
  Task<> look_for_change(Instant deadline);

  const Placement& placement() const { return *current().context.placement; }
  bool uses(const Place& place) const override;
  // By a migration or, if its processes cannot be brought there, by a rollout.
  Task<> move_to(Devices targets, bool force);
  // Moves what it has on that device to the best of the others.
  Task<> leave_device(Place place);
  // Copies of the regions that a snapshot of it needs, in host memory.
  Task<std::vector<RegionHandle>> copy_regions();

  // For an exec of the supervisor. While it is frozen it begins no work of its own, and while its requests are paused
  // they stand still. It can be serialized once it is settled and they are at rest. inherit() takes the place of
  // start().
  void freeze(bool frozen);
  void pause_requests(bool paused) { current().router().set_paused(paused); }
  std::string why_unsettled();
  bool has_requests_inside() const { return service_.gate.inside() > 0; }
  bool requests_at_rest() const { return current().router().at_rest(); }
  Json serialize(const KeepFd& keep) const;
  void inherit(const Json& saved, const TakeFd& take);
  std::vector<const Sandbox*> sandboxes() const;

  bool owns(const Placement& placement) const override;
  Occupant occupancy(const Place& place) const override;
  Task<> make_way() override { return park(Command::ParkCause::kRoom); }

 private:
  HostedVersion& current() const { return hosted(*service_.current); }

  Host& host_;
};

}  // namespace stoker

// The steps of an instance whose large GPU allocations are slabs.

#include "base/finally.h"
#include "supervisor/instance/process_instance.h"

namespace stoker {
namespace {

// A dead instance's kernels may write until it has been reaped.
Task<> until_unused(Instances& instances, std::weak_ptr<void> user) {
  co_await instances.until_dead_are_gone();
  if (!user.expired()) fail("the processes that had its slabs have not ended");
}

}  // namespace

// A program that uses the worker library has said what is to outlive it. The driver's checkpoint carries the rest,
// unless the supervisor was holding the slabs before the program's first use of the library.
bool ProcessInstance::may_have_slabs() const {
  return context_.uses_slabs() && (library_ == Library::kUnused || slabs_.connected());
}

// The slabs go to the placement, where the first copy of its snapshot finds them as they should be.
Task<> ProcessInstance::detach_slabs() {
  co_await sharing_slabs_.join();
  co_await slabs_.connect(pids());
  std::vector<Slab> slabs = co_await slabs_.detach();
  if (slabs.empty()) co_return;
  const std::vector<Loan> loans = slabs_.loans();
  std::string refusal;
  try {
    baseline = co_await take_baseline(context_.host.parking, placement_->devices, slabs, loans,
                                      context_.config.driver_timeout);
  } catch (const Error& error) {
    refusal = error.what();
  }
  if (!baseline) {
    co_await slabs_.connect(pids());
    co_await slabs_.attach(std::move(slabs), loans);
    throw Declined(formatted("cannot keep the baseline of its slabs: {}", refusal));
  }
  context_.slab_bytes = baseline->slab_bytes();
  placement_->free_slabs.put({std::move(slabs)});
}

void ProcessInstance::begin_repair() {
  if (!baseline || repairing_) return;
  slab_generation_ = context_.placement->regions.generation();
  FreeSlabs::Set used = context_.placement->free_slabs.take();
  repaired_bytes.reset();
  repaired_ = match_slabs(*baseline, used.slabs);
  creating_slabs_ = std::ranges::any_of(repaired_, [](const Slab& slab) { return !slab.fd; });
  repairing_.emplace(repair(std::move(used)));
}

// The driver creates memory and restores a process only one after the other. With the slabs first, the baseline's
// copy from RAM runs beside the restore.
Task<> ProcessInstance::until_slabs_are_created() {
  if (baseline && !baseline->store->on_disk()) co_await changed_.until([this] { return !creating_slabs_ || !alive(); });
}

// `used` holds the predecessor's slabs that are of no use.
Task<> ProcessInstance::repair(FreeSlabs::Set used) {
  const auto created = [this] {
    creating_slabs_ = false;
    changed_.notify_all();
  };
  const Finally at_the_latest(created);
  const std::shared_ptr<Baseline> wanted = baseline;
  const Devices devices = context_.devices();
  std::vector<Slab> slabs;
  DeviceBytes missing;
  for (const Slab& slab : repaired_) {
    slabs.push_back(duplicate(slab));
    missing.add(slab.device, slab.fd ? 0 : slab.bytes);
  }
  co_await free_slabs(std::move(used.slabs));
  for (size_t device = 0; device < devices.size(); ++device) {
    if (missing[device] == 0) continue;
    co_await context_.instances.until_dead_are_gone();
    const std::optional<uint64_t> free =
        co_await context_.host.budget.free_bytes_soon(devices[device], missing[device]);
    if (free.value_or(missing[device]) < missing[device])
      throw NoRoom(formatted("its slabs need {}, and {} has {} free", format_bytes(missing[device]),
                             devices[device].name(), format_bytes(*free)));
  }
  Task<> unused = until_unused(context_.instances, used.user);
  Repair done = co_await repair_slabs(context_.host.parking, devices, wanted, std::move(slabs), std::move(unused),
                                      created, context_.config.driver_timeout);
  if (!alive()) co_return;
  repaired_ = std::move(done.slabs);
  repaired_bytes = done.bytes;
}

// The processes map the slabs during the repair, but their calls to the driver wait until it has ended.
Task<> ProcessInstance::attach_slabs(Phases& phases) {
  begin_repair();
  co_await sharing_slabs_.join();
  slabs_.map(repaired_, baseline->loans);
  co_await context_.instances.until_dead_are_gone();
  phases.end("predecessor");
  co_await repairing_->join();
  phases.end("repair");
  co_await guard(slabs_.attach(std::exchange(repaired_, {}), baseline->loans), context_.config.driver_timeout,
                 "attach its slabs");
  phases.end("attach_slabs");
  repairing_.reset();
  baseline.reset();
}

// A repair that has not ended well may still be writing, so no other instance may have those slabs.
void ProcessInstance::leave_slabs() {
  std::vector<Slab> slabs = std::exchange(repaired_, {});
  if (slabs.empty()) {
    slabs = slabs_.take();
  } else if (!repaired_bytes) {
    return;
  }
  if (placement_->regions.generation() == slab_generation_) placement_->free_slabs.put({std::move(slabs), slab_user_});
}

// Several instances may have one baseline, whose descriptor can be taken only once.
void ProcessInstance::inherit_baseline(int store, bool on_disk, const TakeFd& take) {
  std::weak_ptr<Baseline>& known = context_.inherited_baselines[store];
  baseline = known.lock();
  if (baseline) return;
  const std::shared_ptr<HostCopy> copy = context_.host.parking.adopt(take(store), on_disk);
  known = baseline = read_baseline(copy->fd());
  baseline->store = copy;
  context_.slab_bytes = baseline->slab_bytes();
  EventLoop::current().post([copy, uuids = uuids_of(context_.devices())] { copy->pin_for(uuids); });
}

// An instance that was started cold, or inherited through an exec, has no link to this supervisor yet.
void ProcessInstance::watch_slab_holders() {
  if (may_have_slabs() && !slabs_.connected() && !sharing_slabs_.running()) sharing_slabs_ = Job(share_slabs());
}

Task<> ProcessInstance::share_slabs() {
  slab_generation_ = placement_->regions.generation();
  co_await guard(slabs_.connect(pids()), context_.config.driver_timeout, "connect to be given its slabs");
  if (!baseline) co_await guard(slabs_.share(), context_.config.driver_timeout, "share its slabs");
}

Task<std::string> ProcessInstance::why_slabs_cannot_detach() {
  co_await sharing_slabs_.join();
  sharing_slabs_ = Job(share_slabs());
  co_await sharing_slabs_.join();
  co_return slabs_.obstacle();
}

// The other processes might live on for a while, and answer with errors.
void ProcessInstance::on_slab_holder_death(pid_t pid) {
  if (state() < State::kEnding) die(pid == pid_ ? "" : formatted("its process {}, which held the GPU, died", pid));
}

}  // namespace stoker

// The steps of an instance whose large GPU allocations are slabs.

#include "supervisor/instance/process_instance.h"

namespace stoker {

// The slabs go to the placement, where the first copy of its snapshot finds them as they should be.
Task<> ProcessInstance::detach_slabs() {
  co_await sharing_slabs_.join();
  co_await slabs_.connect(pids());
  std::vector<Slab> slabs = co_await slabs_.detach();
  if (slabs.empty()) co_return;
  if (library_ != Library::kUnused) fail_input("a program that uses the worker library cannot have `slabs` too");
  std::string refusal;
  try {
    baseline =
        co_await take_baseline(context_.host.parking, placement_->place(), slabs, context_.config.driver_timeout);
  } catch (const Error& error) {
    refusal = error.what();
  }
  if (!baseline) {
    co_await slabs_.connect(pids());
    co_await slabs_.attach(std::move(slabs));
    throw Declined(formatted("cannot keep the baseline of its slabs: {}", refusal));
  }
  context_.slab_bytes = baseline->slab_bytes();
  placement_->free_slabs.put(std::move(slabs));
}

void ProcessInstance::begin_repair() {
  if (baseline && !repairing_) repairing_.emplace(repair());
}

// A dead instance's kernels may write until it has been reaped, and only then do its slabs become free.
Task<> ProcessInstance::repair() {
  const std::shared_ptr<Baseline> wanted = baseline;
  co_await context_.instances.until_dead_are_gone();
  const std::shared_ptr<Placement> placement = context_.placement;
  slab_generation_ = placement->regions.generation();
  std::vector<Slab> used = placement->free_slabs.take();
  if (const uint64_t reused = total_bytes(used); reused < wanted->slab_bytes()) {
    const uint64_t missing = wanted->slab_bytes() - reused;
    const std::optional<uint64_t> free = co_await context_.host.budget.free_bytes_soon(placement->place(), missing);
    if (free.value_or(missing) < missing)
      throw NoRoom(formatted("its slabs need {}, and {} has {} free", format_bytes(missing), context_.device(),
                             format_bytes(*free)));
  }
  Repair done = co_await repair_slabs(context_.host.parking, placement->place(), wanted, std::move(used),
                                      context_.config.driver_timeout);
  repaired_ = std::move(done.slabs);
  repaired_bytes = done.bytes;
}

Task<> ProcessInstance::attach_slabs(Phases& phases) {
  begin_repair();
  co_await repairing_->join();
  phases.end("repair");
  co_await sharing_slabs_.join();
  co_await guard(slabs_.attach(std::exchange(repaired_, {})), context_.config.driver_timeout, "attach its slabs");
  phases.end("attach_slabs");
  repairing_.reset();
  baseline.reset();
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
  EventLoop::current().post([copy, uuid = context_.place().gpu_uuid()] { copy->pin_for(uuid); });
}

// After an exec a replica has its slabs, but no link to this supervisor.
Task<> ProcessInstance::share_slabs() {
  slab_generation_ = placement_->regions.generation();
  co_await guard(slabs_.connect(pids()), context_.config.driver_timeout, "connect to be given its slabs");
  if (!baseline) co_await guard(slabs_.share(), context_.config.driver_timeout, "share its slabs");
}

// The other processes might live on for a while, and answer with errors.
void ProcessInstance::on_slab_holder_death(pid_t pid) {
  if (state() < State::kEnding) die(pid == pid_ ? "" : formatted("its process {}, which held the GPU, died", pid));
}

}  // namespace stoker

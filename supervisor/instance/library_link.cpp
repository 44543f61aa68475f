// The supervisor's side of the worker library: regions, warmth, faults and the lifeline.

#include "base/overloaded.h"
#include "supervisor/instance/process_instance.h"

namespace stoker {

void ProcessInstance::receive(FromWorker message) {
  const Overloaded handle{
      [this](const Hello& hello) {
        if (hello.version > kWorkerProtocolVersion) {
          fault_ = Fault{Fault::Kind::kBadInput,
                         formatted("its worker library speaks protocol {}, and this Stoker only {}; upgrade Stoker",
                                   hello.version, kWorkerProtocolVersion)};
          die("");
        }
        if (library_ == Library::kUnused) library_ = Library::kWarmingUp;
      },
      [this](RegionRequest& request) { grants_.spawn(grant(std::move(request))); },
      [this](RegionCommit& commit) {
        RegionStore& store = store_for(commit.region.name);
        if (&store == &placement_->regions) require_budget(commit.region);
        if (alive()) store.commit(std::move(commit.region), this);
      },
      [this](Warm& warm) {
        library_ = Library::kAttached;
        hold_lifeline(std::move(warm.lifeline));
      },
      [this](const Detached&) {
        library_ = Library::kDetached;
        hold_lifeline({});
      },
      [this](Attached& attached) {
        library_ = Library::kAttached;
        hold_lifeline(std::move(attached.lifeline));
      },
      [this](Fault& fault) {
        fault_ = std::move(fault);
        die("");
      },
  };
  std::visit(handle, message);
  changed_.notify_all();
}

void ProcessInstance::require_budget(const RegionHandle& region) const {
  const std::optional<uint64_t> left = context_.host.budget.budget_left(placement_->place());
  if (!left || region.bytes <= *left) return;
  fail("its region {} needs {}, and {} has {} left of its budget", region.name, format_bytes(region.bytes),
       placement_->place().name(), format_bytes(*left));
}

Task<> ProcessInstance::grant(RegionRequest request) {
  if (!alive()) co_return;
  RegionStore& store = store_for(request.name);
  try {
    RegionGrant answer;
    answer.region = co_await store.acquire(request.name, request.may_create ? this : nullptr);
    if (!alive()) store.abandon(this);
    region_names_.insert(request.name);
    link_->send(encode<ToWorker>(std::move(answer)));
  } catch (const Error& error) {
    fault_ =
        Fault{error.kind() == Error::Kind::kBadInput ? Fault::Kind::kBadInput : Fault::Kind::kFailed, error.what()};
    die("");
  }
}

void ProcessInstance::hold_lifeline(UniqueFd lifeline) {
  lifeline_fd_ = std::move(lifeline);
  lifeline_ = lifeline_fd_ ? Job(watch_lifeline(duplicate(lifeline_fd_.get()))) : Job();
}

Task<> ProcessInstance::watch_lifeline(UniqueFd lifeline) {
  const bool died = co_await until_lifeline_ends(std::move(lifeline));
  if (died) die("");
}

}  // namespace stoker

// The supervisor's side of the worker library: regions, warmth, faults and the lifeline.

#include "base/overloaded.h"
#include "supervisor/instance/process_instance.h"
#include "supervisor/memory/region_mover.h"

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
        filled_regions_.insert(commit.region.name);
        take_commit(std::move(commit.region));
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

void ProcessInstance::take_commit(RegionHandle region) {
  if (const auto scratch = scratch_.find(region.name); scratch != scratch_.end()) {
    if (region.bytes != scratch->second.bytes)
      fail("its region {} has {} bytes, and that of the replicas {}", region.name, region.bytes, scratch->second.bytes);
    scratch->second = std::move(region);
    return;
  }
  RegionStore& store = store_for(region.name);
  const std::optional<uint64_t> left = context_.host.budget.budget_left(placement_->place());
  if (&store == &placement_->regions && left && region.bytes > *left) {
    fail("its region {} needs {}, and {} has {} left of its budget", region.name, format_bytes(region.bytes),
         placement_->place().name(), format_bytes(*left));
  }
  if (alive()) store.commit(std::move(region), this);
}

Task<> ProcessInstance::grant(RegionRequest request) {
  if (!alive()) co_return;
  RegionStore& store = store_for(request.name);
  try {
    RegionGrant answer;
    answer.region = co_await store.acquire(request.name, request.may_create ? this : nullptr);
    if (!alive()) store.abandon(this);
    if (request.may_create && answer.region.writable && needs_scratch()) {
      answer.region.fd.reset();  // which tells the process to create its own
      scratch_[request.name] = duplicate(answer.region);
    }
    region_names_.insert(request.name);
    link_->send(encode<ToWorker>(std::move(answer)));
  } catch (const Error& error) {
    fault_ =
        Fault{error.kind() == Error::Kind::kBadInput ? Fault::Kind::kBadInput : Fault::Kind::kFailed, error.what()};
    die("");
  }
}

Task<> ProcessInstance::detach() {
  link_->send(encode<ToWorker>(Detach{}));
  while (library_ != Library::kDetached) co_await changed_.wait();
}

Task<> ProcessInstance::attach(Phases& phases, bool to_scratch) {
  scratch_.clear();
  co_await guard(send_regions(phases, to_scratch), context_.config.start_timeout, "get its regions");
  co_await guard(until_attached(), context_.config.driver_timeout, "attach its regions");
}

Task<> ProcessInstance::send_regions(Phases& phases, bool to_scratch) {
  Attach message;
  for (const std::string& name : region_names_) {
    RegionHandle region = co_await store_for(name).acquire(name, nullptr);
    if (to_scratch && region.writable) region = co_await copy_to_scratch(std::move(region));
    message.regions.push_back(std::move(region));
  }
  phases.end("regions");
  link_->send(encode<ToWorker>(std::move(message)));
}

Task<> ProcessInstance::until_attached() {
  while (library_ == Library::kDetached) co_await changed_.wait();
}

// Whatever goes wrong here says nothing against the snapshot.
Task<RegionHandle> ProcessInstance::copy_to_scratch(RegionHandle region) {
  const Place place = region.device == "cpu" ? Place() : placement_->place();
  RegionMover mover(context_.host.parking, place, place, context_.config.driver_timeout);
  try {
    co_await context_.host.budget.require_free(place, region.bytes);
    RegionHandle copy = co_await mover.clone(duplicate(region));
    scratch_[region.name] = duplicate(copy);
    co_return copy;
  } catch (const Error& error) {
    throw NoRoom(
        formatted("cannot copy the writable region {} for the canary to run in: {}", region.name, error.what()));
  }
}

Task<> ProcessInstance::leave_scratch(Phases& phases) {
  if (scratch_.empty()) co_return;
  co_await guard(detach(), context_.config.driver_timeout, "detach its regions");
  co_await attach(phases, false);
}

std::map<std::string, RegionHandle> ProcessInstance::take_own_regions() {
  std::map<std::string, RegionHandle> own = std::exchange(scratch_, {});
  for (const std::string& name : std::exchange(filled_regions_, {}))
    own.try_emplace(name, duplicate(store_for(name).regions().at(name)));
  return own;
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

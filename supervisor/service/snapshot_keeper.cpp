#include "supervisor/service/snapshot_keeper.h"

#include <fcntl.h>

#include <algorithm>

#include "base/json.h"
#include "supervisor/instance/devices.h"
#include "supervisor/service/region_keeper.h"
#include "supervisor/snapshot/inputs.h"
#include "supervisor/snapshot/retention.h"
#include "supervisor/snapshot/saved_regions.h"
#include "supervisor/snapshot/staleness.h"
#include "supervisor/snapshot/warm_up_lock.h"

namespace stoker {
namespace {

constexpr int kFailuresToSetAside = 3;

// What a snapshot must agree with. It is all values, so that another thread may use it.
struct Wanted {
  Wanted(const WorkerContext& context, const Program& program)
      : worker(context.config.name),
        identity(program.identity()),
        devices(context.devices()),
        gpus(context.host.driver.inventory()),
        regions(context),
        tuning(program.tuning()),
        from(context.snapshots_from) {}

  std::string why_not(const Snapshot& snapshot) const {
    Identity here = identity;
    try {
      for (const auto& [name, value] : identity_for(snapshot.manifest.info, devices, gpus)) here[name] = value;
    } catch (const Error& error) {
      return formatted("cannot run here: {}", error.what());
    }
    const std::string stale = why_stale(snapshot, here);
    return stale.empty() ? regions.why_not_enough(snapshot) : stale;
  }

  bool tuned_since(const Snapshot& snapshot) const {
    const bool later = std::chrono::floor<std::chrono::seconds>(snapshot.manifest.created) <= tuning.written;
    return later && !tuning.text.empty() && tuning.text != snapshot.manifest.info.tuning;
  }

  std::string worker;
  Identity identity;
  Devices devices;
  GpuInventory gpus;
  RegionsAtHand regions;
  TuningFile tuning;
  WallClock::time_point from;
  std::string baseline_in_ram;  // a snapshot's id
};

struct Search {
  std::optional<Snapshot> found;
  std::string problem;  // of the newest one that was passed over
};

Search search(const SnapshotStore& store, const Wanted& wanted, const std::string& preferred) {
  std::vector<Snapshot> snapshots = store.list();
  std::ranges::stable_partition(snapshots, [&preferred](const Snapshot& each) { return each.id == preferred; });
  Search result;
  for (Snapshot& snapshot : snapshots) {
    // One whose manifest cannot be read may be anyone's.
    if (snapshot.damage.empty() && snapshot.manifest.info.worker != wanted.worker) continue;
    std::string why = wanted.why_not(snapshot);
    if (why.empty() && snapshot.id != preferred && wanted.tuned_since(snapshot))
      why = "is from before the worker was tuned";
    if (why.empty() && snapshot.id != preferred && snapshot.manifest.created < wanted.from)
      why = "is from before `restart --cold`";
    if (why.empty() && snapshot.id != preferred) why = why_not_comparable(*snapshot.manifest.files);
    if (why.empty() && snapshot.id != wanted.baseline_in_ram && has_region(snapshot.manifest, kBaselineRegion) &&
        !has_saved_regions(snapshot))
      why = "lacks its baseline";
    if (why.empty()) {
      store.pin(snapshot);
      result.found = std::move(snapshot);
      break;
    }
    if (result.problem.empty()) result.problem = formatted("snapshot {} {}", snapshot.id, why);
  }
  return result;
}

}  // namespace

Task<std::optional<Snapshot>> SnapshotKeeper::find() {
  Wanted wanted(context_, program_);
  wanted.baseline_in_ram = baseline_id_;
  Task<Search> searching = in_thread([store = context_.host.snapshots, wanted, preferred = id_] {
    try {
      return search(store, wanted, preferred);
    } catch (const Error& error) {
      return Search{.problem = error.what()};
    }
  });
  Search result = co_await searching;
  if (result.found) {
    id_ = result.found->id;
    pin_ = result.found->pin;
    bytes_ = result.found->bytes;
  } else {
    forget();
    if (!context_.uses_slabs()) release_baseline();
    if (!result.problem.empty() && result.problem != problem_) {
      log_warning("{}: cannot restore: {}", context_.config.name, result.problem);
    }
    problem_ = result.problem.empty() ? "the store has none for this worker" : result.problem;
  }
  co_return std::move(result.found);
}

Task<Snapshot> SnapshotKeeper::find(std::string id) {
  Task<Snapshot> finding = in_thread([store = context_.host.snapshots, id, wanted = Wanted(context_, program_)] {
    Snapshot snapshot = store.find(id);
    const std::string why = wanted.why_not(snapshot);
    if (!why.empty()) fail("snapshot {} {}", snapshot.id, why);
    store.pin(snapshot);
    return snapshot;
  });
  co_return co_await finding;
}

Task<SnapshotKeeper::WarmUp> SnapshotKeeper::take_turn_to_warm_up() {
  Identity identity = program_.identity();
  identity.erase("device");
  const Instant deadline = after(context_.config.start_timeout);
  WarmUp turn;
  while (Clock::now() < deadline) {
    Task<std::optional<UniqueFd>> trying = in_thread([store = context_.host.snapshots, worker = context_.config.name,
                                                      identity] { return try_lock_warm_up(store, worker, identity); });
    std::optional<UniqueFd> lock = co_await trying;
    if (lock) {
      turn.lock = std::move(*lock);
      break;
    }
    if (!std::exchange(turn.waited, true))
      log_info("{}: another supervisor is warming it up; waiting for its snapshot", context_.config.name);
    co_await sleep_for(std::chrono::milliseconds(100));
  }
  co_await find();
  co_return turn;
}

void SnapshotKeeper::prune() {
  const Retention rule{.keep = static_cast<size_t>(context_.host.config.keep_snapshots),
                       .worker = context_.config.name};
  background_.spawn(in_thread([store = context_.host.snapshots, rule] {
    const std::vector<Snapshot> all = store.list();
    remove_unused(store, rule.keep == 0 ? superseded(all, rule.worker) : expired(all, rule, WallClock::now()));
  }));
}

Task<Snapshot> SnapshotKeeper::write(ProcessInstance& suspended, Duration warm_up, Origin origin, Inputs inputs) {
  DumpRequest request{.origin = origin, .inputs = std::move(inputs)};
  request.info.worker = context_.config.name;
  request.info.identity = program_.identity();
  request.info.gpu_uuid = context_.place().gpu_uuid();
  request.info.canary = suspended.expected_canary;
  request.info.warm_up = warm_up;
  program_.save(request.info);
  request.depends_on = program_.files();
  Snapshot snapshot = co_await suspended.dump(std::move(request));
  context_.host.events.record(context_.config.name, "snapshot", LogLevel::kInfo,
                              formatted("wrote snapshot {} ({})", snapshot.id, format_bytes(snapshot.bytes)),
                              {{"snapshot", snapshot.id}, {"bytes", snapshot.bytes}});
  if (suspended.baseline) {
    release_baseline();
    baseline_id_ = snapshot.id;
    baseline_ = suspended.baseline;
    background_.spawn(save_baseline(snapshot, baseline_->store->handle()));
  }
  co_return snapshot;
}

// Writing takes many seconds, and only the next supervisor needs the file.
Task<> SnapshotKeeper::save_baseline(Snapshot snapshot, RegionHandle region) {
  region.name = kBaselineRegion;
  Task<> saving = in_thread([store = context_.host.snapshots, snapshot, region = std::move(region)] {
    save_region(store, snapshot, region);
  });
  try {
    co_await saving;
  } catch (const Error& error) {
    context_.host.events.record(
        context_.config.name, "snapshot_failed", LogLevel::kWarning,
        formatted("cannot write the baseline of snapshot {}, so a new supervisor will start cold: {}", snapshot.id,
                  error.what()));
  }
}

// The file's checksum is not read, as a repair checks each chunk that it uses.
Task<std::shared_ptr<Baseline>> SnapshotKeeper::baseline_of(Snapshot snapshot) {
  if (!has_region(snapshot.manifest, kBaselineRegion)) co_return nullptr;
  if (snapshot.id != baseline_id_) {
    if (!has_saved_regions(snapshot)) fail("it lacks its baseline");
    Task<std::pair<UniqueFd, std::shared_ptr<Baseline>>> reading = in_thread([snapshot] {
      const Part part = region_parts(snapshot.path, snapshot.saved_regions).front();
      UniqueFd file = open_file(check_size_and_owner(snapshot.path, part).path, O_RDONLY);
      std::shared_ptr<Baseline> read = read_baseline(file.get());
      return std::pair(std::move(file), std::move(read));
    });
    auto read = co_await reading;
    release_baseline();
    baseline_id_ = snapshot.id;
    baseline_ = std::move(read.second);
    baseline_->store = context_.host.parking.adopt(std::move(read.first), true);
  }
  context_.slab_bytes = baseline_->slab_bytes();
  co_return baseline_;
}

void SnapshotKeeper::release_baseline() {
  loading_baseline_ = {};
  baseline_id_.clear();
  baseline_.reset();
}

void SnapshotKeeper::use(const Snapshot& snapshot) {
  id_ = snapshot.id;
  pin_ = snapshot.pin;
  if (snapshot.id == baseline_id_) baseline_->store->pin_for(uuids_of(context_.devices()));  // it may have moved
  if (snapshot.id == baseline_id_ && baseline_->store->on_disk() && !loading_baseline_.running())
    loading_baseline_ =
        Job(keep_in_ram(context_.host.parking, context_.devices(), baseline_, context_.config.driver_timeout));
  bytes_ = snapshot.bytes;
  failures_ = 0;
}

void SnapshotKeeper::forget(std::string why) {
  if (!why.empty()) problem_ = std::move(why);
  id_.clear();
  pin_.reset();
}

Task<> SnapshotKeeper::note_failure(Snapshot snapshot, std::string reason, bool for_good) {
  if (!for_good && ++failures_ < kFailuresToSetAside) co_return;
  failures_ = 0;
  if (id_ == snapshot.id) forget();
  problem_ = formatted("snapshot {} was set aside: {}", snapshot.id, reason);
  context_.host.events.record(context_.config.name, "set_aside", LogLevel::kWarning, problem_,
                              {{"snapshot", snapshot.id}});
  Task<> marking =
      in_thread([store = context_.host.snapshots, snapshot, reason] { store.set_aside(snapshot, reason); });
  try {
    co_await marking;
  } catch (const Error& error) {
    log_warning("{}: {}", context_.config.name, error.what());
  }
}

}  // namespace stoker

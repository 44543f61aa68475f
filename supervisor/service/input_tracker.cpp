#include "supervisor/service/input_tracker.h"

#include <map>

#include "supervisor/instance/serialization.h"
#include "supervisor/runtimes/command/program_files.h"
#include "supervisor/snapshot/dependencies.h"
#include "supervisor/snapshot/folders.h"

namespace stoker {
namespace {

using By = InputChange::By;

constexpr Duration kCheckInterval = std::chrono::milliseconds(200);
constexpr Duration kOneSaving =
    std::chrono::seconds(2);  // writes this close together count once, unless an instance began between
constexpr int kSavingsToSettle = 2;
constexpr Duration kSettledFor = std::chrono::hours(1);

// Of the files that a worker has saved, when each was last changed; 0 if it has gone.
using SavedFiles = std::map<std::string, int64_t>;

int64_t changed_ns_of(const std::string& path) { return look_at(path).value_or(FileStamp()).changed_ns; }

Stamps those_among(const Stamps& inputs, const std::function<bool(const FileStamp&)>& wanted) {
  std::vector<FileStamp> chosen;
  std::ranges::copy_if(*inputs, std::back_inserter(chosen), wanted);
  return share(std::move(chosen));
}

Stamps without(const Stamps& inputs, const SavedFiles& saved) {
  if (saved.empty()) return inputs;
  return those_among(inputs, [&saved](const FileStamp& input) { return !saved.contains(input.path); });
}

Stamps writable_among(const Stamps& inputs) {
  return those_among(inputs, [](const FileStamp& input) { return !is_installed(input.path); });
}

bool has_change_by(const std::vector<InputChange>& changes, By by) {
  return std::ranges::count(changes, by, &InputChange::by) > 0;
}

bool waits_as_spare(const Instance& instance) {
  return instance.role == Instance::Role::kStandby || instance.role == Instance::Role::kParked;
}

}  // namespace

// During a rollout, what the old version saves outdates the new one's instances.
struct InputTracker::SavedState {
  std::shared_ptr<WriteWatcher> writes = freed_off_the_loop(std::make_unique<WriteWatcher>(is_noise));
  std::vector<fs::path> ignore_files;  // with which the rest was found
  SavedFiles files;
  std::string last_file;
  int savings = 0;
  Instant last_counted;
  Instant last_saved;
};

InputTracker::InputTracker(WorkerContext& context, std::function<void(bool)> on_saved)
    : context_(context), on_saved_(std::move(on_saved)) {
  if (!is_watched(context.config)) return;
  thread_local std::map<std::string, std::weak_ptr<SavedState>> by_worker;
  saved_ = by_worker[context.config.name].lock();
  if (!saved_) by_worker[context.config.name] = saved_ = std::make_shared<SavedState>();
  if (const auto& ignored = context.config.command.value().ignore_files; saved_->ignore_files != ignored) {
    *saved_ = {.writes = saved_->writes, .ignore_files = ignored};
  }
  checking_ = Job(keep_checking());
}

Task<Inputs> InputTracker::learn(ProcessInstance& instance, Reading reading) {
  if (!active()) co_return Inputs();
  const std::shared_ptr<WriteWatcher> writes = saved_->writes;
  Task<> watching = in_thread([writes, pid = instance.pid()] { writes->watch(pid); });
  co_await watching;
  std::vector<Access> accesses = co_await instance.accesses();
  const bool has_siblings = inputs_ != nullptr;
  Task<Inputs> finding = in_thread([writes, has_siblings, reading, accesses = std::move(accesses), own = own_folders(),
                                    command = context_.config.command.value()] {
    // What this instance has saved while it warmed up is no deployment to those that were there before.
    for (const Access& access : accesses) {
      if (has_siblings && access.changed_it()) writes->note(access.path);
    }
    return find_inputs(accesses, input_rules(command, own), reading);
  });
  Inputs inputs = co_await finding;
  co_await add(instance, share(inputs.files));
  co_return inputs;
}

Task<> InputTracker::adopt(ProcessInstance& instance, const Snapshot& snapshot) {
  if (!active()) co_return;
  Task<> watching = in_thread([writes = saved_->writes, pid = instance.pid()] { writes->watch(pid); });
  co_await watching;
  const Stamps& files = snapshot.manifest.files;
  const Stamps known = files == all_of_snapshot_ ? of_snapshot_ : nullptr;
  co_await add(instance, files, known);
  all_of_snapshot_ = files;
  of_snapshot_ = instance.inputs;
}

// `writable` is those of them that the worker might change, if they are known.
Task<> InputTracker::add(ProcessInstance& instance, Stamps files, Stamps writable) {
  if (!writable) {
    Task<Stamps> choosing = in_thread([files] { return writable_among(files); });
    writable = co_await choosing;
  }
  instance.inputs = std::move(writable);
  if (!why_not_comparable(*instance.inputs).empty()) lose_track();
  if (!inputs_) {
    inputs_ = std::move(files);
    writable_ = instance.inputs;
    hashing_ = Job(hash_the_rest());
  }
  checked_generation_.reset();
  saved_->last_counted = {};
}

// No start waits for this. Until it has ended, a file that is touched and lacks its checksum counts as changed.
Task<> InputTracker::hash_the_rest() {
  Task<Stamps> hashing = in_thread([inputs = inputs_] { return share(with_checksums(*inputs)); });
  inputs_ = co_await hashing;
}

void InputTracker::reset() {
  hashing_ = {};
  inputs_ = writable_ = of_snapshot_ = nullptr;
  incomplete_ = false;
}

Task<std::optional<InputChange>> InputTracker::find_deployment() {
  if (!inputs_) co_return std::nullopt;
  Task<std::vector<InputChange>> finding =
      in_thread([inputs = inputs_, writes = saved_->writes, saved = saved_->files] {
        writes->collect();
        return find_changes(*without(inputs, saved), *writes, false);
      });
  std::vector<InputChange> changes = co_await finding;
  if (!inputs_) co_return std::nullopt;
  std::erase_if(changes, [](const InputChange& change) { return change.by == By::kWorker; });
  std::ranges::stable_partition(changes, &InputChange::rewritten);
  if (changes.empty()) co_return std::nullopt;
  co_return changes.front();
}

Task<std::string> InputTracker::find_change_in_warm_up() {
  const auto is_warming_up = [](const auto& each) {
    return each->state() == Instance::State::kStarting && each->pid() != 0;
  };
  const Instances::List instances = context_.instances.all();  // a copy, which keeps them alive meanwhile
  const auto instance = std::ranges::find_if(instances, is_warming_up);
  if (!active() || inputs_ || instance == instances.end()) co_return "";
  std::vector<Access> accesses;
  try {
    accesses = co_await processes_of(**instance).accesses();
  } catch (const Error&) {
    co_return "";  // it has died, and its successor reads the files anew
  }
  Task<> finding =
      in_thread([accesses = std::move(accesses), own = own_folders(), command = context_.config.command.value()] {
        find_inputs(accesses, input_rules(command, own), Reading::kNone);
      });
  try {
    co_await finding;
  } catch (const Error& change) {
    co_return change.what();
  }
  co_return "";
}

// A file that is known to be saved is not read again for the version's sake, as it may be a large database.
Task<> InputTracker::check(bool suspects_too) {
  if (!writable_) co_return;
  struct Findings {
    std::map<Stamps, std::vector<InputChange>> changes;
    SavedFiles saved;
    uint64_t generation = 0;
  };
  Findings asked{.saved = saved_->files};
  if (of_snapshot_) asked.changes[of_snapshot_];
  for (const auto& instance : context_.instances.all()) {
    if (const Stamps& inputs = processes_of(*instance).inputs; inputs && waits_as_spare(*instance))
      asked.changes[inputs];
  }
  Task<Findings> finding =
      in_thread([found = std::move(asked), writable = writable_, writes = saved_->writes]() mutable {
        writes->collect();
        found.generation = writes->generation();
        std::vector<InputChange> all = find_changes(*without(writable, found.saved), *writes, true);
        for (auto& [inputs, changes] : found.changes) {
          changes = find_changes(*inputs, *writes, true);
          all.insert(all.end(), changes.begin(), changes.end());
        }
        for (const InputChange& change : all) {
          if (change.by == By::kWorker) found.saved[change.path];
        }
        for (auto& [path, changed_ns] : found.saved) changed_ns = changed_ns_of(path);
        return std::move(found);
      });
  Findings found = co_await finding;
  checked_generation_ = found.generation;

  const bool snapshot_is_void = has_change_by(found.changes[of_snapshot_], By::kWorker);
  if (snapshot_is_void) of_snapshot_.reset();
  for (const auto& instance : context_.instances.all()) {
    const std::vector<InputChange>& changes = found.changes[processes_of(*instance).inputs];
    const bool outdated = has_change_by(changes, By::kWorker) || (suspects_too && !changes.empty());
    if (!outdated || !waits_as_spare(*instance) || !instance->alive()) continue;
    log_info("{}: ending the spare pid {}, because {}", context_.config.name, instance->pid(),
             changes.front().describe());
    instance->kill();
  }
  bool is_news = false;
  for (const auto& [path, changed_ns] : found.saved) {
    const auto [known, is_new] = saved_->files.try_emplace(path, changed_ns);
    if (std::exchange(known->second, changed_ns) == changed_ns && !is_new) continue;
    note_saved(path);
    is_news = true;
  }
  if (is_news || snapshot_is_void) on_saved_(snapshot_is_void);
}

void InputTracker::note_saved(const std::string& path) {
  const Instant now = Clock::now();
  if (now - std::exchange(saved_->last_saved, now) > kSettledFor) saved_->savings = 0;
  saved_->last_file = path;
  if (now - saved_->last_counted < kOneSaving) return;
  ++saved_->savings;
  saved_->last_counted = now;
}

Task<> InputTracker::keep_checking() {
  for (bool was_settled = false;;) {
    co_await sleep_for(kCheckInterval);
    const WriteWatcher& writes = *saved_->writes;
    if (writes.has_uncollected() || checked_generation_ != writes.generation()) co_await check(false);
    const bool settled = !why_settled().empty();
    if (std::exchange(was_settled, settled) != settled) on_saved_(false);
  }
}

Task<bool> InputTracker::is_outdated(const ProcessInstance& instance) {
  if (!active()) co_return false;
  co_await check(false);
  if (!instance.inputs) co_return saves_state();
  Task<std::vector<InputChange>> finding =
      in_thread([inputs = instance.inputs, writes = saved_->writes] { return find_changes(*inputs, *writes, true); });
  const std::vector<InputChange> changes = co_await finding;
  co_return saves_state() ? !changes.empty() : has_change_by(changes, By::kWorker);
}

bool InputTracker::saves_state() const { return active() && !saved_->files.empty(); }

std::string InputTracker::why_settled() const {
  if (!active() || saved_->savings < kSavingsToSettle || Clock::now() - saved_->last_saved > kSettledFor) return "";
  return formatted(
      "the worker keeps changing {}, which it reads as it starts; if a copy may go without those changes, name that in "
      "`ignore_files`",
      saved_->last_file);
}

Json InputTracker::serialize() const {
  if (!active()) return {};
  return {{"inputs", inputs_ ? Json(*inputs_) : Json()},
          {"incomplete", incomplete_},
          {"saved", saved_->files},
          {"last_file", saved_->last_file},
          {"savings", saved_->savings},
          {"last_saved", saved_->last_saved}};
}

// An instance's own inputs are not passed on. The version's are as old or older, so they outdate it no later.
void InputTracker::inherit(const Json& saved) {
  if (!active()) return;
  incomplete_ = saved.is_null() || saved.at("inputs").is_null() || saved.at("incomplete").get<bool>();
  if (saved.is_null()) return;
  if (!saved.at("inputs").is_null()) {
    inputs_ = share(saved.at("inputs").get<std::vector<FileStamp>>());
    writable_ = writable_among(inputs_);
    hashing_ = Job(hash_the_rest());
  }
  saved.at("saved").get_to(saved_->files);
  saved_->last_file = saved.at("last_file");
  saved_->savings = saved.at("savings");
  saved.at("last_saved").get_to(saved_->last_saved);
  inheriting_ = Job(watch_inherited());
}

// What the worker has saved before, it may have saved again while nobody was watching.
Task<> InputTracker::watch_inherited() {
  std::vector<pid_t> pids;
  for (const auto& instance : context_.instances.all()) {
    processes_of(*instance).inputs = writable_;
    pids.push_back(instance->pid());
  }
  Task<> watching = in_thread([pids, writes = saved_->writes, saved = saved_->files] {
    for (const pid_t pid : pids) writes->watch(pid);
    for (const auto& [path, changed_ns] : saved) writes->note(path);
  });
  co_await watching;
}

}  // namespace stoker

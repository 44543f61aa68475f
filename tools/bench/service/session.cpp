#include "tools/bench/service/session.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <list>

#include "base/error.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "supervisor/process/procfs.h"

namespace stoker::bench {
namespace {

// A new folder under `parent`. It goes with all that it holds, and so do the parents that were made for it.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent) {
    for (fs::path folder = parent; !fs::exists(folder); folder = folder.parent_path()) made_.push_back(folder);
    if (!made_.empty()) make_private_folder(parent);
    std::string name = parent / "bench-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) fail_errno("cannot create a folder in {}", parent.string());
    path_ = name;
  }
  ScratchFolder(ScratchFolder&&) = delete;
  ~ScratchFolder() {
    std::error_code error;
    fs::remove_all(path_, error);
    if (error) log_warning("cannot remove {}: {}", path_.string(), error.message());
    for (const fs::path& folder : made_) ::rmdir(folder.c_str());
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  std::vector<fs::path> made_;  // innermost first
};

// The names in --only, each with its number of runs, or 0.
std::map<std::string, int> parse_only(const Options& options, const std::vector<RowPlan>& plans) {
  constexpr int kMostRuns = 100'000;
  std::vector<std::string> names;
  names.reserve(plans.size());
  for (const RowPlan& plan : plans) names.push_back(plan.name);
  std::map<std::string, int> chosen;
  for (const std::string& item : options.only) {
    const size_t equals = item.find('=');
    const std::string name = item.substr(0, equals);
    if (std::ranges::find(names, name) == names.end()) {
      const std::string hint = suggestion(name, names);
      fail_input("--only: there is no row \"{}\"{}", name, hint.empty() ? "; there are: " + join(names, ", ") : hint);
    }
    chosen[name] = 0;
    if (equals == std::string::npos) continue;
    const int64_t runs = to_number(item.substr(equals + 1)).value_or(0);
    if (runs < 1 || runs > kMostRuns) {
      fail_input("--only: \"{}\" needs a number of runs from 1 to {}", item, kMostRuns);
    }
    chosen[name] = static_cast<int>(runs);
  }
  return chosen;
}

// Empty if the row applies, and else what it is for.
std::string_view unmet(Needs needs, const Subject& subject, const Subject& plain_subject) {
  const bool vllm = subject.engine() == KnownEngine::kVllm;
  switch (needs) {
    case Needs::kNothing:
      break;
    case Needs::kBuiltIn:
      return subject.model ? "" : "the built-in engine";
    case Needs::kTokenIds:
      return subject.model || vllm || subject.engine() == KnownEngine::kSglang ? ""
                                                                               : "the built-in engine, vLLM and SGLang";
    case Needs::kStreams:
      return subject.streams() ? "" : "the built-in engine and the recognised engines";
    case Needs::kVllm:
      return vllm ? "" : "vLLM";
    case Needs::kCommand:
      return plain_subject.model ? "a command, or needs --plain-worker" : "";
  }
  return "";
}

std::vector<RowPlan> choose_rows(const Options& options, const Subject& subject, const Subject& plain_subject,
                                 const std::vector<RowPlan>& plans) {
  const std::map<std::string, int> only = parse_only(options, plans);
  std::vector<RowPlan> chosen;
  for (RowPlan plan : plans) {
    const bool named = only.contains(plan.name);
    const std::string_view only_for = unmet(plan.needs, subject, plain_subject);
    if (named && !only_for.empty()) fail_input("--only: the row {} is for {}", plan.name, only_for);
    if (!only_for.empty() || (!named && !only.empty())) continue;
    if (options.runs != 0) plan.runs = options.runs;
    if (named && only.at(plan.name) != 0) plan.runs = only.at(plan.name);
    chosen.push_back(std::move(plan));
  }
  return chosen;
}

std::string describe_cpu() {
  const std::string info = read_if_present("/proc/cpuinfo");
  const std::string_view name = trim(split(value_after(info, "model name"), ':').back());
  return formatted("the CPU ({}{}{} cores)", name, name.empty() ? "" : ", ", usable_cores());
}

Task<> measure_row(Lab& lab, const RowPlan& plan, Row& row) {
  log_info("{}: {}", row.name, row.title);
  try {
    co_await plan.measure(lab, row);
    co_return;
  } catch (const std::exception& error) {
    // Clients are not told why a worker has failed.
    const std::string words = lab.last_words();
    const bool quoted = std::string_view(error.what()).ends_with(words);
    row.mark_failed(quoted ? error.what() : formatted("{}; the supervisor is ended{}", error.what(), words));
  }
  co_await lab.end_server();  // its state is unknown
}

Task<> measure_rows(const Options& options, const std::vector<RowPlan>& plans, fs::path folder, fs::path images_folder,
                    Report& report) {
  Subject subject = co_await find_subject(options, options.worker);
  Subject plain_subject = subject;
  if (!options.plain_worker.empty()) {
    plain_subject = co_await find_subject(options, options.plain_worker);
    if (plain_subject.model) fail_input("--plain-worker must name a worker with a `command`");
  }
  const std::vector<RowPlan> chosen = choose_rows(options, subject, plain_subject, plans);
  report.subject = subject.name;
  report.device = subject.gpu ? subject.gpu->name : describe_cpu();
  report.driver = subject.gpu ? subject.gpu->driver_version : "";
  Lab lab(options, std::move(subject), std::move(plain_subject), folder, images_folder);
  for (const RowPlan& plan : chosen) {
    Row& row = report.rows.emplace_back(Row{.name = plan.name, .title = plan.title, .runs = plan.runs});
    co_await measure_row(lab, plan, row);
  }
}

// Destroying a process tree's owner only begins its end, and until then it could still write to the scratch folder.
Task<> until_childless() {
  const Instant deadline = after(std::chrono::seconds(30));
  while (!descendants(::getpid()).empty() && Clock::now() < deadline) co_await sleep_for(kPollInterval);
}

Task<> run_to_end(Task<> work, std::exception_ptr& error, Condition& ended) {
  try {
    co_await work;
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  ended.notify_all();
}

Task<Report> run(const Options& options, const std::vector<RowPlan>& plans) {
  bool interrupted = false;
  Condition changed;
  std::list<SignalWatch> watches;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    watches.emplace_back(signal, [&] {
      interrupted = true;
      changed.notify_all();
    });
  }
  const StateFolder users = StateFolder::choose(options.state_dir, options.snapshot_dir);
  const ScratchFolder scratch(users.root());
  const ScratchFolder images(users.snapshots() == StateFolder(users.root()).snapshots() ? scratch.path()
                                                                                        : users.snapshots());
  Report report;
  std::exception_ptr error;
  {
    const Job job(run_to_end(measure_rows(options, plans, scratch.path(), images.path(), report), error, changed));
    while (job.running() && !interrupted) co_await changed.wait();
  }
  co_await until_childless();
  if (error) std::rethrow_exception(error);
  if (report.rows.empty()) fail("interrupted");
  if (interrupted) report.rows.back().mark_failed("interrupted");
  co_return report;
}

void allow_descriptors(rlim_t wanted) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(limit.rlim_max, wanted);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Report run_session(const Options& options, const std::vector<RowPlan>& plans) {
  constexpr rlim_t kOtherDescriptors = 256;
  const int most_in_a_load = std::ranges::max(options.loads, {}, &Load::streams).streams;
  allow_descriptors(kOtherDescriptors + std::max({options.streams, options.open_streams, most_in_a_load}));
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  EventLoop loop;
  return loop.run(run(options, plans));
}

}  // namespace stoker::bench

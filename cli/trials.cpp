#include "cli/trials.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/finally.h"
#include "base/install.h"
#include "base/mapping.h"
#include "base/text.h"
#include "cli/probe.h"
#include "cli/snapshot/criu_check.h"
#include "ipc/channel.h"
#include "supervisor/async/loop.h"
#include "supervisor/async/wait.h"
#include "supervisor/driver/driver.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/criu.h"
#include "supervisor/snapshot/dump.h"
#include "supervisor/snapshot/restore.h"

namespace stoker::cli {
namespace {

constexpr Duration kPatience = std::chrono::seconds(30);
constexpr uint64_t kComfortableDiskBytes = 2 * kGiB;
constexpr const char* kDriverFix = "install NVIDIA's driver 570 or later, and start a container with --gpus all";

// A stoker-probe, which must hold the same memory after whatever is done to it. Each step throws an Error.
class Probe {
 public:
  Probe(EventLoop& loop, const Gpu* gpu) : loop_(loop) {
    Launch launch{.argv = {own_program("stoker-probe")}, .channels = 1, .isolated = why_no_namespaces().empty()};
    if (gpu != nullptr) launch.argv.push_back(std::to_string(gpu->index));
    adopt(loop_.run(Sandbox::start(std::move(launch))));
    digest_ = ask_digest();
  }

  pid_t pid() const { return sandbox_->pid(); }

  void dump_and_restore(const SnapshotStore& store) {
    const Snapshot snapshot = loop_.run(dump_snapshot(*sandbox_, store, {.info = {.worker = "doctor"}}));
    loop_.run(sandbox_->gone());
    Phases phases;
    adopt(loop_.run(restore_snapshot(store, snapshot, phases)));
  }

  void verify() {
    if (ask_digest() != digest_) fail("the test process came back with other contents in its memory");
  }

 private:
  void adopt(std::unique_ptr<Sandbox> sandbox) {
    sandbox_ = std::move(sandbox);
    channel_ = std::make_unique<Channel>(sandbox_->take_channel(0));
  }

  std::string ask_digest() {
    const Instant deadline = after(kPatience);
    channel_->send({});
    while (true) {
      if (const std::optional<Frame> frame = channel_->try_receive()) {
        if (frame->type == probe::kFailure) fail("the test process failed: {}", frame->payload);
        return frame->payload;
      }
      if (channel_->peer_gone()) fail("the test process {}", loop_.run(sandbox_->exited()).describe());
      if (!loop_.run(readable(channel_->fd(), deadline)))
        fail("the test process did not answer within {}", format_duration(kPatience));
    }
  }

  EventLoop& loop_;
  std::unique_ptr<Sandbox> sandbox_;
  std::unique_ptr<Channel> channel_;
  std::string digest_;
};

fs::path nearest_existing(fs::path path) {
  std::error_code hidden;
  while (!fs::exists(path, hidden) && path.has_relative_path()) path = path.parent_path();
  return path;
}

std::string try_huge_pages() {
  constexpr uint64_t kHugePageBytes = 2 * kMiB;
  const Mapping memory = Mapping::anonymous(2 * kHugePageBytes);  // wherever it lies, it spans a whole one
  ::madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  std::fill_n(memory.data(), memory.size(), std::byte{1});
  const std::string usage = read_proc(::getpid(), "smaps_rollup");
  const std::string_view granted = value_after(usage, "AnonHugePages:");
  if (granted.empty() || granted.starts_with('0')) fail("the kernel gave none, so weights load onto a GPU more slowly");
  return "the kernel gives them on request";
}

class Examination {
 public:
  std::vector<Finding> run(const fs::path& state_folder) {
    const Finally clean_up([this] {
      std::error_code ignored;
      if (!scratch_.empty()) fs::remove_all(scratch_, ignored);
    });
    const std::vector<Route> all{Route::kStandby, Route::kParked, Route::kSnapshot, Route::kCold};
    const bool writable = attempt("state_folder", all, "choose another with --state-dir or STOKER_STATE_DIR",
                                  [&] { return try_folder(state_folder); });
    if (writable)
      attempt("disk", {}, "free some with `stoker snapshot prune`, or choose another --state-dir",
              [this] { return try_disk(); });
    attempt("huge_pages", {}, "as root: echo madvise > /sys/kernel/mm/transparent_hugepage/enabled", try_huge_pages);
    const bool starts = attempt("process", all, "install Stoker again", [this] {
      Probe(loop_, nullptr).verify();
      return "started a test process";
    });
    if (!starts) return findings_;
    const bool checkpoints = examine_gpus();
    if (examine_criu() && checkpoints) {
      attempt("gpu_snapshot", {Route::kSnapshot}, "use a later NVIDIA driver, or leave `snapshot` out of `recovery`",
              [this] { return round_trip(&gpus_.front(), true); });
    }
    return findings_;
  }

 private:
  // `trial` gives what it saw, or throws why it failed.
  bool attempt(const char* name, std::vector<Route> costs, const char* fix, const std::function<std::string()>& trial) {
    try {
      findings_.push_back({.name = name, .detail = trial()});
    } catch (const std::exception& error) {
      findings_.push_back({name, false, error.what(), fix, std::move(costs)});
    }
    return findings_.back().ok;
  }

  // For the supervisor's own reasons, which end in their remedy unless a check was cut short.
  void lack_snapshots(const char* name, const std::string& why) {
    const size_t advice = why.rfind("; ");
    const std::string fix = advice == std::string::npos ? "try again on a quieter host" : why.substr(advice + 2);
    findings_.push_back({name, false, why.substr(0, advice), fix, {Route::kSnapshot}});
  }

  std::string try_folder(const fs::path& state_folder) {
    const fs::path existing = nearest_existing(state_folder);
    std::string scratch = existing / "stoker-doctor-XXXXXX";
    if (::mkdtemp(scratch.data()) == nullptr) fail_errno("cannot write in {}", existing.string());
    scratch_ = scratch;
    return formatted("{} can be {}", state_folder.string(), existing == state_folder ? "written" : "created");
  }

  std::string try_disk() const {
    const uint64_t free = fs::space(scratch_).available;
    if (free < kComfortableDiskBytes) fail("only {} is free, so snapshots may not fit", format_bytes(free));
    return format_bytes(free) + " is free";
  }

  std::string list_gpus() {
    gpus_ = loop_.run(driver_.gpus());
    if (gpus_.empty()) fail("{}; workers run on the CPU", driver_.why_no_gpus());
    std::vector<std::string> names;
    names.reserve(gpus_.size());
    for (const Gpu& gpu : gpus_)
      names.push_back(formatted("cuda:{} {} ({})", gpu.index, gpu.name, format_bytes(gpu.total_bytes)));
    return formatted("driver {}; {}", gpus_.front().driver_version, join(names, ", "));
  }

  // True if a GPU process can be checkpointed.
  bool examine_gpus() {
    if (!attempt("gpus", {}, kDriverFix, [this] { return list_gpus(); })) return false;
    const std::string why_not = driver_.why_no_checkpoint();
    const char* fix =
        why_not.empty() ? "turn MIG and MPS off, and leave 1 GiB free on cuda:0 for this test" : kDriverFix;
    return attempt("checkpoint", {Route::kParked, Route::kSnapshot}, fix, [&] {
      if (!why_not.empty()) throw Error(why_not);
      return round_trip(&gpus_.front(), false);
    });
  }

  // True if a process can be dumped and restored.
  bool examine_criu() {
    if (!why_no_namespaces().empty()) {
      lack_snapshots("privileges", why_no_namespaces());
      return false;
    }
    findings_.push_back({.name = "privileges", .detail = "namespaces can be created"});
    if (const std::string why = why_no_snapshots_now(loop_); !why.empty()) {
      lack_snapshots("criu", why);
      return false;
    }
    if (scratch_.empty()) return false;
    return attempt("criu", {Route::kSnapshot},
                   "run as root with CRIU 4.2 or later, and start a container with --privileged", [this] {
                     const Criu criu = loop_.run(find_criu());
                     return formatted("{} (CRIU {}, {})", round_trip(nullptr, true), criu.version,
                                      criu.program.string());
                   });
  }

  std::string round_trip(const Gpu* gpu, bool through_disk) {
    Probe probe(loop_, gpu);
    if (gpu != nullptr) loop_.run(driver_.checkpoint({probe.pid()}, kPatience));
    if (through_disk) probe.dump_and_restore(SnapshotStore(scratch_));
    if (gpu != nullptr) loop_.run(driver_.restore({probe.pid()}, kPatience));
    probe.verify();
    return formatted("a process on {} came back intact from {}",
                     gpu != nullptr ? formatted("cuda:{}", gpu->index) : "the CPU",
                     through_disk ? "a snapshot" : "a checkpoint");
  }

  EventLoop loop_;
  Driver driver_;
  std::vector<Gpu> gpus_;
  fs::path scratch_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> try_host(const fs::path& state_folder) { return Examination().run(state_folder); }

}  // namespace stoker::cli

#include "supervisor/snapshot/restore.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <thread>

#include "base/hash.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/procfs.h"
#include "supervisor/process/redirection.h"
#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/criu.h"
#include "supervisor/snapshot/folders.h"
#include "supervisor/snapshot/memory.h"
#include "supervisor/snapshot/rebind.h"
#include "supervisor/snapshot/shared_files.h"

namespace stoker {
namespace {

// CRIU's view of the image, in the sandbox's /dev/shm: links to the parts, and this copy's own table of files. So a
// restore needs no disk space, and leaves nothing behind however it ends. CRIU runs what is there as root, so its name
// is one that neither the worker nor a user of the host can have taken.
constexpr std::string_view kViewPrefix = ".stoker-restore-";
constexpr std::string_view kFileTable = "files.img";
constexpr std::string_view kCacheFile = "cache";

// CRIU runs this at each stage. At post-restore the processes are complete but have not run. It says so on CRIU's
// standard output and waits for a line on its standard input; if that closes instead, CRIU kills them.
constexpr std::string_view kHoldFile = "hold";
constexpr std::string_view kHoldScript = R"(#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = post-restore ] || exit 0
echo >/proc/$PPID/fd/1 && read -r _ </proc/$PPID/fd/0
)";

// What a restore's threads share with its task, and keep if the task is cancelled.
struct Restore {
  fs::path image() const { return snapshot.path / kImageFolder; }
  fs::path view() const { return path_of(shm) / view_name; }
  fs::path inner_view() const { return fs::path("/dev/shm") / view_name; }

  void prepare(const Criu& criu, uint16_t port) {
    const Manifest& manifest = snapshot.manifest;
    lease.emplace(snapshot);
    std::vector<Part> parts = manifest.parts;
    const auto found = std::ranges::find(parts, kMemoryPart, &Part::name);
    if (found == parts.end()) throw CorruptImage(formatted("{} is missing", kMemoryPart));
    memory = *found;
    parts.erase(found);
    verify_parts(image(), parts);

    restore_shared_files(manifest.shared_files, image(), shm);
    make_private_folder(view());
    for (const Part& part : parts) {
      if (part.name != kFileTable) fs::create_symlink(image() / part.name, view() / part.name);
    }
    rebind(port);
    write_all(open_file(view() / kHoldFile, O_WRONLY | O_CREAT | O_EXCL, 0700).get(), kHoldScript, kHoldFile);
    write_all(open_file(view() / kCacheFile, O_WRONLY | O_CREAT | O_EXCL).get(), criu.cache, kCacheFile);
  }

  // What is in the way may be a predecessor whose last processes are still dying.
  void rebind(uint16_t port) {
    for (const Instant deadline = after(std::chrono::seconds(1));;) {
      try {
        rebound = rebind_files(snapshot.manifest, image(), view() / kFileTable, shm, port, is_spare);
        return;
      } catch (const Occupied&) {
        if (Clock::now() > deadline) throw;
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
  }

  // While CRIU holds the processes. It is among `pids` too.
  void complete(const std::vector<pid_t>& pids) {
    std::vector<pid_t> restored;
    restored.reserve(snapshot.manifest.processes.size());
    for (const ProcessRecord& process : snapshot.manifest.processes) {
      restored.push_back(with_inner_pid(pids, process.pid));
    }
    if (snapshot.manifest.info.identity.contains(kUserName)) check_reopened_files(image() / kFileTable, restored);
    std::future<void> holding = std::async(std::launch::async, [&] {
      if (!rebound.calls.connect && !rebound.calls.rename) return;
      for (const pid_t pid : restored) held_calls.push_back(hold_calls(pid, rebound.calls));
    });
    fill_memory(image(), memory, pids);
    holding.get();
  }

  void conclude(const SnapshotStore& store, const RestoreRecord& record, bool corrupt) {
    rebound = {};
    std::error_code goes_with_the_sandbox;
    if (shm) fs::remove_all(view(), goes_with_the_sandbox);
    shm.reset();
    store.record_restore(snapshot, record);
    lease.reset();
    if (corrupt) store.set_aside(snapshot, record.error);
  }

  const std::string view_name = formatted("{}{:016x}", kViewPrefix, random_u64());
  Snapshot snapshot;
  bool is_spare = false;
  Part memory;
  UniqueFd shm;
  std::optional<Lease> lease;
  Rebound rebound;
  std::vector<UniqueFd> held_calls;
};

// CRIU has the new channels, and then the new pipe, from kFirstChannelFd on.
std::vector<std::string> restore_command(const Criu& criu, const Restore& restore) {
  const Wiring& old = restore.snapshot.manifest.wiring;
  const fs::path view = restore.inner_view();
  std::vector<std::string> argv = criu.command("restore", view);
  argv.insert(argv.end(), {"--restore-detached", "--skip-file-rwx-check", "--action-script", view / kHoldFile});
  int fd = kFirstChannelFd;
  for (const uint64_t inode : old.channel_inodes)
    argv.push_back(formatted("--inherit-fd=fd[{}]:socket:[{}]", fd++, inode));
  argv.push_back(formatted("--inherit-fd=fd[{}]:pipe:[{}]", fd, old.output_inode));
  return argv;
}

// One run of CRIU in an empty sandbox.
class CriuRestore {
 public:
  CriuRestore(Sandbox& sandbox, const Criu& criu, const Restore& restore)
      : sandbox_(sandbox), criu_(criu), limit_(criu_time_limit(image_bytes(restore.snapshot.manifest))) {
    FdPair held = make_pipe();
    held_ = std::move(held.first);
    std::vector<UniqueFd> fds(kFirstChannelFd);
    fds[STDIN_FILENO] = duplicate(go_.first.get());
    fds[STDOUT_FILENO] = std::move(held.second);
    fds[STDERR_FILENO] = duplicate(log_.get());
    std::ranges::move(sandbox.take_inner_ends(), std::back_inserter(fds));
    sandbox.start_tool(restore_command(criu, restore), std::move(fds));
  }

  Task<> until_held() {
    const Instant deadline = after(limit_);
    co_await readable(held_.get(), deadline);
    char line = 0;
    if (::read(held_.get(), &line, 1) == 1) co_return;
    co_await until_done(deadline);
    fail("CRIU did not wait for the processes' memory");
  }

  Task<> release() {
    write_all(go_.second.get(), "\n", "a pipe");
    return until_done(after(limit_));
  }

 private:
  Task<> until_done(Instant deadline) {
    const std::optional<ExitStatus> status = co_await sandbox_.tool_exited(deadline);
    if (!status) fail("CRIU did not finish within {}", format_duration(limit_));
    if (!status->ok()) throw Error(criu_.explain(*status, read_file(path_of(log_))));
  }

  Sandbox& sandbox_;
  const Criu& criu_;
  Duration limit_;
  UniqueFd held_;
  FdPair go_ = make_pipe();  // with both ends, so that CRIU's death cannot raise SIGPIPE
  UniqueFd log_ = make_memfd("criu-log", 0);
};

Task<std::unique_ptr<Sandbox>> bring_back(std::shared_ptr<Restore> restore, Phases& phases, uint16_t port) {
  const Manifest& manifest = restore->snapshot.manifest;
  const Criu criu = co_await find_criu();
  const Launch surroundings{.channels = static_cast<int>(manifest.wiring.channel_inodes.size()),
                            .isolated = true,
                            .private_network = manifest.wiring.private_network};
  std::unique_ptr<Sandbox> sandbox = co_await Sandbox::create(surroundings);
  restore->shm = sandbox->shared_memory();
  phases.end("sandbox");

  Task<> preparing = in_thread([restore, criu, port] { restore->prepare(criu, port); });
  co_await preparing;
  for (size_t i = 0; i < manifest.temporary.size(); ++i) sandbox->mount(place_of_temporary(i), manifest.temporary[i]);
  if (!criu.cache.empty()) sandbox->offer(restore->inner_view() / kCacheFile, kCriuCache);
  phases.end("verify");

  CriuRestore run(*sandbox, criu, *restore);
  co_await run.until_held();
  co_await sandbox->adopt(manifest.processes.front().pid);
  phases.end("criu");

  Task<> filling = in_thread([restore, pids = sandbox->pids()] { restore->complete(pids); });
  co_await filling;
  sandbox->redirect(std::move(restore->held_calls), restore->rebound.wanted_by_others);
  phases.end("memory");

  co_await run.release();
  co_return sandbox;
}

}  // namespace

Task<std::unique_ptr<Sandbox>> restore_snapshot(SnapshotStore store, Snapshot snapshot, Phases& phases, uint16_t port,
                                                bool is_spare) {
  if (const std::string reason = snapshot.damage + snapshot.set_aside; !reason.empty()) throw CorruptImage(reason);
  const Instant start = Clock::now();
  const std::shared_ptr<Restore> restore = freed_off_the_loop(std::make_unique<Restore>());
  restore->snapshot = std::move(snapshot);
  restore->is_spare = is_spare;

  std::unique_ptr<Sandbox> sandbox;
  RestoreRecord record{.time = WallClock::now()};
  bool corrupt = false;
  bool occupied = false;
  try {
    sandbox = co_await bring_back(restore, phases, port);
  } catch (const CorruptImage& error) {
    record.error = formatted("its image is corrupt: {}", error.what());
    corrupt = true;
  } catch (const std::exception& error) {
    record.error = error.what();
    occupied = dynamic_cast<const Occupied*>(&error) != nullptr;
  }
  record.took = Clock::now() - start;
  Task<> concluding = in_thread([=] { restore->conclude(store, record, corrupt); });
  co_await concluding;
  phases.end("criu");

  if (corrupt) throw CorruptImage(record.error);
  if (occupied) throw Occupied(record.error);
  if (!sandbox) throw Error(record.error);
  co_return sandbox;
}

std::vector<pid_t> gpu_pids(const Snapshot& snapshot, const Sandbox& restored) {
  const std::vector<pid_t> all = restored.pids();
  std::vector<pid_t> pids;
  for (const ProcessRecord& process : snapshot.manifest.processes) {
    if (process.uses_gpu) pids.push_back(with_inner_pid(all, process.pid));
  }
  return pids;
}

}  // namespace stoker

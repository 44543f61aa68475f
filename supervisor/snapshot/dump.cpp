#include "supervisor/snapshot/dump.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <unistd.h>

#include <algorithm>

#include "base/hash.h"
#include "base/text.h"
#include "ipc/preload_protocol.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/criu.h"
#include "supervisor/snapshot/criu_image.h"
#include "supervisor/snapshot/dependencies.h"
#include "supervisor/snapshot/folders.h"
#include "supervisor/snapshot/forked.h"
#include "supervisor/snapshot/memory.h"
#include "supervisor/snapshot/shared_files.h"

namespace stoker {
namespace {

std::string name_of(pid_t pid) { return std::string(trim(read_proc(pid, "comm"))); }

// The main process first. CRIU takes it and its descendants, and would silently leave out any other.
std::vector<pid_t> whole_tree(const Sandbox& sandbox) {
  const std::vector<pid_t> living = sandbox.pids();
  if (std::ranges::find(living, sandbox.pid()) == living.end()) fail("the process has ended");
  std::vector<pid_t> tree = descendants(sandbox.pid());
  tree.insert(tree.begin(), sandbox.pid());
  for (const pid_t pid : living) {
    if (std::ranges::find(tree, pid) == tree.end() && is_alive(pid)) {
      fail("process {} ({}) has lost its parent, so a snapshot would lack it", pid, name_of(pid));
    }
  }
  std::erase_if(tree, [](pid_t pid) { return !is_alive(pid); });
  return tree;
}

// The library detaches regions only in its own process. In a copy, a child that it has forked would write to, and read
// from, memory that nobody else has.
void refuse_inherited_regions(const std::vector<pid_t>& pids) {
  constexpr std::string_view kRegion = "/memfd:stoker-region:";
  for (const pid_t pid : pids) {
    for (const ProcessMapping& mapping : mappings_of(pid)) {
      if (!mapping.writes_through || !mapping.name.starts_with(kRegion)) continue;
      fail_input("process {} ({}) has inherited the writable region {}; fork it before the region is opened", pid,
                 name_of(pid), split(std::string_view(mapping.name).substr(kRegion.size()), ' ').front());
    }
  }
}

// A restored copy is not watched, and the watcher's filter would fail every call that it used to report.
void stop_reporting_accesses(const fs::path& image) {
  constexpr int kFilters = 1, kProgram = 1;  // field numbers of CRIU's messages
  CriuImage seccomp = CriuImage::read(image / "seccomp.img");
  for (Message& entry : seccomp.entries) {
    std::vector<Message> filters = entry.messages(kFilters);
    entry.erase(kFilters);
    for (Message& filter : filters) {
      std::vector<sock_filter> steps(filter.bytes(kProgram).size() / sizeof(sock_filter));
      const size_t bytes =
          filter.bytes(kProgram).copy(reinterpret_cast<char*>(steps.data()), steps.size() * sizeof(sock_filter));
      for (sock_filter& step : steps) {
        if (step.code == (BPF_RET | BPF_K) && step.k == SECCOMP_RET_USER_NOTIF) step.k = SECCOMP_RET_ALLOW;
      }
      filter.set_bytes(kProgram, {reinterpret_cast<const char*>(steps.data()), bytes});
      entry.add_bytes(kFilters, filter.encode());
    }
  }
  seccomp.write(image / "seccomp.img");
}

// A copy maps this file but has no use for what is in it, and holes cost a restore nothing.
void forget_reported_calls(const UniqueFd& shm) {
  const UniqueFd folder(::openat(shm.get(), fs::path(kOwnFolder).filename().c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  const UniqueFd file(
      ::openat(folder.get(), fs::path(kReportedCalls).filename().c_str(), O_WRONLY | O_NOFOLLOW | O_CLOEXEC));
  if (file) ::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kReportedCallsBytes);
}

// What a dump's threads share with its task, and keep if the task is cancelled.
struct Dump {
  // While the processes live.
  void begin(const SnapshotStore& store, const DumpRequest& request, const std::vector<pid_t>& pids,
             WallClock::time_point started) {
    if (request.info.uses_library && pids.size() > 1) refuse_inherited_regions(pids);
    manifest.id = formatted("{:016x}", random_u64());
    manifest.info = request.info;
    manifest.host = this_host();
    manifest.credentials = credentials_of(pids.front());
    for (const pid_t pid : pids) {
      manifest.processes.push_back({inner_pid(pid), name_of(pid), std::ranges::count(request.gpu_pids, pid) > 0});
    }
    manifest.temporary = request.inputs.temporary;
    manifest.locks = file_locks(pids);
    std::erase_if(manifest.locks, [this](const FileLock& lock) {
      return is_private(manifest, lock.path) || lock.path.ends_with(" (deleted)");
    });
    list_files(request, pids, started);
    disarm_forked_children(pids, request.gpu_pids);
    memory_bytes = anonymous_bytes(pids);
    draft.emplace(store, memory_bytes);
    record_origin(draft->folder(), request.origin);
  }

  // A file that is in the middle of a transaction counts even in a cache.
  void list_files(const DumpRequest& request, const std::vector<pid_t>& pids, WallClock::time_point started) {
    files = stamp_dependencies(request.depends_on, pids, started);
    std::erase_if(files, [this](const FileStamp& file) { return is_private(manifest, file.path); });
    files.insert(files.end(), request.inputs.files.begin(), request.inputs.files.end());
    for (const FileLock& lock : manifest.locks) {
      constexpr int64_t kSqliteIdleLock = 128;  // the one byte of a -shm file that is locked between transactions
      const bool in_use = lock.exclusive || (lock.path.ends_with("-shm") && lock.start != kSqliteIdleLock);
      std::optional<FileStamp> file = in_use && !lock.whole_file ? look_at(lock.path) : std::nullopt;
      if (!file) continue;
      file->checksum = checksum_of(*file);
      files.push_back(std::move(*file));
    }
    const auto key = [](const FileStamp& file) { return std::tie(file.path, file.kind); };
    std::ranges::stable_sort(files, {}, key);
    files.erase(std::ranges::unique(files, {}, key).begin(), files.end());
  }

  // Once CRIU has ended them.
  Snapshot finish() {
    const fs::path image = draft->image();
    fs::remove(image / "stats-dump");
    extract_memory(image);
    stop_reporting_accesses(image);
    forget_reported_calls(shm);
    manifest.shared_files = save_shared_files(shm, manifest.temporary, image);
    std::error_code left_as_by_a_crash;
    for (const std::string& path : manifest.temporary) fs::remove_all(path, left_as_by_a_crash);
    write_all(open_file(image / kStampsPart, O_WRONLY | O_CREAT | O_EXCL).get(), encode_stamps(files), kStampsPart);
    manifest.parts = describe_parts(image);
    manifest.created = WallClock::now();
    const auto pin = std::make_shared<UniqueFd>(pin_folder(draft->folder()));  // before a prune can see it
    Snapshot snapshot = draft->publish(write_manifest(manifest));
    snapshot.pin = pin;
    return snapshot;
  }

  Manifest manifest;
  std::vector<FileStamp> files;
  uint64_t memory_bytes = 0;
  UniqueFd shm;
  std::optional<Draft> draft;
};

std::vector<std::string> dump_command(const Criu& criu, const Dump& dump) {
  std::vector<std::string> argv = criu.command("dump", dump.draft->image());
  argv.push_back(formatted("--tree={}", dump.manifest.processes.front().pid));
  argv.insert(argv.end(), {"--link-remap", "--skip-in-flight", "--ghost-limit=1G"});
  for (const uint64_t inode : dump.manifest.wiring.channel_inodes)
    argv.push_back(formatted("--external=unix[{}]", inode));
  return argv;
}

// CRIU reads the processes' resource limits. For another user's that takes CAP_SYS_RESOURCE, which containers seldom
// have; without it, CRIU runs as that user.
void start_dump(Sandbox& sandbox, const Criu& criu, const Dump& dump, std::vector<UniqueFd> fds) {
  std::vector<std::string> argv = dump_command(criu, dump);
  if (can_read_limits_of(dump.manifest.credentials)) return sandbox.start_tool(std::move(argv), std::move(fds));
  argv.emplace_back("--unprivileged");
  sandbox.start_tool(std::move(argv), std::move(fds), dump.manifest.credentials);
}

// If CRIU is not seen to its end, it and the processes that it holds frozen are killed.
Task<> run_criu(Sandbox& sandbox, const Criu& criu, const Dump& dump) {
  const UniqueFd log = make_memfd("criu-log", 0);
  std::vector<UniqueFd> fds(kFirstChannelFd);
  fds[STDERR_FILENO] = duplicate(log.get());
  std::unique_ptr<Sandbox, void (*)(Sandbox*)> undo(&sandbox, [](Sandbox* frozen) { frozen->kill(); });
  start_dump(sandbox, criu, dump, std::move(fds));

  const Duration limit = criu_time_limit(dump.memory_bytes);
  const std::optional<ExitStatus> status = co_await sandbox.tool_exited(after(limit));
  if (!status) fail("CRIU did not finish within {}", format_duration(limit));
  std::ignore = undo.release();
  if (!status->ok()) throw Error(criu.explain(*status, read_file(path_of(log))));
}

Task<Snapshot> write_snapshot(Sandbox& sandbox, SnapshotStore store, DumpRequest request, std::shared_ptr<Dump> dump) {
  const Criu criu = co_await find_criu();
  dump->shm = sandbox.shared_memory();
  if (!dump->shm) fail("the process was not started in namespaces of its own");
  dump->manifest.criu_version = criu.version;
  dump->manifest.wiring = sandbox.wiring();

  Task<> beginning = in_thread([dump, store, request, pids = whole_tree(sandbox), started = sandbox.created()] {
    dump->begin(store, request, pids, started);
  });
  co_await beginning;
  co_await run_criu(sandbox, criu, *dump);
  Task<Snapshot> finishing = in_thread([dump] { return dump->finish(); });
  co_return co_await finishing;
}

}  // namespace

Task<Snapshot> dump_snapshot(Sandbox& sandbox, SnapshotStore store, DumpRequest request) {
  const std::shared_ptr<Dump> dump = freed_off_the_loop(std::make_unique<Dump>());
  std::string failure;
  try {
    co_return co_await write_snapshot(sandbox, std::move(store), std::move(request), dump);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  Task<> discarding = in_thread([dump] { dump->draft.reset(); });
  co_await discarding;
  throw Error(failure);
}

}  // namespace stoker

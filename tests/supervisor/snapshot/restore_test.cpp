#include "supervisor/snapshot/restore.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <csignal>
#include <random>
#include <thread>

#include "base/units.h"
#include "cli/snapshot/archive.h"
#include "supervisor/async/job.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/criu.h"
#include "supervisor/snapshot/dump.h"
#include "supervisor/snapshot/retention.h"
#include "supervisor/snapshot/staleness.h"
#include "tests/supervisor/process/support.h"

namespace stoker {
namespace {

using namespace testing_support;

struct Subject {
  explicit Subject(std::unique_ptr<Sandbox> started)
      : sandbox(std::move(started)), channel(sandbox->take_channel(0)), output(sandbox->take_output()) {}

  std::string ask() const {
    write_all(channel.get(), "?", "a channel");
    return EventLoop::current().run(read_line(channel.get()));
  }

  std::unique_ptr<Sandbox> sandbox;
  UniqueFd channel;
  UniqueFd output;
};

void flip_byte(const fs::path& file) {
  const UniqueFd fd = open_file(file, O_RDWR);
  const auto middle = static_cast<off_t>(size_of(fd.get()) / 2);
  char byte = 0;
  ASSERT_EQ(::pread(fd.get(), &byte, 1, middle), 1);
  byte ^= 1;
  ASSERT_EQ(::pwrite(fd.get(), &byte, 1, middle), 1);
}

size_t folders_in(const fs::path& store) {
  return std::ranges::count_if(fs::directory_iterator(store), [](const auto& entry) { return entry.is_directory(); });
}

// Real processes and real CRIU.
class RestoreTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!why_no_namespaces().empty()) GTEST_SKIP() << why_no_namespaces();
    ASSERT_EQ(loop.run(why_no_snapshots()), "");
    write_file_atomically(mapped, std::string(3 * ::sysconf(_SC_PAGESIZE), 'x'));
  }

  Subject start(int mib = 4) {
    const fs::path program = fs::read_symlink("/proc/self/exe").replace_filename("snapshot-subject");
    return start_command({program, std::to_string(mib), mapped});
  }

  Subject start_command(std::vector<std::string> argv) {
    Subject subject(
        loop.run(Sandbox::start({.argv = std::move(argv), .channels = 1, .isolated = true, .private_network = true})));
    EXPECT_EQ(loop.run(read_line(subject.output.get())), "ready");
    return subject;
  }

  Snapshot dump(const Subject& subject, std::vector<fs::path> depends_on = {}) {
    return loop.run(
        dump_snapshot(*subject.sandbox, store, {{.worker = "chat"}, std::move(depends_on), {subject.sandbox->pid()}}));
  }

  Subject restore(const Snapshot& snapshot) { return Subject(loop.run(restore_snapshot(store, snapshot, phases))); }

  bool no_process_is_left() {
    return loop.run(eventually([] { return descendants(::getpid()).empty(); }));
  }

  EventLoop loop;
  TemporaryFolder folder;
  SnapshotStore store{folder / "store"};
  fs::path mapped = folder / "mapped";
  Phases phases;
};

TEST_F(RestoreTest, EveryKindOfMemoryComesBackWithoutItsZeroPages) {
  const Subject original = start(20);
  EXPECT_EQ(original.ask(), "1 right");
  const Snapshot snapshot = dump(original);
  loop.run(original.sandbox->gone());
  EXPECT_EQ(why_stale(snapshot), "");

  const Subject copy = restore(snapshot);
  EXPECT_EQ(copy.ask(), "2 right");
  EXPECT_EQ(loop.run(read_line(copy.output.get())), "answered");
  EXPECT_EQ(copy.sandbox->pids().size(), 2U);
  EXPECT_EQ(gpu_pids(snapshot, *copy.sandbox), std::vector{copy.sandbox->pid()});
  copy.sandbox->signal(SIGTERM);
  EXPECT_EQ(loop.run(copy.sandbox->exited()).signal, SIGTERM);
  ASSERT_EQ(store.history(snapshot).size(), 1U);
  EXPECT_EQ(store.history(snapshot)[0].error, "");
  // Two pages in five of 20 MiB more are not zero.
  EXPECT_NEAR(dump(start(40)).bytes - snapshot.bytes, 8 * kMiB, kMiB);
}

TEST_F(RestoreTest, OthersMayImportAndRemoveItMeanwhile) {
  const Snapshot snapshot = dump(start(1));
  const auto unwatched = [](uint64_t /*done_bytes*/, uint64_t /*all_bytes*/) {};
  export_snapshot(snapshot, {}, open_file(folder / "archive", O_WRONLY | O_CREAT).get(), unwatched);
  const std::jthread others([&](const std::stop_token& stop) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
    while (!stop.stop_requested()) {
      prune(store, {.keep = random() % 2});
      import_snapshot(store, open_file(folder / "archive", O_RDONLY).get(), unwatched);
    }
  });
  for (int restored = 0; restored < 4;) {
    try {
      EXPECT_EQ(restore(snapshot).ask(), "1 right");
      ++restored;
    } catch (const Error& error) {
      ASSERT_TRUE(mentions(error, "has been removed")) << error.what();
    }
  }
}

// A shell of another user, which has a log open in its home, and runs the lines that it is sent.
class RestoreAsUserTest : public RestoreTest {
 protected:
  Snapshot dump_after(const std::string& script) {
    fs::permissions(folder.path(), fs::perms::others_exec, fs::perm_options::add);
    fs::create_directory(home);
    EXPECT_EQ(::chown(home.c_str(), nobody.user, nobody.group), 0);
    const Subject subject(loop.run(Sandbox::start(
        {.argv = {"sh", "-c", R"(mkdir logs; exec 4>>logs/log; while read -r line <&3; do eval "$line"; done)"},
         .cwd = home,
         .channels = 1,
         .isolated = true,
         .user = "nobody"})));
    EXPECT_EQ(run(subject, script + "; echo ready"), "ready");
    return loop.run(dump_snapshot(*subject.sandbox, store, {{.identity = {{kUserName, "nobody"}}}}));
  }

  std::string run(const Subject& subject, const std::string& script) {
    write_all(subject.channel.get(), script + '\n', "a channel");
    return loop.run(read_line(subject.output.get()));
  }

  const Credentials nobody = find_account("nobody").credentials;
  fs::path home = folder / "home";
};

TEST_F(RestoreAsUserTest, TheCopyIsThatUsersAndSoIsWhatIsMadeForIt) {
  Snapshot snapshot = dump_after("mkdir -m 700 /dev/shm/own; echo kept >/dev/shm/own/file");
  EXPECT_EQ(why_stale(snapshot), "");
  fs::remove_all(home / "logs");
  const Subject copy = restore(snapshot);
  EXPECT_EQ(credentials_of(copy.sandbox->pid()), nobody);
  const std::string status = read_proc(copy.sandbox->pid(), "status");
  EXPECT_EQ(value_after(status, "CapPrm:"), "0000000000000000");
  EXPECT_EQ(value_after(status, "CapBnd:"), "0000000000000000");
  EXPECT_EQ(value_after(status, "NoNewPrivs:"), "1");
  EXPECT_EQ(value_after(status, "Seccomp:"), "2");
  EXPECT_EQ(fs::read_symlink(formatted("/proc/{}/cwd", copy.sandbox->pid())), home);
  EXPECT_EQ(run(copy, "cat /dev/shm/own/file >/dev/stdout"), "kept");
  EXPECT_EQ(run(copy, "echo $(stat -c %U logs logs/log)"), "nobody nobody");
  EXPECT_EQ(run(copy, formatted("ls {} 2>/dev/null || echo closed", store.folder().string())), "closed");

  snapshot.manifest.credentials.groups.push_back(70000);
  EXPECT_NE(why_stale(snapshot).find("70000; now it has " + nobody.describe()), std::string::npos);
}

TEST_F(RestoreAsUserTest, ItsLinksLeadRootNowhere) {
  const Snapshot snapshot =
      dump_after(formatted("ln -s {} /dev/shm/file; ln -s .. /dev/shm/up; mkfifo /dev/shm/pipe", mapped.string()));
  EXPECT_EQ(snapshot.manifest.shared_files.size(), 2U);
  for (const SharedFile& file : snapshot.manifest.shared_files) EXPECT_EQ(file.part, "");
  EXPECT_EQ(run(restore(snapshot), "readlink /dev/shm/file"), mapped);
  struct stat status{};
  EXPECT_TRUE(::stat(mapped.c_str(), &status) == 0 && status.st_uid == 0);

  fs::remove(home / "logs/log");
  fs::create_symlink(mapped, home / "logs/log");
  EXPECT_ERROR(restore(snapshot), "has become a link to " + mapped.string());
  fs::remove_all(home / "logs");
  fs::create_symlink(folder.path(), home / "logs");
  EXPECT_ERROR(restore(snapshot), "Permission denied");
  EXPECT_FALSE(fs::exists(folder / "log"));
}

TEST_F(RestoreAsUserTest, ItsSharedFilesStayOutOfTheHostsFolders) {
  const fs::path shared = "/dev/shm" / folder.path().filename();
  const Snapshot snapshot = dump_after(formatted("mkdir {0}; touch {0}/file", shared.string()));
  fs::create_directory(shared);
  EXPECT_ERROR(restore(snapshot), "this host has a folder of its own");
  EXPECT_EQ(fs::remove_all(shared), 1U);
}

TEST_F(RestoreTest, ARestoredProcessCanBeDumpedAgain) {
  const Subject copy = restore(dump(start()));
  EXPECT_EQ(copy.ask(), "1 right");
  EXPECT_EQ(restore(dump(copy)).ask(), "2 right");
}

TEST_F(RestoreTest, CopiesRestoreAtOnceWhileTheSnapshotIsRemoved) {
  const Snapshot snapshot = dump(start());
  std::vector<Subject> copies;
  std::array<Phases, 4> timings;
  const auto add_copy = [](SnapshotStore from, Snapshot image, Phases& timing, std::vector<Subject>& into) -> Task<> {
    std::unique_ptr<Sandbox> sandbox = co_await restore_snapshot(from, image, timing);
    into.emplace_back(std::move(sandbox));
  };
  std::vector<Job> jobs;
  jobs.reserve(timings.size());
  for (Phases& timing : timings) jobs.emplace_back(add_copy(store, snapshot, timing, copies));
  const auto verified = [](const Phases& timing) { return timing.list().size() >= 2; };
  ASSERT_TRUE(loop.run(eventually([&] { return std::ranges::all_of(timings, verified); })));

  store.remove(snapshot);
  EXPECT_TRUE(store.list().empty());
  for (Job& job : jobs) loop.run(job.join());
  for (const Subject& copy : copies) EXPECT_EQ(copy.ask(), "1 right");
  EXPECT_FALSE(fs::exists(snapshot.path));
  EXPECT_ERROR(restore(snapshot), "has been removed");
}

TEST_F(RestoreTest, ADamagedImageNeverRunsAndIsSetAside) {
  // It would leave a mark with its first instructions.
  const fs::path mark = folder / "mark";
  const Snapshot snapshot =
      dump(start_command({"sh", "-c", "echo ready; while :; do [ -e $0.go ] && : >$0; done", mark}));
  write_file_atomically(mark.string() + ".go", "");

  const std::vector<std::function<void(const fs::path&)>> harms{
      flip_byte, [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) / 2); },
      [](const fs::path& file) { fs::remove(file); },
      [](const fs::path& file) { fs::permissions(file, fs::perms::others_write, fs::perm_options::add); }};
  for (const std::string part : {"memory.bin", "memory.map", "pages-1.img", "files.img"}) {
    const fs::path file = snapshot.path / "image" / part;
    const std::string whole = read_file(file);
    for (const auto& harm : harms) {
      harm(file);
      const Error error = error_of([&] { restore(snapshot); });
      EXPECT_TRUE(error.kind() == Error::Kind::kBadInput && mentions(error, part)) << error.what();
      EXPECT_EQ(store.find(snapshot.id).set_aside, error.what());
      write_file_atomically(file, whole);
    }
  }
  EXPECT_ERROR(restore(store.find(snapshot.id)), "its image is corrupt");
  EXPECT_TRUE(no_process_is_left());
  EXPECT_FALSE(fs::exists(mark));

  const Subject mended = restore(snapshot);
  EXPECT_TRUE(loop.run(eventually([&] { return fs::exists(mark); })));
}

TEST_F(RestoreTest, AFailureThatMayPassGivesCriusReasonAndKeepsTheSnapshot) {
  const Snapshot snapshot = dump(start());
  fs::rename(mapped, folder / "elsewhere");
  EXPECT_EQ(why_stale(snapshot), formatted("depends on {}, which is gone", mapped.string()));
  const Error error = error_of([&] { restore(snapshot); });
  EXPECT_TRUE(error.kind() == Error::Kind::kFailed && mentions(error, "mapped")) << error.what();
  EXPECT_TRUE(no_process_is_left());

  fs::rename(folder / "elsewhere", mapped);
  EXPECT_EQ(why_stale(store.find(snapshot.id)), "");
  EXPECT_EQ(restore(snapshot).ask(), "1 right");
  EXPECT_EQ(store.history(snapshot).at(0).error, error.what());
}

TEST_F(RestoreTest, CancellingAtAnyStepLeavesNothing) {
  const Snapshot snapshot = dump(start());
  const auto discard = [](auto task) -> Task<> { co_await task; };
  for (size_t steps = 0; steps <= 4; ++steps) {
    Phases timing;
    const Job restoring(discard(restore_snapshot(store, snapshot, timing)));
    ASSERT_TRUE(loop.run(eventually([&] { return timing.list().size() >= steps; })));
  }
  EXPECT_TRUE(no_process_is_left());
  EXPECT_EQ(restore(store.find(snapshot.id)).ask(), "1 right");

  const Subject subject = start();
  {
    const Job dumping(discard(dump_snapshot(*subject.sandbox, store, {})));
    ASSERT_TRUE(loop.run(eventually([&] { return folders_in(store.folder()) == 2; })));
  }
  EXPECT_TRUE(loop.run(eventually([&] { return folders_in(store.folder()) == store.list().size(); })));
}

TEST_F(RestoreTest, AMappedFileMayHaveBeenWrittenAgainWithTheSameBytes) {
  const Subject subject = start();
  write_file_atomically(mapped, read_file(mapped));
  const Snapshot snapshot = dump(subject);
  EXPECT_EQ(restore(snapshot).ask(), "1 right");
  write_file_atomically(mapped, "a new build");
  EXPECT_NE(why_stale(snapshot), "");
}

TEST_F(RestoreTest, RefusesToRecordWhatTheProcessDoesNotHold) {
  const Subject subject = start(20);  // for longer than a tick of the clock that stamps files
  const fs::path script = folder / "script.py";
  write_file_atomically(script, "edited during the warm-up");
  EXPECT_ERROR(dump(subject, {script}), "script.py has changed since the worker started");
  write_file_atomically(mapped, std::string(fs::file_size(mapped), 'y'));
  EXPECT_ERROR(dump(subject), "mapped has been replaced since the worker started");
  EXPECT_EQ(subject.ask(), "1 right");
  EXPECT_ERROR(dump(start_command({"sh", "-c", "(sleep 600 &); echo ready; exec sleep 600"})), "has lost its parent");
  EXPECT_TRUE(store.list().empty());
}

TEST_F(RestoreTest, AFullDiskFailsADumpCleanlyButNotARestore) {
  ASSERT_EQ(::unshare(CLONE_NEWNS), 0);
  ASSERT_EQ(::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr), 0);
  make_private_folder(store.folder());
  const auto resize = [&](uint64_t bytes, int flags = MS_REMOUNT) {
    return ::mount("tmpfs", store.folder().c_str(), "tmpfs", flags, formatted("size={},mode=700", bytes).c_str());
  };
  ASSERT_EQ(resize(4 * kMiB, 0), 0);
  const Subject subject = start(20);
  EXPECT_ERROR(dump(subject), "has 4.0 MiB free");
  EXPECT_EQ(folders_in(store.folder()), 0U);

  // Room for CRIU's files, but not for sorting their pages.
  ASSERT_EQ(resize(anonymous_bytes(subject.sandbox->pids()) + 2 * kMiB), 0);
  EXPECT_ERROR(dump(subject), "No space left on device");
  EXPECT_EQ(folders_in(store.folder()), 0U);

  ASSERT_EQ(resize(kGiB), 0);
  const Snapshot snapshot = dump(start());
  const fs::space_info space = fs::space(store.folder());
  ASSERT_EQ(resize(space.capacity - space.free), 0);
  EXPECT_EQ(restore(snapshot).ask(), "1 right");
  store.remove(snapshot);
  EXPECT_EQ(folders_in(store.folder()), 0U);
  ::umount2(store.folder().c_str(), MNT_DETACH);
}

}  // namespace
}  // namespace stoker

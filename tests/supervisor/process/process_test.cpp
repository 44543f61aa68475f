#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "base/json.h"
#include "supervisor/async/job.h"
#include "supervisor/process/account.h"
#include "supervisor/process/procfs.h"
#include "supervisor/process/run_program.h"
#include "supervisor/process/sandbox.h"
#include "tests/supervisor/process/support.h"

namespace stoker {
namespace {

using namespace testing_support;

// One child stays, and one leaves both the session and its parent.
constexpr const char* kTree = "sleep 600 & (setsid sleep 600 &); echo up; wait";

bool all_reaped(const std::vector<pid_t>& pids) {
  return std::ranges::none_of(pids, [](pid_t pid) { return ::kill(pid, 0) == 0; });
}

// Each test runs with namespaces and without.
class SandboxTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && !why_no_namespaces().empty()) GTEST_SKIP() << why_no_namespaces();
  }

  static Launch shell(const std::string& script) { return {.argv = {"sh", "-c", script}, .isolated = GetParam()}; }

  void start(Launch launch) {
    sandbox = loop.run(Sandbox::start(std::move(launch)));
    output = sandbox->take_output();
  }

  std::string line() { return loop.run(read_line(output.get())); }

  std::vector<pid_t> start_tree() {
    start(shell(kTree));
    EXPECT_EQ(line(), "up");
    std::vector<pid_t> pids = sandbox->pids();
    EXPECT_EQ(pids.size(), 3U);
    return pids;
  }

  pid_t init_pid() const {
    return static_cast<pid_t>(to_number(value_after(read_proc(sandbox->pid(), "status"), "PPid:")).value());
  }

  EventLoop loop;
  std::unique_ptr<Sandbox> sandbox;
  UniqueFd output;
};

INSTANTIATE_TEST_SUITE_P(, SandboxTest, testing::Bool(),
                         [](const auto& run) { return run.param ? "Isolated" : "Plain"; });

TEST_P(SandboxTest, PassesEnvironmentFolderChannelsAndOutput) {
  Launch launch = shell(R"sh(read -r word <&3; echo "$word $GREETING" >&4; pwd; echo oops >&2; exit 7)sh");
  launch.env["GREETING"] = "a b=c";
  launch.cwd = "/usr";
  launch.channels = 2;
  start(launch);
  const UniqueFd first = sandbox->take_channel(0);
  write_all(first.get(), "hello\n", "a channel");
  EXPECT_EQ(loop.run(read_line(sandbox->take_channel(1).get())), "hello a b=c");
  EXPECT_EQ(line(), "/usr");
  EXPECT_EQ(line(), "oops");
  EXPECT_EQ(loop.run(sandbox->exited()).describe(), "exited with code 7");
}

TEST_P(SandboxTest, NamesWhatCannotBeRun) {
  const Error missing = error_of([&] { start({.argv = {"no-such-program"}, .isolated = GetParam()}); });
  EXPECT_STREQ(missing.what(), "cannot run no-such-program: it is not on the PATH");
  EXPECT_EQ(missing.kind(), Error::Kind::kBadInput);
  EXPECT_ERROR(start({.argv = {"/etc/passwd"}, .isolated = GetParam()}), "Permission denied");
  EXPECT_ERROR(start({.argv = {"true"}, .cwd = "/nowhere", .isolated = GetParam()}),
               "cannot enter the folder /nowhere");
  EXPECT_ERROR(start({.isolated = GetParam()}), "empty command");
}

TEST_P(SandboxTest, LeaksNoDescriptorSignalOrSession) {
  const UniqueFd careless(::open("/dev/zero", O_RDONLY));
  const auto previous = std::signal(SIGPIPE, SIG_IGN);
  start({.argv = {"sleep", "600"}, .isolated = GetParam()});
  std::signal(SIGPIPE, previous);

  const fs::path descriptors = formatted("/proc/{}/fd", sandbox->pid());
  EXPECT_TRUE(loop.run(eventually([&] { return std::distance(fs::directory_iterator(descriptors), {}) == 3; })));
  const std::string status = read_proc(sandbox->pid(), "status");
  EXPECT_EQ(value_after(status, "SigIgn:"), "0000000000000000");
  EXPECT_EQ(value_after(status, "SigBlk:"), "0000000000000000");
  EXPECT_EQ(::getsid(sandbox->pid()), sandbox->pid());
  EXPECT_NE(::getsid(to_number(value_after(status, "PPid:")).value()), ::getsid(0));
}

TEST_P(SandboxTest, MainProcessTakesTheTreeWithIt) {
  const std::vector<pid_t> pids = start_tree();
  const auto wait = [](Sandbox& watched) -> Task<> { co_await watched.exited(); };
  Job other_waiter(wait(*sandbox));
  sandbox->signal(SIGTERM);
  EXPECT_EQ(loop.run(sandbox->exited()).describe(), "was killed by SIGTERM");
  loop.run(other_waiter.join());
  loop.run(sandbox->gone());
  EXPECT_TRUE(all_reaped(pids));
}

TEST_P(SandboxTest, KillKeepsTheStatusOfAProcessThatHadEnded) {
  start(shell("exit 3"));
  while (is_alive(sandbox->pid())) ::sched_yield();
  sandbox->kill();
  EXPECT_EQ(loop.run(sandbox->exited()).describe(), "exited with code 3");
}

TEST_P(SandboxTest, KillEndsAStoppedTree) {
  const std::vector<pid_t> pids = start_tree();
  sandbox->signal(SIGSTOP);
  sandbox->kill();
  loop.run(sandbox->gone());
  EXPECT_TRUE(all_reaped(pids));
  EXPECT_EQ(loop.run(sandbox->exited()).describe(), "was killed by SIGKILL");
}

TEST_P(SandboxTest, DestructorLeavesNoProcessOrZombie) {
  start_tree();
  const std::vector<pid_t> with_init = descendants(::getpid());
  sandbox.reset();
  EXPECT_TRUE(loop.run(eventually([&] { return all_reaped(with_init); })));
}

TEST_P(SandboxTest, SurvivesItsInitBeingKilled) {
  start(shell("exec sleep 600"));
  ::kill(init_pid(), SIGKILL);
  EXPECT_EQ(loop.run(sandbox->exited()).signal, SIGKILL);
  EXPECT_TRUE(loop.run(eventually([&] { return !is_alive(sandbox->pid()); })));
}

TEST_P(SandboxTest, AStoppedInitHidesNoDeathAndOutlivesNoSandbox) {
  const std::vector<pid_t> pids = start_tree();
  ::kill(init_pid(), SIGSTOP);
  ::kill(sandbox->pid(), SIGTERM);
  EXPECT_EQ(loop.run(sandbox->exited()).signal, SIGTERM);
  loop.run(sandbox->gone());
  EXPECT_TRUE(all_reaped(pids));

  start_tree();
  const std::vector<pid_t> with_init = descendants(::getpid());
  ::kill(init_pid(), SIGSTOP);
  sandbox.reset();
  EXPECT_TRUE(loop.run(eventually([&] { return all_reaped(with_init); })));
}

TEST_P(SandboxTest, AnInitThatCannotBeContinuedIsKilledAfterItsProcesses) {
  const std::vector<pid_t> pids = start_tree();
  const pid_t init = init_pid();
  ASSERT_EQ(::ptrace(PTRACE_SEIZE, init, nullptr, nullptr), 0);
  ASSERT_EQ(::ptrace(PTRACE_INTERRUPT, init, nullptr, nullptr), 0);
  ASSERT_EQ(::waitpid(init, nullptr, 0), init);
  sandbox->kill();
  loop.run(sandbox->gone());
  EXPECT_TRUE(std::ranges::none_of(pids, is_alive));
}

TEST_P(SandboxTest, OnlyIsolationHidesSharedMemoryAndNetwork) {
  const TemporaryFolder data("/dev/shm");
  write_file_atomically(data / "model", "weights\n");
  const std::string object = data.path().string() + "-object";
  Launch launch =
      shell(formatted("cat {0}/model; touch {1}; readlink /proc/self/ns/net", data.path().string(), object));
  launch.private_network = true;
  start(launch);
  EXPECT_EQ(line(), "weights");
  EXPECT_EQ(line() == fs::read_symlink("/proc/self/ns/net"), !GetParam());
  EXPECT_EQ(fs::remove(object), !GetParam());
}

TEST_P(SandboxTest, OutlivesAnExecAndReportsADeathDuringIt) {
  const auto after_exec = [this](const char* fate) {
    const fs::path program = fs::read_symlink("/proc/self/exe").replace_filename("exec-subject");
    const ProgramResult result = loop.run(run_program({program, GetParam() ? "isolated" : "plain", fate}, after(60s)));
    EXPECT_TRUE(result.status.ok()) << result.errors;
    return result.output;
  };
  EXPECT_EQ(after_exec("stays"), "before\nafter\nwas killed by SIGTERM\n0 children\n");
  EXPECT_EQ(after_exec("ends"), "before\nexited with code 7\n0 children\n");
  EXPECT_EQ(after_exec("loses-its-init"), "before\nwas killed by SIGKILL\n0 children\n");
}

TEST_P(SandboxTest, OnlyARunningProcessIsSaved) {
  start(shell("exit 3"));
  loop.run(sandbox->exited());
  EXPECT_ERROR(sandbox->save([](int fd) { return fd; }), "not running");
  EXPECT_ERROR(Sandbox::inherit(Json::object(), duplicate), "cannot inherit a sandbox");
}

class UserTest : public SandboxTest {
 protected:
  void SetUp() override {
    if (::geteuid() != 0) GTEST_SKIP() << "only root can change user";
    SandboxTest::SetUp();
  }

  static Launch as(const std::string& user, Launch launch) {
    launch.user = user;
    return launch;
  }
};

INSTANTIATE_TEST_SUITE_P(, UserTest, testing::Bool(), [](const auto& run) { return run.param ? "Isolated" : "Plain"; });

TEST_P(UserTest, HasItsIdsAndItsStreamsAndNothingMore) {
  Launch launch = as("nobody:daemon", shell(R"sh(echo "$HOME $USER $LOGNAME" >/dev/stdout
      kill -0 $PPID 2>/dev/null || echo spared
      file=$(mktemp -p /dev/shm) && rm "$file" && echo shared >&3; exec sleep 600)sh"));
  launch.env["LOGNAME"] = "chosen";
  launch.channels = 1;
  start(launch);
  const Account account = find_account("nobody:daemon");
  EXPECT_EQ(line(), account.home + " nobody chosen");
  EXPECT_EQ(line(), "spared");
  EXPECT_EQ(loop.run(read_line(sandbox->take_channel(0).get())), "shared");
  const std::string status = read_proc(sandbox->pid(), "status");
  EXPECT_EQ(value_after(status, "Uid:"), "65534\t65534\t65534\t65534");
  EXPECT_EQ(credentials_of(sandbox->pid()), account.credentials);
  EXPECT_NE(account.credentials.group, find_account("nobody").credentials.group);
}

TEST_P(UserTest, EvenRootHasNoCapabilities) {
  start(as("0", {.argv = {"sleep", "600"}, .isolated = GetParam()}));
  const std::string status = read_proc(sandbox->pid(), "status");
  for (const char* set : {"CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:"}) {
    EXPECT_EQ(value_after(status, set), "0000000000000000") << set;
  }
  EXPECT_EQ(value_after(status, "NoNewPrivs:"), "1");
}

TEST_P(UserTest, NamesWhatItCannotUse) {
  const TemporaryFolder closed;
  fs::create_symlink("/bin/true", closed / "true");
  const std::vector<std::pair<Launch, std::string>> cases{
      {as("no-such-user", shell("")), "this host has no user \"no-such-user\""},
      {as("4294967295", shell("")), "this host has no user \"4294967295\""},
      {as(":0", shell("")), "this host has no user \"\""},
      {{.argv = {"true"}, .user = "nobody", .readable = {"/etc/passwd", closed / "model"}}, "model as user nobody"},
      {as("nobody:", shell("")), "this host has no group \"\""},
      {as("nobody", {.argv = {closed / "true"}, .isolated = GetParam()}), "true as user nobody: Permission denied"},
      {as("nobody", {.argv = {"true"}, .cwd = closed.path(), .isolated = GetParam()}), "as user nobody: Permission"}};
  for (const auto& [launch, words] : cases) {
    const Error error = error_of([&] { start(launch); });
    EXPECT_TRUE(mentions(error, words)) << error.what();
    EXPECT_EQ(error.kind(), Error::Kind::kBadInput);
  }
}

TEST(Account, ANumberNeedsNoEntry) {
  EXPECT_EQ(find_account("0").name, "root");
  EXPECT_EQ(find_account("3999999").credentials.describe(), "uid 3999999, gid 3999999 and groups 3999999");
  EXPECT_EQ(find_account("3999999:77").credentials.describe(), "uid 3999999, gid 77 and groups 77");
}

class RunProgramTest : public testing::Test {
 protected:
  ProgramResult run(const std::string& script, Duration limit = 60s) {
    return loop.run(run_program({"sh", "-c", script}, after(limit)));
  }

  EventLoop loop;
};

TEST_F(RunProgramTest, SeparatesTheStreamsAndIgnoresALingeringChild) {
  const ProgramResult result = run("sleep 600 & echo out; echo err >&2; exit 2");
  EXPECT_EQ(result.status.code, 2);
  EXPECT_EQ(result.output, "out\n");
  EXPECT_EQ(result.errors, "err\n");
}

TEST_F(RunProgramTest, RunsAsAUser) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can change user";
  EXPECT_EQ(loop.run(run_program({"sh", "-c", "id -un >/dev/stderr"}, after(60s), {.user = "nobody"})).errors,
            "nobody\n");
}

TEST_F(RunProgramTest, KeepsTheEndOfAFlood) {
  const ProgramResult result = run("head -c 40000000 /dev/zero; echo end");
  EXPECT_EQ(result.output.size(), size_t{16} << 20);
  EXPECT_TRUE(result.output.ends_with("end\n"));
}

TEST_F(RunProgramTest, KillsAtTheDeadline) {
  EXPECT_ERROR(run("sleep 600 & wait", 50ms), "sh did not finish within");
  EXPECT_TRUE(loop.run(eventually([] { return descendants(::getpid()).empty(); })));
}

}  // namespace
}  // namespace stoker

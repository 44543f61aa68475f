#include "supervisor/process/sandbox.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>

#include "base/error.h"
#include "base/install.h"
#include "base/json.h"
#include "base/units.h"
#include "supervisor/async/link.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/init_process.h"
#include "supervisor/process/init_protocol.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

constexpr Duration kAnswerLimit = std::chrono::seconds(60);  // for the init to start, or to start a program
constexpr Duration kEndLimit = std::chrono::seconds(5);      // for the init to end, before it is killed
constexpr Duration kPromptInterval = std::chrono::milliseconds(200);

void send_signal(const UniqueFd& pidfd, int number) {
  if (pidfd) ::syscall(SYS_pidfd_send_signal, pidfd.get(), number, nullptr, 0);
}

uint64_t inode_of(const UniqueFd& fd) {
  struct stat status{};
  if (::fstat(fd.get(), &status) != 0) fail_errno("cannot examine a descriptor");
  return status.st_ino;
}

// The kernel only counts its victims. So a SIGKILL is put down to it if the count has risen in the process's lifetime,
// and each rise explains one death.
int64_t& explained_kills() {
  thread_local int64_t count = 0;
  return count;
}

bool claim_out_of_memory_kill(int64_t kills_at_start) {
  int64_t& explained = explained_kills();
  explained = std::max(explained, kills_at_start);
  if (out_of_memory_kills() <= explained) return false;
  ++explained;
  return true;
}

}  // namespace

struct Sandbox::State {
  State(Child child, UniqueFd pidfd, UniqueFd control)
      : init(std::move(child)),
        init_pidfd(std::move(pidfd)),
        init_watch(init_pidfd.get(), [this] { on_init_ended(); }),
        control_fd(control.get()),
        link(
            std::move(control), [this](Frame frame) { on_frame(std::move(frame)); },
            [](const std::string& /*reason*/) {}) {
    init_watch.want(true, false);
  }

  // The init's report of the main process's end may never come, so the process is watched directly too.
  void watch_main(pid_t pid, UniqueFd pidfd) {
    main_pid = pid;
    main_pidfd = std::move(pidfd);
    FdWatch& watch = main_watch.emplace(main_pidfd.get(), [this] {
      main_watch.reset();
      if (!tool_running) expect_end();
    });
    watch.want(true, false);
  }

  void expect_end() {
    must_end_by = std::min(must_end_by, after(kEndLimit));
    prompt_init();
  }

  // Anyone may stop the init. While a report from it is due, or the program needs it, it is continued again and again.
  // If it is overdue to end, it is killed, but only after its processes: gone() promises that they have ended.
  void prompt_init() {
    if (is_gone()) return;
    send_signal(init_pidfd, SIGCONT);
    if (Clock::now() >= must_end_by) {
      const std::vector<pid_t> living = pids();
      for (const pid_t pid : living) ::kill(pid, SIGKILL);
      if (living.empty()) send_signal(init_pidfd, SIGKILL);
    }
    if (main_pid == 0 || tool_running || watched || redirects || must_end_by != kNever)
      prompt.set(after(kPromptInterval));
  }

  std::vector<pid_t> pids() const {
    if (is_gone()) return {};
    std::vector<pid_t> all = descendants(init.pid());
    std::erase_if(all, [](pid_t pid) { return !is_alive(pid); });
    return all;
  }

  void wire(std::vector<FdPair> pairs, bool private_network) {
    for (FdPair& channel : pairs) {
      wiring.channel_inodes.push_back(inode_of(channel.second));
      channels.push_back(std::move(channel.first));
      inner_ends.push_back(std::move(channel.second));
    }
    FdPair pipe = make_output_pipe();
    wiring.output_inode = inode_of(pipe.second);
    wiring.private_network = private_network;
    output = std::move(pipe.first);
    inner_ends.push_back(std::move(pipe.second));
  }

  void send(const init::Request& request) {
    link.send(encode(request));
    if (std::holds_alternative<init::Kill>(request)) return expect_end();
    prompt_init();
  }

  bool is_gone() const { return init.pid() == 0; }

  void on_frame(Frame frame) {
    auto report = decode<init::Report>(std::move(frame));
    std::visit([this](auto& body) { on(body); }, report);
    changed.notify_all();
  }

  void on(init::Ready& report) {
    ready = true;
    shared_memory = std::move(report.shared_memory);
  }

  void on(init::Started& report) {
    const std::string about = read_if_present(formatted("/proc/self/fdinfo/{}", report.pidfd.get()));
    const int64_t pid = to_number(value_after(about, "Pid:")).value_or(0);
    if (pid <= 0) {
      failure.emplace("the process ended as it started");
      return;
    }
    watch_main(static_cast<pid_t>(pid), std::move(report.pidfd));
  }

  void on(const init::Ended& report) {
    const bool out_of_memory = report.signal == SIGKILL && claim_out_of_memory_kill(kills_at_start);
    (report.is_tool ? tool_status : main_status) = ExitStatus{report.code, report.signal, out_of_memory};
    if (report.is_tool) tool_running = false;
    if (main_status && !tool_running) send(init::Kill{});
  }

  void on(init::Accesses& report) {
    if (awaited_accesses.empty()) return;
    *awaited_accesses.front() = std::move(report);
    awaited_accesses.pop_front();
  }

  void on(const init::Failed& report) {
    failure.emplace(report.message, report.bad_input ? Error::Kind::kBadInput : Error::Kind::kFailed);
  }

  void on_init_ended() {
    link.drain();
    init_watch.want(false, false);
    const bool was_killed = !init.reap();
    // Without a namespace, the main process's group is as much as can still be found.
    if (was_killed && !shared_memory && main_pid != 0) ::kill(-main_pid, SIGKILL);
    if (!main_status) main_status = ExitStatus{.signal = SIGKILL};
    if (!failure) failure.emplace("its processes were killed");
    changed.notify_all();
  }

  // Waits until `holds()`, and throws if it no longer can.
  template <typename Predicate>
  Task<bool> expect(Predicate holds, Instant deadline) {
    while (!holds()) {
      if (failure) throw Error(*failure);
      if (Clock::now() >= deadline) co_return false;
      co_await changed.wait(deadline);
    }
    co_return true;
  }

  template <typename Predicate>
  Task<> expect_answer(Predicate answered) {
    prompt_init();
    const bool in_time = co_await expect(answered, after(kAnswerLimit));
    if (!in_time) fail("stoker-init did not answer within {}", format_duration(kAnswerLimit));
  }

  Task<> expect_main() {
    return expect_answer([this] { return main_pid != 0; });
  }

  Child init;
  UniqueFd init_pidfd;
  FdWatch init_watch;
  int control_fd;  // the link's
  Link link;       // its closing tells the init to kill everything
  Condition changed;
  Timer prompt{[this] { prompt_init(); }};
  Instant must_end_by = kNever;

  WallClock::time_point created = WallClock::now();
  int64_t kills_at_start = out_of_memory_kills();
  Wiring wiring;
  std::vector<UniqueFd> channels;
  UniqueFd output;
  std::vector<UniqueFd> inner_ends;
  UniqueFd shared_memory;

  bool ready = false;
  bool watched = false;
  bool redirects = false;
  std::deque<std::shared_ptr<std::optional<init::Accesses>>> awaited_accesses;  // in the order of the requests
  pid_t main_pid = 0;
  UniqueFd main_pidfd;
  std::optional<FdWatch> main_watch;
  std::optional<ExitStatus> main_status;
  bool tool_running = false;
  std::optional<ExitStatus> tool_status;
  std::optional<Error> failure;
};

Sandbox::Sandbox(std::unique_ptr<State> state) : state_(std::move(state)) {}

// The kernel ends a namespace's processes with its init. An init without one must run, to hunt them down.
Sandbox::~Sandbox() {
  signal(SIGKILL);
  send_signal(state_->init_pidfd, state_->shared_memory ? SIGKILL : SIGCONT);
}

Task<std::unique_ptr<Sandbox>> Sandbox::create(Launch surroundings) {
  Task<InitProcess> spawning = in_thread([surroundings] { return spawn_init(surroundings); });
  InitProcess started = co_await spawning;
  UniqueFd pidfd = open_pidfd(started.child.pid());
  std::unique_ptr<Sandbox> sandbox(
      new Sandbox(std::make_unique<State>(std::move(started.child), std::move(pidfd), std::move(started.control))));
  State& state = *sandbox->state_;
  state.wire(std::move(started.channels), surroundings.isolated && surroundings.private_network);
  Task<> starting = state.expect_answer([&state] { return state.ready; });
  co_await starting;
  co_return sandbox;
}

Task<std::unique_ptr<Sandbox>> Sandbox::start(Launch launch) {
  std::unique_ptr<Sandbox> sandbox = co_await create(launch);
  std::vector<UniqueFd> ends = sandbox->take_inner_ends();
  std::vector<UniqueFd> fds(kFirstChannelFd);
  fds[STDERR_FILENO] = duplicate(ends.back().get());
  fds[STDOUT_FILENO] = std::move(ends.back());
  std::move(ends.begin(), ends.end() - 1, std::back_inserter(fds));
  co_await sandbox->start_main(std::move(launch), std::move(fds));
  co_return sandbox;
}

Task<> Sandbox::start_main(Launch launch, std::vector<UniqueFd> fds) {
  if (launch.argv.empty()) fail_input("cannot run an empty command");
  init::Spawn spawn{.argv = std::move(launch.argv), .cwd = launch.cwd, .fds = std::move(fds)};
  if (!launch.user.empty()) {
    Task<Account> finding = in_thread([user = launch.user] { return find_account(user); });
    const Account account = co_await finding;
    launch.env.insert({{"HOME", account.home}, {"USER", account.name}, {"LOGNAME", account.name}});
    spawn.user = launch.user;
    spawn.credentials = account.credentials;
    spawn.readable.assign(launch.readable.begin(), launch.readable.end());
  }
  for (const auto& [name, value] : launch.env) spawn.env.push_back(name + '=' + value);
  state_->watched = launch.watched;
  const bool preloaded = launch.isolated && (launch.watched || launch.copyable);
  state_->send(init::Options{launch.inherits_env, launch.watched, launch.isolated && launch.copyable,
                             preloaded ? own_program("stoker-preload.so") : "",
                             launch.slabs ? own_program("stoker-slabs.so") : ""});
  state_->send(std::move(spawn));
  co_await state_->expect_main();
}

// The init is tied to its socket and not to a thread, and stays this pid's child. Each of its reports is written in one
// piece and so read in one: what the link has not delivered is still in the socket.
Json Sandbox::save(const std::function<int(int fd)>& keep) const {
  const State& state = *state_;
  if (state.main_pid == 0 || state.main_status) fail("its process is not running");
  if (state.tool_running) fail("CRIU is at work on it");
  return {{"init_pid", state.init.pid()},
          {"init_pidfd", keep(state.init_pidfd.get())},
          {"control", keep(state.control_fd)},
          {"pid", state.main_pid},
          {"pidfd", keep(state.main_pidfd.get())},
          {"shared_memory", state.shared_memory ? Json(keep(state.shared_memory.get())) : Json()},
          {"created_ns", std::chrono::nanoseconds(state.created.time_since_epoch()).count()},
          {"explained_kills", std::max(state.kills_at_start, explained_kills())},
          {"watched", state.watched},
          {"redirects", state.redirects},
          {"channel_inodes", state.wiring.channel_inodes},
          {"output_inode", state.wiring.output_inode},
          {"private_network", state.wiring.private_network}};
}

std::unique_ptr<Sandbox> Sandbox::inherit(const Json& saved, const std::function<UniqueFd(int)>& take) {
  const auto descriptor = [&](const char* key) {
    if (saved.at(key).is_null()) return UniqueFd();
    UniqueFd fd = take(saved.at(key).get<int>());
    if (::fcntl(fd.get(), F_SETFD, FD_CLOEXEC) != 0) fail_errno("cannot inherit a sandbox's {}", key);
    return fd;
  };
  try {
    auto state = std::make_unique<State>(Child(saved.at("init_pid").get<pid_t>()), descriptor("init_pidfd"),
                                         descriptor("control"));
    state->ready = true;
    state->watch_main(saved.at("pid"), descriptor("pidfd"));
    state->watched = saved.value("watched", false);
    state->redirects = saved.value("redirects", false);
    state->prompt_init();
    state->shared_memory = descriptor("shared_memory");
    state->created = WallClock::time_point(std::chrono::nanoseconds(saved.at("created_ns").get<int64_t>()));
    state->kills_at_start = saved.at("explained_kills");
    state->wiring = {saved.at("channel_inodes"), saved.at("output_inode"), saved.at("private_network")};
    return std::unique_ptr<Sandbox>(new Sandbox(std::move(state)));
  } catch (const Json::exception& error) {
    fail("cannot inherit a sandbox: {}", error.what());
  }
}

void Sandbox::reap_all_but(const std::vector<const Sandbox*>& inherited) {
  for (const pid_t pid : children(::getpid())) {
    const auto is_its_init = [pid](const Sandbox* sandbox) { return sandbox->state_->init.pid() == pid; };
    if (std::ranges::any_of(inherited, is_its_init)) continue;
    const Child reaped_in_the_background(pid);
  }
}

Task<std::vector<Access>> Sandbox::accesses() {
  State& state = *state_;
  if (!state.watched) fail("it was not watched");
  const auto answer = state.awaited_accesses.emplace_back(std::make_shared<std::optional<init::Accesses>>());
  state.send(init::ListAccesses{});
  Task<> listing = state.expect_answer([answer] { return answer->has_value(); });
  co_await listing;
  init::Accesses& report = answer->value();
  if (!report.why_none.empty()) fail_input("cannot learn which files it reads: {}", report.why_none);
  co_return std::move(report.all);
}

void Sandbox::stop_watching() {
  if (state_->watched) state_->send(init::StopWatching{});
}

void Sandbox::mount(const fs::path& source, const fs::path& target) { state_->send(init::Mount{source, target}); }

void Sandbox::offer(const fs::path& source, const fs::path& target) { state_->send(init::Mount{source, target, true}); }

void Sandbox::redirect(std::vector<UniqueFd> calls, std::vector<MovedListener> moved) {
  state_->redirects = !calls.empty();
  for (UniqueFd& each : calls) state_->send(init::Redirect{std::move(each)});
  if (!moved.empty()) state_->send(init::Moved{std::move(moved)});
}

void Sandbox::relay_old_addresses() {
  if (state_->redirects) state_->send(init::Relay{});
}

pid_t Sandbox::init_pid() const { return state_->init.pid(); }

Task<> Sandbox::adopt(pid_t inner_pid) {
  state_->send(init::Adopt{inner_pid});
  co_await state_->expect_main();
}

void Sandbox::start_tool(std::vector<std::string> argv, std::vector<UniqueFd> fds,
                         const std::optional<Credentials>& user) {
  state_->tool_running = true;
  state_->tool_status.reset();
  state_->send(init::Spawn{.is_tool = true,
                           .argv = std::move(argv),
                           .fds = std::move(fds),
                           .user = user ? std::to_string(user->user) : "",
                           .credentials = user.value_or(Credentials())});
}

Task<std::optional<ExitStatus>> Sandbox::tool_exited(Instant deadline) {
  co_await state_->expect([this] { return state_->tool_status.has_value(); }, deadline);
  co_return state_->tool_status;
}

pid_t Sandbox::pid() const { return state_->main_pid; }

std::vector<pid_t> Sandbox::pids() const { return state_->pids(); }

UniqueFd Sandbox::take_channel(int index) { return std::move(state_->channels.at(index)); }
UniqueFd Sandbox::take_output() { return std::move(state_->output); }
std::vector<UniqueFd> Sandbox::take_inner_ends() { return std::move(state_->inner_ends); }
const Wiring& Sandbox::wiring() const { return state_->wiring; }
WallClock::time_point Sandbox::created() const { return state_->created; }

UniqueFd Sandbox::shared_memory() const {
  return state_->shared_memory ? duplicate(state_->shared_memory.get()) : UniqueFd();
}

void Sandbox::signal(int number) { send_signal(state_->main_pidfd, number); }

// The init is asked rather than killed, so that a process that was already dying still has its real status reported.
void Sandbox::kill() {
  signal(SIGKILL);
  state_->send(init::Kill{});
}

Task<ExitStatus> Sandbox::exited() {
  while (!state_->main_status) co_await state_->changed.wait();
  co_return state_->main_status.value();
}

Task<> Sandbox::gone() {
  while (!state_->is_gone()) co_await state_->changed.wait();
}

}  // namespace stoker

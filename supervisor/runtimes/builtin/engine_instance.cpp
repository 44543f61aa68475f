#include "supervisor/runtimes/builtin/engine_instance.h"

#include <csignal>

#include "base/install.h"
#include "base/json.h"
#include "base/overloaded.h"
#include "supervisor/instance/process_state.h"

namespace stoker {
namespace {

bool touched_bad_memory(const ExitStatus& status) { return status.signal == SIGSEGV || status.signal == SIGBUS; }

// Whether it ended in a way that a request could have caused.
bool crashed(const ExitStatus& status) {
  return status.code != 0 || touched_bad_memory(status) || status.signal == SIGABRT || status.signal == SIGILL ||
         status.signal == SIGFPE;
}

}  // namespace

EngineInstance::EngineInstance(Role initial_role, EngineProgram& program, std::shared_ptr<EngineMemory> memory)
    : ProcessInstance(program.context_, initial_role, memory->placement),
      program_(program),
      memory_(std::move(memory)),
      id_(program.next_engine_++) {}

namespace {

bool is_needed_by_engine(std::string_view variable) {
  constexpr std::array kPrefixes{"CUBLAS", "NVIDIA_", "__NV", "LD_", "GLIBC_", "MALLOC_", "STOKER_"};
  return variable == "HOME" || variable == "TMPDIR" || variable.find("CUDA_") != std::string_view::npos ||
         variable.ends_with("SAN_OPTIONS") ||
         std::ranges::any_of(kPrefixes, [variable](const char* prefix) { return variable.starts_with(prefix); });
}

}  // namespace

Launch EngineInstance::prepare_launch() {
  static_assert(kEngineFd == kWorkerFd + 1);
  // The driver binds an abstract socket, so two copies of one image need a network namespace each.
  Launch launch{.argv = {own_program("stoker-worker"), role == Role::kLoader ? "load" : "serve"},
                .cwd = "/",
                .channels = 1,
                .private_network = role != Role::kLoader};
  launch.readable = program_.model_.files;
  // The supervisor's environment may hold secrets, which must not get into a snapshot.
  launch.inherits_env = false;
  launch.env = inherited_environment();
  std::erase_if(launch.env, [](const auto& variable) { return !is_needed_by_engine(variable.first); });
  return launch;
}

void EngineInstance::connect(UniqueFd channel) {
  link_.emplace(
      std::move(channel), [this](Frame frame) { receive(decode<FromEngine>(std::move(frame))); },
      [this](const std::string& reason) {
        if (!reason.empty()) die(reason);
      });
  watchdog_ = Job(watch_progress());
}

void EngineInstance::on_spawned(Sandbox& sandbox, bool restored) {
  connect(sandbox.take_channel(1));
  if (restored) return;
  EngineSetup setup = memory_->setup;
  setup.device = placement().place().name();
  if (const auto left = context().host.budget.budget_left(placement().place()))
    setup.budget_bytes = std::max<uint64_t>(*left, 1);
  send(setup);
}

Task<> EngineInstance::until_warm() {
  if (role == Role::kLoader) {
    while (!memory_->loaded()) co_await changed_.wait();
    set_state(State::kEnding);
  } else {
    while (library() != Library::kAttached || !tuned_) co_await changed_.wait();
  }
}

Task<> EngineInstance::before_resume() {
  memory_ = program_.memory_;
  co_return;
}

Task<std::vector<pid_t>> EngineInstance::find_gpu_processes() {
  std::vector<pid_t> found;
  if (placement().place().gpu) found.push_back(pid());
  co_return found;
}

Task<std::string> EngineInstance::canary() {
  canary_answer_.reset();
  send(Canary{});
  while (!canary_answer_) co_await changed_.wait();
  co_return *canary_answer_;
}

void EngineInstance::enlist() {
  program_.router_.dispatcher.add_engine(id_, program_.ledger_of(*memory_), memory_->setup.max_sequences,
                                         [this](const ToEngine& message) { send(message); });
}

// An engine hands its requests over after one step, and the watchdog kills one that does not.
Task<> EngineInstance::withdraw(Instant /*deadline*/) {
  program_.router_.dispatcher.retire_engine(id_);
  while (alive() && !program_.router_.dispatcher.engine_idle(id_)) co_await changed_.wait();
  if (alive()) program_.router_.dispatcher.remove_engine(id_);
}

void EngineInstance::send(const ToEngine& message) {
  if (std::holds_alternative<Parse>(message)) ++parses_sent_;
  link_->send(encode(message));
}

void EngineInstance::receive(FromEngine message) {
  if (loss_) return;
  Dispatcher& dispatcher = program_.router_.dispatcher;
  const Overloaded handle{
      [this](Tuned& tuned) {
        program_.keep_tuning(*memory_, std::move(tuned.tuning));
        tuned_ = true;
      },
      [this](CanaryAnswer& canary) { canary_answer_ = std::move(canary.answer); },
      [this](const Pong&) { ++steps_heard_; },
      [&](Parsed& parsed) {
        ++parses_answered_;
        dispatcher.receive(id_, std::move(parsed));
      },
      [&](const Refused& refused) {
        ++parses_answered_;
        dispatcher.receive(id_, refused);
      },
      [&](const Progress& progress) {
        ++steps_heard_;
        dispatcher.receive(id_, progress);
      },
  };
  std::visit(handle, message);
  changed_.notify_all();
}

// On a GPU the requests move on at once, long before the driver has torn the process down. On the CPU a segmentation
// fault may have hit the KV region, and the exit status that tells is only a moment away.
void EngineInstance::on_noticed(Death& death) {
  if (placement().place().gpu || death.planned || death.fault) hand_over(death, death.fault == Fault::Kind::kBadMemory);
}

void EngineInstance::on_exited(Death& death) {
  if (!loss_) hand_over(death, touched_bad_memory(*death.status));
  if (death.planned || death.fault) return;
  Dispatcher& dispatcher = program_.router_.dispatcher;
  const bool killed = death.status->signal == SIGKILL && death.cause.empty();
  if (killed ? dispatcher.blame_for_kill(*loss_, describe_death())
             : crashed(*death.status) && dispatcher.blame(*loss_, describe_death())) {
    ++program_.router_.convictions;
  }
}

void EngineInstance::on_gone() {
  loss_->quarantine.clear();
  program_.router_.dispatcher.dispatch();
}

void EngineInstance::hand_over(Death& death, bool regions_suspect) {
  Dispatcher& dispatcher = program_.router_.dispatcher;
  loss_ = dispatcher.remove_engine(id_);
  death.requests = loss_->requests.size();
  if (regions_suspect && memory_ == program_.memory_) program_.empty_cache(true);
  if (death.fault && dispatcher.blame(*loss_, death.cause)) ++program_.router_.convictions;
  dispatcher.dispatch();
}

Task<> EngineInstance::watch_progress() {
  // Counting silent looks, rather than time, forgives a pause of the supervisor itself.
  constexpr int kLooks = 8;
  int silent_looks = 0;
  int unparsed_looks = 0;
  while (alive()) {
    const Duration limit = context().config.stall_timeout;
    const uint64_t steps = steps_heard_;
    const uint64_t parses = parses_answered_;
    const bool parse_due = parses_sent_ > parses;
    if (silent_looks == 1) send(Ping{});
    co_await sleep_for(limit / kLooks);

    const bool watched = state() == State::kReady || state() == State::kDraining;
    silent_looks = watched && steps_heard_ == steps ? silent_looks + 1 : 0;
    unparsed_looks = watched && parse_due && parses_answered_ == parses ? unparsed_looks + 1 : 0;
    if (silent_looks <= kLooks && unparsed_looks <= kLooks) continue;
    if (stopped_by_signal(pid())) {
      die(formatted("it was stopped by a signal, and made no progress for {}", format_duration(limit)));
    } else {
      die(formatted("it hung: no progress for {}", format_duration(limit)), Fault::Kind::kFailed);
    }
  }
}

Json EngineInstance::serialize(const KeepFd& keep) const {
  Json saved = ProcessInstance::serialize(keep);
  saved["engine_link"] = keep(link_->fd());
  return saved;
}

void EngineInstance::inherit(const Json& saved, const TakeFd& take) {
  ProcessInstance::inherit(saved, take);
  connect(take(saved.at("engine_link")));
}

}  // namespace stoker

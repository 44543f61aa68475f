#include "supervisor/runtimes/builtin/engine_instance.h"

#include <csignal>

#include "base/install.h"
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

EngineInstance::EngineInstance(Role initial_role, EngineRuntime& runtime, std::shared_ptr<EngineSite> home)
    : Instance(runtime.context_, initial_role, home->site),
      runtime_(runtime),
      home_(std::move(home)),
      id_(runtime.next_engine_++) {}

Launch EngineInstance::prepare_launch() {
  static_assert(kEngineFd == kWorkerFd + 1);
  // The driver binds an abstract socket, so two copies of one image need a network namespace each.
  Launch launch{.argv = {own_program("stoker-worker"), role == Role::kLoader ? "load" : "serve"},
                .cwd = "/",
                .channels = 1,
                .private_network = role != Role::kLoader};
  launch.readable = runtime_.model_.files;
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
  EngineSetup setup = home_->setup;
  setup.device = site().place.name();
  if (const auto left = context().host.rooms.budget_left(site().place))
    setup.budget_bytes = std::max<uint64_t>(*left, 1);
  send(setup);
}

Task<> EngineInstance::until_warm() {
  if (role == Role::kLoader) {
    while (!home_->loaded()) co_await changed().wait();
    expect_exit();
  } else {
    while (!said_warm() || !tuned_) co_await changed().wait();
  }
}

Task<> EngineInstance::before_resume() {
  home_ = runtime_.home_;
  co_return;
}

Task<std::vector<pid_t>> EngineInstance::find_gpu_processes() {
  std::vector<pid_t> found;
  if (site().place.gpu) found.push_back(pid());
  co_return found;
}

Task<std::string> EngineInstance::canary() {
  canary_answer_.reset();
  send(Canary{});
  while (!canary_answer_) co_await changed().wait();
  co_return *canary_answer_;
}

void EngineInstance::enlist() {
  runtime_.dispatcher_.add_engine(id_, runtime_.ledger_of(*home_), home_->setup.max_sequences,
                                  [this](const ToEngine& message) { send(message); });
}

Task<> EngineInstance::withdraw() {
  runtime_.dispatcher_.retire_engine(id_);
  while (alive() && !runtime_.dispatcher_.engine_idle(id_)) co_await changed().wait();
  if (alive()) runtime_.dispatcher_.remove_engine(id_);
}

void EngineInstance::send(const ToEngine& message) {
  if (std::holds_alternative<Parse>(message)) ++parses_sent_;
  link_->send(encode(message));
}

void EngineInstance::receive(FromEngine message) {
  if (loss_) return;
  Dispatcher& dispatcher = runtime_.dispatcher_;
  const Overloaded handle{
      [this](Tuned& tuned) {
        runtime_.keep_tuning(*home_, std::move(tuned.tuning));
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
  changed().notify_all();
}

// On a GPU the requests move on at once, long before the driver has torn the process down. On the CPU a segmentation
// fault may have hit the KV region, and the exit status that tells is only a moment away.
void EngineInstance::on_noticed(Death& death) {
  if (site().place.gpu || death.planned || death.fault) hand_over(death, death.fault == Fault::Kind::kBadMemory);
}

void EngineInstance::on_exited(Death& death) {
  if (!loss_) hand_over(death, touched_bad_memory(*death.status));
  if (!death.planned && !death.fault && crashed(*death.status) &&
      runtime_.dispatcher_.blame(*loss_, describe_death())) {
    ++runtime_.convictions_;
  }
}

void EngineInstance::on_gone() {
  loss_->quarantine.clear();
  runtime_.dispatcher_.dispatch();
}

void EngineInstance::hand_over(Death& death, bool regions_suspect) {
  Dispatcher& dispatcher = runtime_.dispatcher_;
  loss_ = dispatcher.remove_engine(id_);
  death.requests = loss_->requests.size();
  if (regions_suspect && home_ == runtime_.home_) runtime_.distrust_regions();
  if (death.fault && dispatcher.blame(*loss_, death.cause)) ++runtime_.convictions_;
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

    const bool watched = (in_place || leaving) && !suspended();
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

}  // namespace stoker

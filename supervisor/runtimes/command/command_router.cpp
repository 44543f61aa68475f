#include "supervisor/runtimes/command/command_router.h"

#include "base/json.h"

namespace stoker {
namespace {

// A request that may be sent again is not, after this many instances have failed to answer it. A bystander of a
// request that kills instances loses four.
constexpr int kMostDeliveries = 6;
// How long after a connection broke a death may become known, and still count as its cause.
constexpr auto kDeathNotice = std::chrono::milliseconds(100);

Forwarding forwarding_for(const CommandConfig& command, const Exchange& exchange) {
  Forwarding forwarding{.target = exchange.target(), .keep_body = command.retry_safe};
  if (has_path_prefix(exchange.path(), command.path_prefix)) forwarding.prefix = command.path_prefix;
  std::string& target = forwarding.target;
  target.erase(0, forwarding.prefix.size());
  if (!target.starts_with('/')) target.insert(0, "/");
  if (!is_public(command, target.substr(0, target.find('?')))) {
    throw HttpError(404, formatted("{:.200} is not among the public_paths", exchange.path()), "not_found");
  }
  return forwarding;
}

}  // namespace

std::shared_ptr<CommandInstance> CommandRouter::idlest_replica() const {
  std::shared_ptr<CommandInstance> idlest;
  for (const auto& each : context_.instances.in_place(Instance::Role::kActive)) {
    const auto instance = std::static_pointer_cast<CommandInstance>(each);
    if (!idlest || instance->requests() < idlest->requests()) idlest = instance;
  }
  return idlest;
}

// A request that finds no replica goes back to the gate, with the number of its deliveries as its journal.
Task<Json> CommandRouter::serve(Exchange& exchange, Instant arrived, Json journal) {
  using Outcome = Forwarded::Outcome;
  if (journal.contains("request"))
    throw HttpError(503, "the worker was changed while the request was running; send it again", "worker_unavailable");
  const CommandConfig& command = context_.config.command.value();
  const Forwarding forwarding = forwarding_for(command, exchange);
  const Digest fingerprint = exchange.fingerprint();

  const uint64_t releases = releases_;
  for (int deliveries = journal.is_null() ? 1 : journal.get<int>();;) {
    Mutex::Lock trial;
    if (suspects_.trial_time(fingerprint, Clock::now()) > Duration::zero()) trial = co_await trial_.lock();
    refuse_if_convicted(suspects_, fingerprint);
    const std::shared_ptr<CommandInstance> instance = idlest_replica();
    if (!instance || releases_ != releases) co_return deliveries;
    const Forwarded result = co_await deliver(instance, exchange, forwarding, std::move(trial));
    if (result.outcome == Outcome::kAnswered) co_return Json();
    refuse_if_convicted(suspects_, fingerprint);

    const bool again =
        result.outcome == Outcome::kUndelivered
            ? Clock::now() < arrived + context_.config.hold_timeout
            : result.outcome == Outcome::kUnanswered && command.retry_safe && ++deliveries <= kMostDeliveries;
    if (!again) {
      const std::string cause = instance->alive() ? result.reason : instance->describe_death();
      throw HttpError(502, formatted("{} did not answer: {}", context_.config.name, cause), "worker_fault");
    }
  }
}

// Forwards a request once, and notes what the outcome says about it. `trial` is empty unless it is a suspect.
Task<Forwarded> CommandRouter::deliver(std::shared_ptr<CommandInstance> instance, Exchange& exchange,
                                       Forwarding forwarding, Mutex::Lock trial) {
  using Outcome = Forwarded::Outcome;
  const Digest fingerprint = exchange.fingerprint();
  const Instant began = Clock::now();
  const bool found_it_idle = instance->requests() == 0;
  const uint64_t deliveries_before = instance->deliveries();
  std::optional<Timer> acquittal;
  if (trial) {
    acquittal.emplace([&] {
      suspects_.acquit(fingerprint);
      trial.reset();
    });
    acquittal->set(began + suspects_.trial_time(fingerprint, began));
  }
  const Forwarded result = co_await instance->forward(exchange, std::move(forwarding));
  acquittal.reset();
  if (result.outcome == Outcome::kAnswered) ++answered_;
  // Servers send a stream's head before they do any of its work.
  if (exchange.ended() || exchange.body_begun()) {
    suspects_.acquit(fingerprint);
    if (!exchange.demand.polling) ++progress_;
    co_return result;
  }

  const Suspects::Death death{instance->pid(), Clock::now() - began,
                              trial || (found_it_idle && instance->deliveries() == deliveries_before + 1)};
  const bool reached_it = result.outcome != Outcome::kUndelivered;
  co_await instance->until(Instance::State::kDead, after(reached_it ? kDeathNotice : kDeathNotice / 20));
  if (!reached_it || instance->alive() || instance->death().planned || exchange.demand.polling) co_return result;
  suspects_.note_death(fingerprint, death, Clock::now());
  if (suspects_.convicted(fingerprint, Clock::now())) ++progress_;
  co_return result;
}

void CommandRouter::describe(Json& status) const { status["requests"]["answered"] = answered_; }

}  // namespace stoker

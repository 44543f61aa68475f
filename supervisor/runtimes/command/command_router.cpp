#include "supervisor/runtimes/command/command_router.h"

#include "base/json.h"

namespace stoker {
namespace {

// A request that may be sent again is not, after this many instances have failed to answer it.
constexpr int kMostDeliveries = 3;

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
  std::string target = exchange.target();
  if (has_path_prefix(exchange.path(), command.path_prefix)) target.erase(0, command.path_prefix.size());
  if (!target.starts_with('/')) target.insert(0, "/");
  if (!is_public(command, target.substr(0, target.find('?')))) {
    throw HttpError(404, formatted("{:.200} is not among the public_paths", exchange.path()), "not_found");
  }

  const uint64_t releases = releases_;
  for (int deliveries = journal.is_null() ? 1 : journal.get<int>();;) {
    const std::shared_ptr<CommandInstance> instance = idlest_replica();
    if (!instance || releases_ != releases) co_return deliveries;
    const Forwarded result = co_await instance->forward(exchange, target);
    if (result.outcome == Outcome::kAnswered) ++answered_;
    if (result.outcome == Outcome::kAnswered || result.outcome == Outcome::kCutShort) co_return Json();

    const bool again =
        result.outcome == Outcome::kUndelivered
            ? Clock::now() < arrived + context_.config.hold_timeout
            : result.outcome == Outcome::kUnanswered && command.retry_safe && ++deliveries <= kMostDeliveries;
    if (!again) {
      throw HttpError(502, formatted("{} did not answer: {}", context_.config.name, result.reason), "worker_fault");
    }
    // Its sockets can close before its death is known.
    if (instance->alive()) co_await instance->until(Instance::State::kExited, after(std::chrono::milliseconds(5)));
  }
}

void CommandRouter::describe(Json& status) const { status["requests"]["answered"] = answered_; }

}  // namespace stoker

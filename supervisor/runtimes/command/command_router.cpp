#include "supervisor/runtimes/command/command_router.h"

#include "base/finally.h"
#include "base/json.h"
#include "base/text.h"
#include "config/engines.h"
#include "supervisor/runtimes/command/llama_journal.h"
#include "supervisor/runtimes/command/plugin_journal.h"

namespace stoker {
namespace {

// A request that may be sent again is not, after this many instances in a row have added nothing to its answer. A
// bystander of a request that kills instances loses four.
constexpr int kMostDeliveries = 6;
// How long after a connection broke a death may become known, and still count as its cause.
constexpr auto kDeathNotice = std::chrono::milliseconds(100);

Forwarding forwarding_for(const CommandConfig& command, const Exchange& exchange) {
  Forwarding forwarding{.target = exchange.target()};
  if (has_path_prefix(exchange.path(), command.path_prefix)) forwarding.prefix = command.path_prefix;
  std::string& target = forwarding.target;
  target.erase(0, forwarding.prefix.size());
  if (!target.starts_with('/')) target.insert(0, "/");
  if (!is_public(command, target.substr(0, target.find('?')))) {
    throw HttpError(404, formatted("{:.200} is not among the public_paths", exchange.path()), "not_found");
  }
  forwarding.keep_body =
      command.retry_safe || (command.repeats_inference && is_inference(exchange.method(), exchange.path()));
  return forwarding;
}

// Whether a body may be a JSON object that asks for a stream. A wrong yes costs only a journal that stays empty.
bool may_ask_for_stream(std::string_view body) {
  constexpr std::string_view kMember = R"("stream")";
  if (!trim(body).ends_with('}')) return false;
  while (const void* found = ::memmem(body.data(), body.size(), kMember.data(), kMember.size())) {
    body.remove_prefix(static_cast<const char*>(found) - body.data() + kMember.size());
    if (body.substr(std::min(body.find_first_not_of(": \t\r\n"), body.size())).starts_with("true")) return true;
  }
  return false;
}

size_t events_delivered(const Exchange& exchange) { return exchange.journal ? exchange.journal->events() : 0; }

}  // namespace

std::shared_ptr<CommandInstance> CommandRouter::idlest_replica() const {
  std::shared_ptr<CommandInstance> idlest;
  for (const auto& each : context_.instances.in_place(Instance::Role::kActive)) {
    const auto instance = std::static_pointer_cast<CommandInstance>(each);
    if (!idlest || instance->requests() < idlest->requests()) idlest = instance;
  }
  return idlest;
}

void CommandRouter::files_changed() {
  lineage_ = random_u64();
  release_requests();
}

Task<> CommandRouter::begin_journal(Exchange& exchange) {
  const std::string_view path = exchange.path();
  const CommandConfig& command = context_.config.command.value();
  exchange.journal.reset();
  if (!command.repeats_inference || exchange.method() != "POST") co_return;
  // llama-server's own /completions has events of another shape.
  if (!path.ends_with("/v1/completions") && !path.ends_with("/chat/completions")) co_return;
  std::shared_ptr<const std::string> body;
  try {
    body = co_await exchange.peek_body();
  } catch (const HttpError& error) {
    if (error.status() != 413) throw;  // a larger body passes as it arrives
  }
  if (!body || !may_ask_for_stream(*body)) co_return;
  if (command.engine != KnownEngine::kLlamaServer) {
    exchange.journal = std::make_shared<PluginJournal>();
  } else if (LlamaJournal::suits(*body)) {
    if (!draw_socket_) draw_socket_ = std::make_shared<DrawSocket>();
    exchange.journal = std::make_shared<LlamaJournal>(draw_socket_);
  }
}

// A request that finds no replica goes back to the gate.
Task<Json> CommandRouter::serve(Exchange& exchange, Instant arrived, Json journal) {
  using Outcome = Forwarded::Outcome;
  const uint64_t releases = releases_;
  const uint64_t lineage = lineage_;
  const bool was_here = journal.contains("lineage") && journal["lineage"] == lineage;
  if (journal.contains("request") || (exchange.begun() && !was_here))
    throw HttpError(503, "the worker was changed while the request was running; send it again", "worker_unavailable");
  const Forwarding forwarding = forwarding_for(context_.config.command.value(), exchange);
  if (!was_here) co_await begin_journal(exchange);
  const Digest fingerprint = exchange.fingerprint();

  if (exchange.begun()) arrived = Clock::now();
  for (int deliveries = journal.is_null() ? 1 : journal.value("deliveries", 1);;) {
    Mutex::Lock trial;
    if (suspects_.trial_time(fingerprint, Clock::now()) > Duration::zero()) trial = co_await trial_.lock();
    refuse_if_convicted(suspects_, fingerprint);
    const std::shared_ptr<CommandInstance> instance = idlest_replica();
    if (!instance || releases_ != releases) {
      Json so_far{{"deliveries", deliveries}, {"lineage", lineage}};
      co_return so_far;
    }
    const size_t events = events_delivered(exchange);
    const Forwarded result = co_await deliver(instance, exchange, forwarding, std::move(trial));
    if (result.outcome == Outcome::kAnswered) co_return Json();
    refuse_if_convicted(suspects_, fingerprint);

    if (events_delivered(exchange) > events) {
      deliveries = 0;
      arrived = Clock::now();
    }
    const bool repeatable =
        result.outcome == Outcome::kInterrupted || (result.outcome == Outcome::kUnanswered && forwarding.keep_body);
    const bool again = result.outcome == Outcome::kUndelivered ? Clock::now() < arrived + context_.config.hold_timeout
                                                               : repeatable && ++deliveries <= kMostDeliveries;
    if (!again) {
      const std::string cause = instance->alive() ? result.reason : instance->describe_death();
      throw HttpError(502, formatted("{} did not answer: {}", context_.config.name, cause), "worker_fault");
    }
  }
}

// `trial` is empty unless the request is a suspect. It is released here if the request outlasts its trial.
Task<Forwarded> CommandRouter::forward(CommandInstance& instance, Exchange& exchange, Forwarding forwarding,
                                       Mutex::Lock& trial) {
  std::optional<Timer> acquittal;
  std::optional<Timer> adjournment;
  if (trial) {
    const Digest fingerprint = exchange.fingerprint();
    acquittal.emplace([this, fingerprint, &trial] {
      suspects_.acquit(fingerprint);
      trial.reset();
    });
    acquittal->set(after(suspects_.trial_time(fingerprint, Clock::now())));
    // A subscription may have been open for an hour at each death. The other suspects cannot wait twice that long.
    adjournment.emplace([&] {
      if (exchange.body_begun()) trial.reset();
    });
    adjournment->set(after(context_.config.hold_timeout / 2));
  }
  co_return co_await instance.forward(exchange, std::move(forwarding));
}

// Forwards a request once, and notes what the outcome says about it.
Task<Forwarded> CommandRouter::deliver(std::shared_ptr<CommandInstance> instance, Exchange& exchange,
                                       Forwarding forwarding, Mutex::Lock trial) {
  using Outcome = Forwarded::Outcome;
  const Digest fingerprint = exchange.fingerprint();
  const Instant began = Clock::now();
  const bool found_it_idle = instance->requests() == 0;
  const uint64_t deliveries_before = instance->deliveries();
  const size_t events_before = events_delivered(exchange);
  Forwarded result;
  bool broke_off = false;  // for good: a stream that goes on from where it was is judged by what happens there
  bool cleared = false;
  {
    // This runs too if the client hangs up, which cancels the task.
    const Finally judge([&] {
      const bool advanced = exchange.journal ? events_delivered(exchange) > events_before : exchange.body_begun();
      cleared = exchange.answered() || (advanced && !broke_off);
      if (exchange.answered()) ++answered_;
      if ((advanced || cleared) && !exchange.demand.polling) ++progress_;
      if (cleared) suspects_.acquit(fingerprint);
    });
    result = co_await forward(*instance, exchange, std::move(forwarding), trial);
    broke_off = result.outcome != Outcome::kAnswered && result.outcome != Outcome::kInterrupted;
  }
  if (exchange.ended()) co_return result;

  const Suspects::Death death{instance->pid(), Clock::now() - began,
                              trial || (found_it_idle && instance->deliveries() == deliveries_before + 1)};
  const bool reached_it = result.outcome != Outcome::kUndelivered;
  co_await instance->until(Instance::State::kDead, after(reached_it ? kDeathNotice : kDeathNotice / 20));
  if (cleared || !reached_it || instance->alive() || instance->death().planned || exchange.demand.polling)
    co_return result;
  suspects_.note_death(fingerprint, death, Clock::now());
  if (suspects_.convicted(fingerprint, Clock::now())) ++progress_;
  co_return result;
}

void CommandRouter::describe(Json& status) const { status["requests"]["answered"] = answered_; }

}  // namespace stoker

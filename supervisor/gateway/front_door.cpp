#include "supervisor/gateway/front_door.h"

#include <algorithm>

#include "base/finally.h"
#include "base/json.h"
#include "base/text.h"
#include "supervisor/gateway/access.h"
#include "supervisor/gateway/endpoints.h"
#include "supervisor/gateway/metrics.h"

namespace stoker {
namespace {

constexpr std::string_view kModels = "/v1/models";

Task<> run_then_notify(Task<> task, std::exception_ptr& error, Condition& ended) {
  try {
    co_await task;
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  ended.notify_all();
}

// A WebSocket has no end to wait for, so the timeout ends with its handshake.
Task<> within(Duration timeout, const Exchange& exchange, Task<> serving) {
  std::exception_ptr error;
  Condition ended;
  Task<> running = run_then_notify(std::move(serving), error, ended);
  running.start();
  if (!running.done()) co_await ended.wait(after(timeout));
  if (!running.done() && exchange.ended()) co_await ended.wait();
  if (error) std::rethrow_exception(error);
  if (running.done()) co_return;
  throw HttpError(504, formatted("it took longer than the request_timeout of {}", format_duration(timeout)),
                  "request_timeout");
}

}  // namespace

FrontDoor::FrontDoor(Supervised supervised, std::vector<UniqueFd> sockets)
    : supervised_(std::move(supervised)),
      finder_(config(), supervised_.workers),
      incidents_(supervised_.host.events),
      traffic_(supervised_.host.state.access_log()),
      store_size_(supervised_.host.snapshots),
      server_(std::move(sockets), config().limits, [this](Exchange& exchange) { return answer(exchange); }) {}

Task<> FrontDoor::answer(Exchange& exchange) {
  Visit visit;
  co_await attend(exchange, visit, dispatch(exchange, visit));
}

Task<> FrontDoor::resume(std::shared_ptr<Worker> worker, Json saved, Exchange& exchange) {
  Visit visit{.worker = worker->config().name};
  co_await attend(exchange, visit, finish(worker, saved, exchange));
}

Task<> FrontDoor::finish(std::shared_ptr<Worker> worker, Json saved, Exchange& exchange) {
  co_await supervise(worker, exchange, worker->resume(exchange, saved));
}

// What is done before and after every request.
Task<> FrontDoor::attend(Exchange& exchange, Visit& visit, Task<> answering) {
  const bool logged = config().access_log;
  if (logged) visit.peer = exchange.peer();
  const Finally record([&] { traffic_.record(exchange, visit, logged); });
  note_access(config(), exchange);
  try {
    co_await answering;
  } catch (const std::exception& thrown) {
    const HttpError error = exchange.error_for(thrown);
    visit.error_status = error.status();
    exchange.fail_with(error);
  }
}

Task<> FrontDoor::dispatch(Exchange& exchange, Visit& visit) {
  const std::string_view path = exchange.path();
  if (is_health_check(exchange.method(), path)) {
    co_return answer_health(supervised_.workers, supervised_.shutting_down(), exchange);
  }
  if (is_preflight(exchange)) co_return co_await answer_preflight(exchange, visit);
  if (!has_key(config(), exchange)) {
    co_return exchange.refuse(
        401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        "invalid_api_key", {{"WWW-Authenticate", "Bearer"}});
  }

  if (exchange.method() == "GET" || exchange.method() == "HEAD") {
    // Where /metrics belongs to a program, Stoker's own are still at the longer path.
    const bool ours = finder_.by_head(exchange) == nullptr;
    if (path == "/stoker/metrics" || (ours && path == "/metrics")) co_return co_await answer_metrics(exchange);
    if (ours && has_path_prefix(path, kModels)) {
      const std::string wanted = percent_decoded(path.substr(std::min(path.size(), kModels.size() + 1)));
      co_return answer_models(supervised_.workers, config(), supervised_.started, wanted, exchange);
    }
  }

  const std::shared_ptr<Worker> worker = co_await finder_.choose(exchange);
  visit.worker = worker->config().name;
  co_await hand_over(worker, exchange);
}

Task<> FrontDoor::hand_over(std::shared_ptr<Worker> worker, Exchange& exchange) {
  // Half a request must not wake a worker or hold up its drain. But a program gets a large body as it arrives, and a
  // chunked one at once, since its client may wait for answers as it sends.
  if (!worker->config().command) {
    co_await exchange.peek_body();
  } else if (exchange.body_bytes()) {
    co_await exchange.peek_start();
  }
  const Poll poll = kind_of_poll(worker->config(), exchange);
  if (poll == Poll::kModels) model_lists_.listen(worker->config(), exchange);
  exchange.demand.polling = poll != Poll::kNone;
  const bool answered = co_await supervise(worker, exchange, worker->serve(exchange));
  if (!answered) co_await answer_for_parked(worker, poll, exchange);
}

// Runs a worker's part of a request, and keeps from the client why it failed. False for a poll that found the
// worker asleep.
Task<bool> FrontDoor::supervise(std::shared_ptr<Worker> worker, Exchange& exchange, Task<> serving) {
  const Duration timeout = worker->config().request_timeout;
  if (timeout != Duration::zero()) serving = within(timeout, exchange, std::move(serving));
  try {
    co_await serving;
    co_return true;
  } catch (const WorkerAsleep&) {
    co_return false;
  } catch (const HttpError& error) {
    if (error.status() < 500) throw;
    throw incidents_.for_client(worker->config().name, worker->state(), error);
  }
}

Task<> FrontDoor::answer_for_parked(std::shared_ptr<Worker> worker, Poll poll, Exchange& exchange) {
  exchange.keep_no_response();
  if (poll == Poll::kMetrics) {
    co_await answer_metrics(exchange);
  } else if (poll == Poll::kHealth) {
    exchange.respond(200, "application/json", to_text({{"status", "ok"}, {"state", to_string(worker->state())}}));
  } else if (!model_lists_.repeat(worker->config(), exchange)) {
    answer_models({worker}, config(), supervised_.started, "", exchange);
  }
}

Task<> FrontDoor::answer_preflight(Exchange& exchange, Visit& visit) {
  if (!exchange.notes.cors_headers.empty()) co_return allow_preflight(exchange);
  const std::shared_ptr<Worker> worker = finder_.for_preflight(exchange);
  if (!worker) throw HttpError(403, "this origin is not among the allowed_origins", "origin_not_allowed");
  // Nobody wakes a worker without a key. The request that follows will need one, so allowing it gives nothing away.
  exchange.demand.polling = !has_key(config(), exchange);
  visit.worker = worker->config().name;
  const bool answered = co_await supervise(worker, exchange, worker->serve(exchange));
  if (!answered) allow_preflight(exchange);
}

Task<> FrontDoor::answer_metrics(Exchange& exchange) {
  const std::optional<StoreSize::Size> store = co_await store_size_.measure();
  exchange.respond(200, kMetricsType, render_metrics(supervised_.status(), traffic_, server_, store));
}

}  // namespace stoker

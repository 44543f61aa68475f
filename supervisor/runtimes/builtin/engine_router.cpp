#include "supervisor/runtimes/builtin/engine_router.h"

#include "base/finally.h"
#include "base/hash.h"
#include "supervisor/http/exchange.h"
#include "supervisor/instance/serialization.h"

namespace stoker {
namespace {

constexpr std::string_view kJson = "application/json";

Json to_json(const Histogram& histogram) {
  return {{"bounds_s", Histogram::kBoundsSeconds}, {"counts", histogram.counts}, {"sum_s", histogram.sum_seconds}};
}

}  // namespace

class EngineRouter::HttpClient : public Client {
 public:
  HttpClient(Exchange& exchange, Latencies& latencies, Instant arrived)
      : exchange_(exchange), latencies_(latencies), last_token_(arrived) {}

  void count_token() override {
    const Instant now = Clock::now();
    (has_token_ ? latencies_.token_gap : latencies_.first_token).add(now - std::exchange(last_token_, now));
    if (!std::exchange(has_token_, true)) exchange_.release_body();  // the journal has dropped it
  }

  void write(std::string_view bytes, bool streamed, bool last) override {
    if (streamed) {
      if (!exchange_.begun()) exchange_.begin(200, "text/event-stream", {{"Cache-Control", "no-cache"}});
      if (!bytes.empty()) exchange_.write(bytes);
      if (last) exchange_.end();
    } else {
      body_ += bytes;
      if (last) exchange_.respond(200, kJson, body_);
    }
    if (last) ended.notify_all();
  }

  void refuse(int status, std::string_view body) override {
    if (status >= 500) return abort(status, std::string(body));
    exchange_.respond(status, kJson, body);
    ended.notify_all();
  }

  void abort(int status, const std::string& message) override {
    end_with({status, message, status == 503 ? "worker_unavailable" : "worker_fault"});
  }

  void convict(const std::string& message) override { end_with({500, message, kKillsWorker}); }

  Json serialize() const { return {{"body", body_}, {"has_token", has_token_}}; }

  void inherit(const Json& saved) {
    body_ = saved.at("body");
    has_token_ = saved.at("has_token");
  }

  Condition ended;
  bool released = false;
  std::optional<HttpError> failure;

 private:
  void end_with(const HttpError& error) {
    exchange_.save_handler = nullptr;  // the dispatcher has forgotten the request
    failure = error;
    ended.notify_all();
  }

  Exchange& exchange_;
  Latencies& latencies_;
  Instant last_token_;
  bool has_token_ = false;
  std::string body_;
};

Task<Json> EngineRouter::serve(Exchange& exchange, Instant arrived, Json journal) {
  HttpClient client(exchange, latencies_, arrived);
  const Finally leave([this, entry = clients_.insert(&client).first] { clients_.erase(entry); });
  const std::string model = model_key();
  const Digest fingerprint = exchange.fingerprint();
  RequestId id = 0;
  const Finally free_its_slot([this, &id, &exchange] {
    exchange.save_handler = nullptr;
    dispatcher.cancel(id);
  });
  if (journal.contains("request")) {
    id = take_over(journal, client);
  } else {
    if (exchange.begun()) throw HttpError(503, "a command began this stream; send it again", "worker_unavailable");
    refuse_if_convicted(suspects_, fingerprint);
    Parse source;
    source.path = exchange.path();
    source.body = co_await exchange.read_body();
    source.model = context_.config.engine.model;
    source.nonce = random_u64();
    source.created = WallClock::to_time_t(WallClock::now());
    id = dispatcher.submit(std::move(source), client);
  }
  exchange.save_handler = [&] {
    return Json{{"worker", context_.config.name},
                {"model", model},
                {"client", client.serialize()},
                {"request", dispatcher.request(id)}};
  };
  while (!exchange.ended() && !client.released && !client.failure)
    co_await client.ended.wait(context_.gate.check_hold(arrived, context_.config.hold_timeout));
  if (client.failure && client.failure->code() == std::string_view(kKillsWorker))
    suspects_.convict(fingerprint, Clock::now());
  if (client.failure) throw HttpError(*client.failure);
  co_return exchange.ended() ? Json() : exchange.save_handler();
}

// Its KV pages are found again in the prefix cache, or computed again.
RequestId EngineRouter::take_over(const Json& journal, HttpClient& client) {
  Request request = journal.at("request");
  const int32_t limit = context_.config.engine.max_context;
  const auto too_long = [limit](const Sequence& each) { return limit != 0 && each.most_tokens > limit; };
  if (request.parsed() && (journal.at("model") != model_key() || std::ranges::any_of(request.sequences, too_long)))
    throw HttpError(503, "the model was changed while the request was running; send it again", "worker_unavailable");
  for (Sequence& sequence : request.sequences)
    sequence.state = sequence.finished ? Sequence::State::kDone : Sequence::State::kWaiting;
  client.inherit(journal.at("client"));
  return dispatcher.inherit(std::move(request), client);
}

void EngineRouter::release_requests() {
  for (HttpClient* client : clients_) {
    client->released = true;
    client->ended.notify_all();
  }
}

void EngineRouter::describe(Json& status) const {
  const Dispatcher::Totals& totals = dispatcher.totals();
  const size_t running = std::min(context_.gate.inside(), dispatcher.running_requests());
  status["requests"] = {{"running", running},
                        {"waiting", context_.gate.waiting() + context_.gate.inside() - running},
                        {"preemptions", totals.preemptions}};
  status["tokens"] = {
      {"prompt", totals.prompt_tokens}, {"cached", totals.cached_tokens}, {"generated", totals.generated_tokens}};
  status["latency"] = {{"first_token", to_json(latencies_.first_token)}, {"token_gap", to_json(latencies_.token_gap)}};
}

}  // namespace stoker

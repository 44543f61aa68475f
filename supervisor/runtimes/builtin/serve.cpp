// An HTTP request's way through the built-in engine.

#include "base/finally.h"
#include "base/hash.h"
#include "base/json.h"
#include "supervisor/runtimes/builtin/engine_runtime.h"

namespace stoker {
namespace {

constexpr std::string_view kJson = "application/json";

}  // namespace

class EngineRuntime::HttpClient : public Client {
 public:
  HttpClient(Exchange& exchange, Latencies& latencies, Instant arrived)
      : exchange_(exchange), latencies_(latencies), last_token_(arrived) {}

  void count_token() override {
    const Instant now = Clock::now();
    (has_token_ ? latencies_.token_gap : latencies_.first_token).add(now - std::exchange(last_token_, now));
    has_token_ = true;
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
    exchange_.respond(status, kJson, body);
    ended.notify_all();
  }

  void abort(int status, const std::string& message) override {
    const std::string body = error_body(status, message, status == 503 ? "worker_unavailable" : "worker_fault");
    if (exchange_.begun()) {
      write(formatted("data: {}\n\n", body), true, true);
    } else {
      refuse(status, body);
    }
  }

  Json bequeath() const { return {{"body", body_}, {"has_token", has_token_}}; }

  void inherit(const Json& saved) {
    body_ = saved.at("body");
    has_token_ = saved.at("has_token");
  }

  Condition ended;

 private:
  Exchange& exchange_;
  Latencies& latencies_;
  Instant last_token_;
  bool has_token_ = false;
  std::string body_;
};

Task<> EngineRuntime::serve(Exchange& exchange, Instant arrived) {
  Parse source;
  source.path = exchange.path();
  source.body = co_await exchange.read_body();
  source.model = context_.config.engine.model;
  source.nonce = random_u64();
  source.created = WallClock::to_time_t(WallClock::now());
  if (gate_.admission() == Admission::kRefuse) throw HttpError(503, gate_.refusal(), "worker_unavailable");

  HttpClient client(exchange, latencies_, arrived);
  co_await follow(dispatcher_.submit(std::move(source), client), client, exchange, arrived);
}

Task<> EngineRuntime::resume(Exchange& exchange, const Json& saved) {
  const Instant arrived = Clock::now();
  HttpClient client(exchange, latencies_, arrived);
  client.inherit(saved.at("client"));
  Request request = inherit_request(saved.at("request"));
  const RequestId id = request.id;
  dispatcher_.inherit(std::move(request), client);
  co_await follow(id, client, exchange, arrived);
}

Task<> EngineRuntime::follow(RequestId id, HttpClient& client, Exchange& exchange, Instant arrived) {
  exchange.save_handler = [this, id, &client] {
    return Json{{"worker", context_.config.name},
                {"client", client.bequeath()},
                {"request", bequeath_request(dispatcher_.request(id))}};
  };
  const Finally free_its_slot([this, id, &exchange] {
    exchange.save_handler = nullptr;
    dispatcher_.cancel(id);
  });
  try {
    while (!exchange.ended()) co_await client.ended.wait(gate_.check_hold(arrived, context_.config.hold_timeout));
  } catch (const HttpError& error) {
    client.abort(error.status(), error.what());
  }
}

}  // namespace stoker

#pragma once

#include <set>

#include "supervisor/instance/context.h"
#include "supervisor/instance/router.h"
#include "supervisor/instance/suspects.h"
#include "supervisor/journal/dispatcher.h"
#include "supervisor/runtimes/builtin/latency.h"

namespace stoker {

// An HTTP request's way through the built-in engine. The dispatcher keeps its journal, so it outlives any instance.
class EngineRouter : public Router {
 public:
  explicit EngineRouter(WorkerContext& context) : context_(context) {}

  Task<Json> serve(Exchange& exchange, Instant arrived, Json journal) override;
  void release_requests() override;
  uint64_t progress() const override { return dispatcher.totals().generated_tokens + convictions; }
  void describe(Json& status) const override;
  void set_paused(bool paused) override { dispatcher.set_paused(paused); }
  bool at_rest() const override { return dispatcher.at_rest(); }

  Dispatcher dispatcher;
  uint64_t convictions = 0;  // requests that were failed for killing instances

 private:
  class HttpClient;

  // The same for two versions that would give a request the same tokens.
  std::string model_key() const {
    const EngineConfig& engine = context_.config.engine;
    return context_.files_digest + (engine.fp8 ? " fp8" : "") + (engine.fp8_kv ? " fp8_kv" : "");
  }
  RequestId take_over(const Json& journal, HttpClient& client);

  WorkerContext& context_;
  Latencies latencies_;
  Suspects suspects_;
  std::set<HttpClient*> clients_;
};

}  // namespace stoker

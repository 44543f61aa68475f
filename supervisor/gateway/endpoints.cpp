#include "supervisor/gateway/endpoints.h"

#include "base/json.h"
#include "base/text.h"

namespace stoker {

// Ready means that every worker that has not been stopped on purpose is serving, or would wake for a request.
void answer_health(const Workers& workers, bool shutting_down, Exchange& exchange) {
  constexpr std::string_view kOfOneWorker = "/health/ready/";
  const std::string_view path = exchange.path();
  if (path == "/health/live") return exchange.respond(200, "application/json", R"({"status":"ok"})");
  const std::string only = path.starts_with(kOfOneWorker) ? percent_decoded(path.substr(kOfOneWorker.size())) : "";
  bool any_wanted = false;
  bool all_ready = !shutting_down;
  Json states = Json::object();
  for (const auto& worker : workers) {
    if (!only.empty() && worker->config().name != only) continue;
    const WorkerState state = worker->state();
    states[worker->config().name] = to_string(state);
    if (state == WorkerState::kStopped) continue;
    any_wanted = true;
    all_ready = all_ready && (state == WorkerState::kReady || in_parking(state));
  }
  if (!only.empty() && states.empty())
    throw HttpError(404, formatted("there is no worker \"{:.200}\"", only), "not_found");
  const bool ready = any_wanted && all_ready;
  exchange.respond(ready ? 200 : 503, "application/json",
                   to_text({{"status", ready ? "ok" : "unavailable"}, {"workers", states}}));
}

void answer_models(const Workers& workers, const Config& config, WallClock::time_point created,
                   const std::string& wanted, Exchange& exchange) {
  const auto describe = [created](const std::string& name) {
    return Json{{"id", name}, {"object", "model"}, {"created", WallClock::to_time_t(created)}, {"owned_by", "stoker"}};
  };
  if (!wanted.empty()) {
    const std::shared_ptr<Worker> worker = WorkerFinder(config, workers).by_name(wanted);
    if (!worker) throw HttpError(404, formatted("there is no model \"{:.200}\"", wanted), "model_not_found");
    const std::vector<std::string> names = listed_names(worker->config(), config);
    const bool listed = std::ranges::count(names, wanted) > 0;
    return exchange.respond(200, "application/json", to_text(describe(listed ? wanted : names.front())));
  }
  Json models = Json::array();
  for (const auto& worker : workers) {
    for (const std::string& name : listed_names(worker->config(), config)) models.push_back(describe(name));
  }
  exchange.respond(200, "application/json", to_text({{"object", "list"}, {"data", models}}));
}

}  // namespace stoker

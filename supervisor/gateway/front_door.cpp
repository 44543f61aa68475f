#include "supervisor/gateway/front_door.h"

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "supervisor/gateway/metrics.h"

namespace stoker {
namespace {

using Workers = std::vector<std::shared_ptr<Worker>>;

constexpr std::string_view kJson = "application/json";
constexpr std::string_view kModels = "/v1/models";

bool is_completion(std::string_view path) {
  return path == "/v1/chat/completions" || path == "/v1/completions" || path == "/v1/responses" ||
         path == "/tokenize" || path == "/detokenize";
}

// The names that select a worker. /v1/models lists the first.
std::vector<std::string> model_names(const WorkerConfig& worker, const Config& config) {
  if (worker.command) {
    std::vector<std::string> names = worker.command->models;
    names.push_back(worker.name);
    return names;
  }
  if (config.file.empty()) return {worker.engine.model, worker.name};
  return {worker.name, worker.engine.model};
}

// Takes time that depends on the lengths alone.
bool same_secret(std::string_view given, std::string_view secret) {
  unsigned difference = given.size() == secret.size() ? 0 : 1;
  for (size_t i = 0; i < given.size(); ++i)
    difference |= static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

bool authorized(const Exchange& exchange, const std::string& key) {
  constexpr std::string_view kScheme = "bearer ";
  if (key.empty()) return true;
  const std::string_view header = exchange.header("Authorization").value_or("");
  return to_lower(header.substr(0, kScheme.size())) == kScheme && same_secret(trim(header.substr(kScheme.size())), key);
}

// Ready means that every worker that has not been stopped on purpose is serving, or would wake for a request.
void answer_health(const Supervisor& supervisor, Exchange& exchange) {
  bool any_wanted = false;
  bool all_ready = !supervisor.shutting_down();
  Json states = Json::object();
  for (const auto& worker : supervisor.workers()) {
    const WorkerState state = worker->state();
    states[worker->config().name] = to_string(state);
    if (state == WorkerState::kStopped) continue;
    any_wanted = true;
    all_ready = all_ready && (state == WorkerState::kReady || in_parking(state));
  }
  const bool ready = any_wanted && all_ready;
  exchange.respond(ready ? 200 : 503, kJson, to_text({{"status", ready ? "ok" : "unavailable"}, {"workers", states}}));
}

void answer_models(Supervisor& supervisor, Exchange& exchange) {
  const std::string wanted =
      percent_decoded(exchange.path().substr(std::min(exchange.path().size(), kModels.size() + 1)));
  Json models = Json::array();
  for (const auto& worker : supervisor.workers()) {
    const std::vector<std::string> names = model_names(worker->config(), supervisor.host().config);
    const Json model{{"id", names.front()},
                     {"object", "model"},
                     {"created", WallClock::to_time_t(supervisor.started())},
                     {"owned_by", "stoker"}};
    if (std::ranges::find(names, wanted) != names.end()) return exchange.respond(200, kJson, to_text(model));
    models.push_back(model);
  }
  if (!wanted.empty()) throw HttpError(404, formatted("there is no model \"{:.200}\"", wanted), "model_not_found");
  exchange.respond(200, kJson, to_text({{"object", "list"}, {"data", models}}));
}

std::optional<std::string> model_in(std::string_view body, int max_depth) {
  const Json request = parse_json(body, "the request's body", max_depth);
  if (!request.is_object()) throw HttpError(400, "the request's body must be a JSON object", "invalid_request");
  const auto model = request.find("model");
  if (model == request.end() || model->is_null()) return std::nullopt;
  if (!model->is_string()) throw HttpError(400, "`model` must be a string", "invalid_request");
  return model->get<std::string>();
}

Task<std::optional<std::string>> requested_model(Exchange& exchange, const Limits& limits) {
  constexpr size_t kBytesParsedOnTheLoop = 16 * kKiB;
  const std::optional<std::string_view> body = co_await exchange.peek_body(limits.max_body_bytes);
  if (!body) {
    throw HttpError(413,
                    formatted("the body is larger than max_body, which is {}", format_bytes(limits.max_body_bytes)),
                    "body_too_large");
  }
  if (body->size() <= kBytesParsedOnTheLoop) co_return model_in(*body, limits.max_json_depth);
  Task<std::optional<std::string>> parsing =
      in_thread([text = std::string(*body), depth = limits.max_json_depth] { return model_in(text, depth); });
  co_return co_await parsing;
}

std::shared_ptr<Worker> by_prefix(const Workers& workers, std::string_view path) {
  std::shared_ptr<Worker> longest;
  for (const auto& worker : workers) {
    const std::optional<CommandConfig>& command = worker->config().command;
    if (!command || !has_path_prefix(path, command->path_prefix)) continue;
    if (!longest || command->path_prefix.size() > longest->config().command->path_prefix.size()) longest = worker;
  }
  return longest;
}

std::shared_ptr<Worker> by_model(Supervisor& supervisor, const std::optional<std::string>& model) {
  const Workers& workers = supervisor.workers();
  if (!model && workers.size() == 1) return workers.front();
  std::vector<std::string> listed;
  std::shared_ptr<Worker> found;
  for (const auto& worker : workers) {
    if (worker->config().name == model) return worker;
    const std::vector<std::string> names = model_names(worker->config(), supervisor.host().config);
    if (!found && std::ranges::find(names, model) != names.end()) found = worker;
    listed.push_back(names.front());
  }
  if (found) return found;
  const std::string choices = join(listed, ", ");
  if (!model) throw HttpError(400, "`model` is missing; choose one of: " + choices, "invalid_request");
  throw HttpError(404, formatted("there is no model \"{:.200}\"; choose one of: {}", *model, choices),
                  "model_not_found");
}

[[noreturn]] void refuse_path(const Exchange& exchange) {
  if (is_completion(exchange.path())) {
    throw HttpError(405, formatted("{} takes POST", exchange.path()), "method_not_allowed");
  }
  throw HttpError(404, formatted("nothing is served at {} {:.200}", exchange.method(), exchange.path()), "not_found");
}

Task<std::shared_ptr<Worker>> choose_worker(Supervisor& supervisor, Exchange& exchange) {
  const bool for_engine = exchange.method() == "POST" && is_completion(exchange.path());
  const auto is_command = [](const auto& worker) { return worker->config().command.has_value(); };
  if (!for_engine && (exchange.method() != "POST" || std::ranges::none_of(supervisor.workers(), is_command))) {
    refuse_path(exchange);
  }
  const std::optional<std::string> model = co_await requested_model(exchange, supervisor.host().config.limits);
  std::shared_ptr<Worker> worker = by_model(supervisor, model);
  if (!for_engine && !is_command(worker)) refuse_path(exchange);
  co_return worker;
}

}  // namespace

Task<> answer_request(Supervisor& supervisor, Exchange& exchange) {
  const std::string_view path = exchange.path();
  const bool reads = exchange.method() == "GET" || exchange.method() == "HEAD";
  if (reads && path == "/health/live") co_return exchange.respond(200, kJson, R"({"status":"ok"})");
  if (reads && (path == "/health" || path == "/health/ready")) co_return answer_health(supervisor, exchange);
  if (!authorized(exchange, supervisor.host().config.api_key)) {
    co_return exchange.refuse(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
                              "invalid_api_key", {{"WWW-Authenticate", "Bearer"}});
  }

  const Workers& workers = supervisor.workers();
  std::shared_ptr<Worker> worker = by_prefix(workers, path);
  if (!worker && workers.size() == 1 && workers.front()->config().command) worker = workers.front();
  // Where /metrics belongs to a program, Stoker's own are still at the longer path.
  if (reads && (path == "/stoker/metrics" || (!worker && path == "/metrics"))) {
    co_return exchange.respond(200, kMetricsType, render_metrics(supervisor.status()));
  }
  if (!worker && reads && has_path_prefix(path, kModels)) co_return answer_models(supervisor, exchange);
  if (!worker) worker = co_await choose_worker(supervisor, exchange);
  co_await worker->serve(exchange);
}

}  // namespace stoker

#include "supervisor/gateway/worker_finder.h"

#include <algorithm>

#include "base/text.h"
#include "supervisor/gateway/model_field.h"

namespace stoker {
namespace {

bool is_engines_path(std::string_view path) {
  return path == "/v1/chat/completions" || path == "/v1/completions" || path == "/v1/responses" ||
         path == "/tokenize" || path == "/detokenize";
}

bool is_command(const std::shared_ptr<Worker>& worker) { return worker->config().command.has_value(); }

[[noreturn]] void refuse_path(const Exchange& exchange) {
  if (is_engines_path(exchange.path())) {
    throw HttpError(405, formatted("{} takes POST", exchange.path()), "method_not_allowed");
  }
  throw HttpError(404, formatted("nothing is served at {} {:.200}", exchange.method(), exchange.path()), "not_found");
}

}  // namespace

std::vector<std::string> listed_names(const WorkerConfig& worker, const Config& config) {
  std::vector<std::string> names =
      worker.models.empty() && worker.command ? worker.command->served_names : worker.models;
  // A program may refuse the worker's own name, so that is listed only if there is no other.
  if (worker.command && !names.empty()) return names;
  const std::string& own = worker.command || !config.file.empty() ? worker.name : worker.engine.model;
  std::erase(names, own);
  names.insert(names.begin(), own);
  return names;
}

std::string_view inner_path(const WorkerConfig& worker, std::string_view path) {
  const bool prefixed = worker.command && has_path_prefix(path, worker.command->path_prefix);
  return prefixed ? path.substr(worker.command->path_prefix.size()) : path;
}

std::shared_ptr<Worker> WorkerFinder::by_name(std::string_view model) const {
  std::shared_ptr<Worker> by_its_files;
  for (const auto& worker : workers_) {
    const WorkerConfig& config = worker->config();
    if (config.name == model || std::ranges::count(config.models, model) > 0) return worker;
    const bool its_own =
        config.command ? std::ranges::count(config.command->served_names, model) > 0 : config.engine.model == model;
    if (!by_its_files && its_own) by_its_files = worker;
  }
  return by_its_files;
}

std::shared_ptr<Worker> WorkerFinder::by_path(std::string_view path) const {
  if (workers_.size() == 1 && is_command(workers_.front())) return workers_.front();
  std::shared_ptr<Worker> longest;
  for (const auto& worker : workers_) {
    const std::optional<CommandConfig>& command = worker->config().command;
    if (!command || !has_path_prefix(path, command->path_prefix)) continue;
    if (!longest || command->path_prefix.size() > longest->config().command->path_prefix.size()) longest = worker;
  }
  return longest;
}

std::shared_ptr<Worker> WorkerFinder::by_head(const Exchange& exchange) const {
  if (std::shared_ptr<Worker> worker = by_path(exchange.path())) return worker;
  const std::optional<std::string> model = model_in_query(exchange.target());
  const std::shared_ptr<Worker> named = model ? by_name(*model) : nullptr;
  return named && is_command(named) ? named : nullptr;
}

std::shared_ptr<Worker> WorkerFinder::for_preflight(const Exchange& exchange) const {
  if (std::shared_ptr<Worker> worker = by_head(exchange)) return worker;
  // Best is one that requests reach by their model, and then one that need not be woken.
  const auto rank = [](const Worker& worker) {
    const bool by_model = worker.config().command->path_prefix.empty() || !worker.config().models.empty();
    return std::tuple(by_model, worker.state() == WorkerState::kReady, in_parking(worker.state()));
  };
  std::shared_ptr<Worker> best;
  for (const auto& worker : workers_) {
    if (!is_command(worker) || !is_public(*worker->config().command, exchange.path())) continue;
    if (!best || rank(*worker) > rank(*best)) best = worker;
  }
  return best;
}

// A page under a prefix may ask for a path without it, as FastAPI's /docs asks for /openapi.json.
std::shared_ptr<Worker> WorkerFinder::by_referer(const Exchange& exchange) const {
  const std::string_view referer = exchange.header("Referer").value_or("");
  const std::string own = formatted("://{}/", exchange.header("Host").value_or(""));
  const size_t scheme_end = referer.find(':');
  if (scheme_end == std::string_view::npos || !referer.substr(scheme_end).starts_with(own)) return nullptr;
  const std::string_view page = referer.substr(scheme_end + own.size() - 1);
  return by_path(page.substr(0, page.find('?')));
}

Task<std::shared_ptr<Worker>> WorkerFinder::choose(Exchange& exchange) {
  if (std::shared_ptr<Worker> worker = by_head(exchange)) co_return worker;
  try {
    co_return co_await by_model(exchange);
  } catch (const HttpError& error) {
    const std::string_view code = error.code();
    const bool nobodys = code == "not_found" || code == "invalid_request" || code == "model_not_found";
    std::shared_ptr<Worker> worker = nobodys ? by_referer(exchange) : nullptr;
    if (!worker) throw;
    co_return worker;
  }
}

Task<std::shared_ptr<Worker>> WorkerFinder::by_model(Exchange& exchange) {
  const bool posts = exchange.method() == "POST";
  const bool for_engine = posts && is_engines_path(exchange.path());
  std::optional<std::string> model = model_in_query(exchange.target());
  if (!for_engine && ((!posts && !model) || std::ranges::none_of(workers_, is_command))) refuse_path(exchange);
  if (posts && !(model && by_name(*model))) {
    std::optional<std::string> in_body = co_await model_in_body(exchange);
    if (in_body) model = std::move(in_body);
  }
  std::shared_ptr<Worker> worker = model ? by_name(*model) : nullptr;
  if (!model && workers_.size() == 1) worker = workers_.front();
  if (!worker) refuse_model(model);
  if (!for_engine && !is_command(worker)) refuse_path(exchange);
  co_return worker;
}

Task<std::optional<std::string>> WorkerFinder::model_in_body(Exchange& exchange) {
  const bool is_form = media_type(exchange.headers()) == "multipart/form-data";
  const auto scan = [is_form, type = std::string(exchange.header("Content-Type").value_or("")),
                     depth = config_.limits.max_json_depth](std::string_view body) {
    return is_form ? model_in_form(body, type) : model_in_json(body, depth);
  };
  if (is_form) {
    // Clients put fields before files, and such an upload is streamed, whatever its size.
    const std::string_view start = co_await exchange.peek_start();
    if (std::optional<std::string> model = scan(start)) co_return model;
  }
  const std::shared_ptr<const std::string> body = co_await exchange.peek_body();
  if (body->size() <= 4 * kSmallBodyBytes) co_return scan(*body);
  const Mutex::Lock lock = co_await scanning_.lock();
  Task<std::optional<std::string>> scanning = in_thread([scan, body] { return scan(*body); });
  co_return co_await scanning;
}

void WorkerFinder::refuse_model(const std::optional<std::string>& model) const {
  std::vector<std::string> listed;
  for (const auto& worker : workers_) std::ranges::move(listed_names(worker->config(), config_), back_inserter(listed));
  const std::string choices = join(listed, ", ");
  if (!model) throw HttpError(400, "`model` is missing; choose one of: " + choices, "invalid_request");
  throw HttpError(404, formatted("there is no model \"{:.200}\"; choose one of: {}", *model, choices),
                  "model_not_found");
}

}  // namespace stoker

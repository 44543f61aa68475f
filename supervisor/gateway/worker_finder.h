#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/async/mutex.h"
#include "supervisor/service/worker.h"

namespace stoker {

using Workers = std::vector<std::shared_ptr<Worker>>;

// The names under which /v1/models lists a worker.
std::vector<std::string> listed_names(const WorkerConfig& worker, const Config& config);

// The path that a worker would see: without its `path_prefix`.
std::string_view inner_path(const WorkerConfig& worker, std::string_view path);

// Finds the worker that a request is for. The config and the list must outlive it, and may change between calls.
class WorkerFinder {
 public:
  WorkerFinder(const Config& config, const Workers& workers) : config_(config), workers_(workers) {}

  // These give null if there is none.
  std::shared_ptr<Worker> by_name(std::string_view model) const;
  // The program that has the path: by its prefix, or by being the only worker.
  std::shared_ptr<Worker> by_path(std::string_view path) const;
  // By its path, or else by the `model` in its query.
  std::shared_ptr<Worker> by_head(const Exchange& exchange) const;
  // A program that can answer a CORS preflight, which has no body to name a model.
  std::shared_ptr<Worker> for_preflight(const Exchange& exchange) const;

  // By all of the request, so it may read the body. Throws an HttpError if there is none.
  Task<std::shared_ptr<Worker>> choose(Exchange& exchange);

 private:
  Task<std::shared_ptr<Worker>> by_model(Exchange& exchange);
  Task<std::optional<std::string>> model_in_body(Exchange& exchange);
  std::shared_ptr<Worker> by_referer(const Exchange& exchange) const;
  [[noreturn]] void refuse_model(const std::optional<std::string>& model) const;

  const Config& config_;
  const Workers& workers_;
  Mutex scanning_;  // so that a flood of large bodies takes one thread
};

}  // namespace stoker

#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "ipc/engine_protocol.h"
#include "worker/api/request.h"

namespace stoker {

// Parses requests in order on its own thread, so that a long prompt never delays a step. The model must outlive it.
class ParserThread {
 public:
  // `answer` is called on that thread, with Parsed or Refused.
  ParserThread(const ServedModel& model, std::function<void(const FromEngine&)> answer);

  void add(Parse request, const RequestLimits& limits);
  // Drops a request that is still waiting. It gets no answer.
  void cancel(uint64_t request);

 private:
  struct Job {
    Parse request;
    RequestLimits limits;
  };

  std::optional<Job> next_job(const std::stop_token& stop);

  const ServedModel& model_;
  std::function<void(const FromEngine&)> answer_;
  std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<Job> jobs_;
  std::jthread thread_;  // last: it uses the others
};

}  // namespace stoker

#include "worker/engine/parser_thread.h"

#include <utility>

namespace stoker {

ParserThread::ParserThread(const ServedModel& model, std::function<void(const FromEngine&)> answer)
    : model_(model), answer_(std::move(answer)), thread_([this](const std::stop_token& stop) {
        while (const std::optional<Job> job = next_job(stop)) answer_(answer_parse(model_, job->limits, job->request));
      }) {}

void ParserThread::add(Parse request, const RequestLimits& limits) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back({std::move(request), limits});
  }
  added_.notify_one();
}

void ParserThread::cancel(uint64_t request) {
  const std::lock_guard lock(mutex_);
  std::erase_if(jobs_, [request](const Job& job) { return job.request.request == request; });
}

std::optional<ParserThread::Job> ParserThread::next_job(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  if (!added_.wait(lock, stop, [this] { return !jobs_.empty(); })) return std::nullopt;
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

}  // namespace stoker

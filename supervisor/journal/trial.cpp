// How the Dispatcher finds a request that kills engines, without failing those that were merely present.

#include <algorithm>
#include <utility>

#include "supervisor/journal/dispatcher.h"

namespace stoker {
namespace {

constexpr int kFaultsForTrial = 2;
constexpr int kFaultsAloneToFail = 2;  // one could be a fault of the hardware that fell into the trial

// A sequence resumes where it was, so a fault of its own comes back within the steps that were in flight.
constexpr int kTrialTokens = 4;

}  // namespace

bool Dispatcher::suspect(const Request& request) { return request.faults >= kFaultsForTrial; }

bool Dispatcher::blame(const Loss& loss, const std::string& cause) {
  bool failed = false;
  for (const RequestId id : loss.requests) {
    Request* request = find(id);
    if (request == nullptr) continue;
    ++request->faults;
    if (loss.on_trial && ++request->faults_alone >= kFaultsAloneToFail) {
      if (request->client != nullptr) {
        std::exchange(request->client, nullptr)
            ->convict("this request made the worker fail, also when it ran alone: " + cause);
      }
      recall(*request);
      failed = true;
    } else if (request->faults == kFaultsForTrial) {
      recall(*request);
    }
  }
  dispatch();
  return failed;
}

bool Dispatcher::blame_for_kill(const Loss& loss, const std::string& cause) {
  Loss stalled{.requests = loss.requests, .on_trial = loss.on_trial};
  std::erase_if(stalled.requests, [this](RequestId id) {
    Request* request = find(id);
    return request == nullptr || ++request->kills == 1;
  });
  return blame(stalled, cause);
}

void Dispatcher::arrange_trial() {
  if (trial_) return;
  const auto accused = std::ranges::find_if(
      requests_, [](const auto& entry) { return suspect(entry.second) && entry.second.client != nullptr; });
  if (accused == requests_.end()) return;
  const EngineId engine = engine_for(Request{});
  if (engine == kNoEngine) return;
  trial_ = Trial{.request = accused->first, .engine = engine};
  for (const RequestId other : std::set(engines_.at(engine).requests)) recall(requests_.at(other));
}

void Dispatcher::count_trial_token(Request& request, int32_t choice) {
  if (!trial_ || trial_->request != request.id || trial_->engine != request.engine) return;
  ++trial_->new_tokens[choice];
  for (int32_t each = 0; each < std::ssize(request.sequences); ++each) {
    if (!request.sequences[each].finished && trial_->new_tokens[each] < kTrialTokens) return;
  }
  request.faults = 0;
  request.faults_alone = 0;
  trial_.reset();
}

}  // namespace stoker

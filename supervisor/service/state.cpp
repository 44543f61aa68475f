#include "supervisor/service/state.h"

#include <algorithm>
#include <array>

namespace stoker {
namespace {

struct PhaseRow {
  WorkerState shown;
  std::vector<Phase> successors;
};

const PhaseRow& row_of(Phase phase) {
  using enum Phase;
  static const std::map<Phase, PhaseRow> kTable{
      {kStopped, {WorkerState::kStopped, {kStarting}}},
      {kStarting, {WorkerState::kStarting, {kRunning, kStopping, kFailed}}},
      {kRunning, {WorkerState::kReady, {kDraining, kStopping, kFailed}}},
      {kDraining, {WorkerState::kReady, {kRunning, kParking, kStopping, kFailed}}},
      {kParking, {WorkerState::kParking, {kParked, kReplacing, kRunning, kStopping}}},
      {kParked, {WorkerState::kParked, {kWaking, kParking, kRunning, kStopping, kFailed}}},
      {kWaking, {WorkerState::kWaking, {kRunning, kParked, kParking, kStopping, kFailed}}},
      {kReplacing, {WorkerState::kWaking, {kRunning, kParked, kStopping}}},
      {kStopping, {WorkerState::kStopping, {kStopped}}},
      {kFailed, {WorkerState::kFailed, {kStarting, kStopping}}},
  };
  return kTable.at(phase);
}

}  // namespace

void enter(ServiceState& state, Phase next) {
  if (std::ranges::count(row_of(state.phase).successors, next) == 0)
    throw std::logic_error(
        formatted("phase {} cannot follow {}", static_cast<int>(next), static_cast<int>(state.phase)));
  state.phase = next;
}

WorkerState shown_state(const ServiceState& state) {
  const WorkerState shown = row_of(state.phase).shown;
  const bool down = shown == WorkerState::kReady && state.seen.serving() == 0;
  if (state.failures.backing_off > 0 && (down || state.phase == Phase::kStarting || state.phase == Phase::kWaking))
    return WorkerState::kBackoff;
  return down ? WorkerState::kRecovering : shown;
}

Admission admission(const ServiceState& state) {
  if (!state.wanted.running) return Admission::kRefuse;
  return state.phase == Phase::kRunning && state.seen.serving() > 0 ? Admission::kServe : Admission::kHold;
}

bool in_parking(WorkerState state) { return state >= WorkerState::kParking; }

std::string_view to_string(WorkerState state) {
  constexpr std::array<std::string_view, kWorkerStates> kNames{
      "stopped", "starting", "ready", "recovering", "backoff", "failed", "stopping", "parking", "parked", "waking"};
  return kNames.at(static_cast<size_t>(state));
}

}  // namespace stoker

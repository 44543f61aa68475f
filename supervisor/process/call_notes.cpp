#include "supervisor/process/call_notes.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>

#include "base/file.h"
#include "ipc/preload_protocol.h"

namespace stoker {
namespace {

static_assert(sizeof(ReportedCalls) <= kReportedCallsBytes);

ReportedCalls& calls_in(const Mapping& mapping) { return *reinterpret_cast<ReportedCalls*>(mapping.data()); }

}  // namespace

CallNotes::CallNotes(bool preloaded) {
  if (!preloaded) return;
  mapping_ = Mapping::shared(open_file(kReportedCalls, O_RDWR).get(), kReportedCallsBytes, true);
  std::atomic_ref(calls_in(mapping_).takes_notes) = 1;
}

CallNotes::~CallNotes() {
  if (mapping_.size() > 0) std::atomic_ref(calls_in(mapping_).takes_notes) = 0;
}

void CallNotes::read(const std::function<void(const CallNote&)>& take) {
  if (mapping_.size() == 0) return;
  ReportedCalls& calls = calls_in(mapping_);
  const uint64_t end = std::atomic_ref(calls.notes_begun);
  const uint64_t count = std::min<uint64_t>(end - std::exchange(next_, end), kCallNotes);
  std::vector<size_t> places = std::exchange(unready_, {});
  for (uint64_t number = end - count; number != end; ++number) places.push_back(number % kCallNotes);
  for (const size_t place : places) {
    const std::atomic_ref state(calls.notes[place].state);
    const uint32_t seen = state;
    if (seen == kNoteIsBegun && std::ranges::count(unready_, place) == 0) unready_.push_back(place);
    if (seen != kNoteIsReady) continue;
    CallNote note = calls.notes[place];
    state = kNoteIsFree;
    note.path[kNotedPathBytes - 1] = '\0';
    take(note);
  }
}

}  // namespace stoker

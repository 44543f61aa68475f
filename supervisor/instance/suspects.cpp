#include "supervisor/instance/suspects.h"

#include <algorithm>
#include <utility>

#include "supervisor/http/message.h"

namespace stoker {
namespace {

constexpr Duration kSuspicionLifetime = std::chrono::hours(1);
constexpr Duration kConvictionLifetime = std::chrono::minutes(1);
constexpr size_t kMostSuspects = 65536;
constexpr int kDeathsForTrial = 2;
constexpr int kDeathsToConvict = 3;
constexpr int kDeathsAloneToConvict = 2;
constexpr auto kTrialMargin = std::chrono::milliseconds(200);

}  // namespace

bool Suspects::guilty(const Record& record) {
  return record.deaths >= kDeathsToConvict && record.deaths_alone >= kDeathsAloneToConvict;
}

bool Suspects::expired(const Record& record, Instant now) {
  return now - record.last_death >= (guilty(record) ? kConvictionLifetime : kSuspicionLifetime);
}

Suspects::Record Suspects::find(Digest request, Instant now) const {
  const auto found = records_.find(request);
  return found == records_.end() || expired(found->second, now) ? Record() : found->second;
}

Suspects::Record& Suspects::renew(Digest request, Instant now) {
  Record record = find(request, now);
  record.last_death = now;
  if (records_.size() >= kMostSuspects) records_.clear();  // so many can only be a crash loop
  return records_[request] = record;
}

void Suspects::note_death(Digest request, const Death& death, Instant now) {
  Record& record = renew(request, now);
  if (death.instance == std::exchange(record.last_instance, death.instance)) return;  // a copy of it was there too
  ++record.deaths;
  if (death.alone) ++record.deaths_alone;
  record.longest = std::max(record.longest, death.after);
}

void Suspects::convict(Digest request, Instant now) {
  Record& record = renew(request, now);
  record.deaths = kDeathsToConvict;
  record.deaths_alone = kDeathsAloneToConvict;
}

bool Suspects::convicted(Digest request, Instant now) const { return guilty(find(request, now)); }

void refuse_if_convicted(const Suspects& suspects, Digest request) {
  if (!suspects.convicted(request, Clock::now())) return;
  throw HttpError(500, "instances keep dying of this request, so it is refused for a minute", kKillsWorker);
}

Duration Suspects::trial_time(Digest request, Instant now) const {
  const Record record = find(request, now);
  return record.deaths >= kDeathsForTrial ? 2 * record.longest + kTrialMargin : Duration::zero();
}

}  // namespace stoker

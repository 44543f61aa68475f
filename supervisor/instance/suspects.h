#pragma once

#include <map>

#include "base/clock.h"
#include "base/hash.h"

namespace stoker {

// The requests that were unfinished when an instance died, by their fingerprints, since a client may send one again
// and again. A conviction lasts a minute, and a suspicion an hour, since a
// recovery may be slow. It does no I/O.
class Suspects {
 public:
  struct Death {
    int instance = 0;    // any number that differs from one instance to the next
    Duration after{};    // the request's delivery
    bool alone = false;  // no other request could have been the cause
  };

  void note_death(Digest request, const Death& death, Instant now);
  void acquit(Digest request) { records_.erase(request); }
  void convict(Digest request, Instant now);

  // It was present at three deaths, and alone at two of them.
  bool convicted(Digest request, Instant now) const;
  // Zero unless it was present at two deaths. It is then innocent if an instance lasts this long after its delivery.
  Duration trial_time(Digest request, Instant now) const;

 private:
  struct Record {
    int deaths = 0;
    int deaths_alone = 0;
    int last_instance = 0;
    Duration longest{};
    Instant last_death;
  };

  static bool guilty(const Record& record);
  static bool expired(const Record& record, Instant now);
  Record find(Digest request, Instant now) const;
  Record& renew(Digest request, Instant now);

  std::map<Digest, Record> records_;
};

// The code of the 500 that a convicted request gets.
inline constexpr const char* kKillsWorker = "request_kills_worker";

// Throws that HttpError.
void refuse_if_convicted(const Suspects& suspects, Digest request);

}  // namespace stoker

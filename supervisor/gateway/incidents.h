#pragma once

#include <map>
#include <string>

#include "supervisor/http/message.h"
#include "supervisor/records/event_log.h"
#include "supervisor/service/state.h"

namespace stoker {

// Why a worker could not answer may hold its output, paths and tracebacks. So that goes into a `request_failed` event,
// and the client gets a plain sentence with the event's id.
class Incidents {
 public:
  explicit Incidents(EventLog& events) : events_(events) {}

  // For an error whose status is 500 or more.
  HttpError for_client(const std::string& worker, WorkerState state, const HttpError& error);

 private:
  struct Recent {
    std::string id;
    Instant expiry;
  };

  EventLog& events_;
  // By worker and cause. Requests that fail for one cause share an event, so a failed worker's clients fill no disk.
  std::map<std::pair<std::string, std::string>, Recent> recent_;
};

}  // namespace stoker

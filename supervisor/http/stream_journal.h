#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "supervisor/http/body_budget.h"
#include "supervisor/http/message.h"

namespace stoker {

// A header that only Stoker may send to a program.
inline constexpr std::string_view kJournalHeader = "stoker-journal";

// What a client has been given of a stream of server-sent events, kept so that another instance can give it the rest.
// The request, whose body is a JSON object, is delivered to one instance after another.
class StreamJournal {
 public:
  struct Additions {
    Headers headers;
    std::string members;  // for the end of the body, each after a comma
  };

  virtual ~StreamJournal() = default;

  Additions begin_delivery(std::string_view body);
  // Takes the next piece of the instance's stream, and leaves in it the whole events that the client has not had.
  // Throws an Error if they do not continue what the client has.
  void filter(std::string& piece);
  // What a stream that has ended well still owes the client.
  const std::string& held() const { return held_; }

  // Keeps a share of the budget for the journal, or gives up.
  void pay(BodyBudget& budget);
  void give_up();

  bool can_continue() const { return can_continue_; }
  bool complete() const { return complete_; }  // the client has the last event
  size_t events() const { return events_; }

 protected:
  // Whether the client had events before this delivery.
  bool resumed() const { return resumed_; }

 private:
  virtual Additions additions(std::string_view body) = 0;
  // Appends to `out` what the client is to get of an event, which is neither an error nor the last.
  virtual void take(std::string_view event, std::string& out) = 0;
  virtual size_t bytes() const = 0;
  virtual void forget() = 0;

  std::string held_;  // an unfinished event
  BodyBudget::Share share_;
  size_t events_ = 0;
  bool resumed_ = false;
  bool can_continue_ = true;
  bool complete_ = false;
  bool passes_all_ = false;
};

}  // namespace stoker

#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "supervisor/async/job.h"

// A client of an OpenAI server that notes when each token arrives.

namespace stoker::bench {

inline constexpr const char* kCompletionsPath = "/v1/completions";

// A greedy, streamed completion that goes on to `max_tokens`.
struct Ask {
  std::string body() const;

  std::vector<int32_t> prompt;
  int max_tokens = 0;
  std::string model;   // a worker's name; needed only where there are several
  std::string schema;  // of a JSON answer, which must not be able to end sooner; empty for a free one
};

// Random token ids. Different seeds give prompts that share no page of the prefix cache.
std::vector<int32_t> random_prompt(int tokens, int vocab, uint32_t seed);

struct Answer {
  void add(int32_t token);

  double first_token_ms() const { return to_ms(arrivals.at(0) - sent); }
  double mean_gap_ms() const;
  // The gaps that end at `from` or later.
  std::vector<double> gaps_ms(Instant from = {}) const;

  Instant sent;
  std::vector<int32_t> tokens;  // empty if the server does not give their ids; then each event is one arrival
  std::vector<Instant> arrivals;
  int cached_tokens = 0;  // these two are known at the end
  int completion_tokens = 0;
};

// One request, from the next turn of the loop. Destroying it hangs up.
class LiveStream {
 public:
  LiveStream(uint16_t port, const Ask& ask, Instant deadline);
  LiveStream(LiveStream&&) = delete;

  // Waits for that many tokens, or for the stream's end. Throws an Error if it has failed or was cut short.
  Task<> until(size_t tokens = std::numeric_limits<size_t>::max());

  const Answer& answer() const { return answer_; }

 private:
  Task<> run(uint16_t port, std::string body, size_t max_tokens, Instant deadline);
  void take(std::string_view bytes);
  void take_event(std::string_view event);

  Answer answer_;
  std::string unread_;
  std::string failure_;
  bool ended_ = false;
  Condition changed_;
  Job job_;
};

Task<Answer> complete(uint16_t port, Ask ask, Instant deadline);
// All at once, each on a connection of its own.
Task<std::vector<Answer>> complete_all(uint16_t port, std::vector<Ask> asks, Instant deadline);

}  // namespace stoker::bench

#include "tools/bench/service/completions.h"

#include <algorithm>
#include <charconv>
#include <list>
#include <optional>
#include <random>

#include "base/text.h"
#include "supervisor/http/client.h"

namespace stoker::bench {
namespace {

// Parsing each event as JSON would make the client slower than the server. A key cannot be mistaken for text, in which
// quotes are escaped.
std::optional<int32_t> number_after(std::string_view event, std::string_view key) {
  const size_t at = event.find(key);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = trim(event.substr(at + key.size()));
  int32_t number = 0;
  const auto parsed = std::from_chars(rest.data(), rest.data() + rest.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace

std::string Ask::body() const {
  std::string ids;
  for (const int32_t token : prompt) ids.append(ids.empty() ? "" : ",").append(std::to_string(token));
  std::string more = model.empty() ? "" : formatted(R"("model":"{}",)", model);
  if (!schema.empty()) {
    more += formatted(R"("response_format":{{"type":"json_schema","json_schema":{{"name":"answer","schema":{}}}}},)",
                      schema);
  }
  return formatted(R"({{{}"prompt":[{}],"max_tokens":{},"temperature":0,"repetition_penalty":1,"ignore_eos":true,)"
                   R"("return_token_ids":true,"stream":true,"stream_options":{{"include_usage":true}}}})",
                   more, ids, max_tokens);
}

std::vector<int32_t> random_prompt(int tokens, int vocab, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> prompt(tokens);
  for (int32_t& token : prompt) token = static_cast<int32_t>(random() % vocab);
  return prompt;
}

void Answer::add(int32_t token) {
  tokens.push_back(token);
  arrivals.push_back(Clock::now());
}

double Answer::mean_gap_ms() const { return to_ms(arrivals.back() - arrivals.front()) / (arrivals.size() - 1); }

std::vector<double> Answer::gaps_ms(Instant from) const {
  std::vector<double> gaps;
  for (size_t i = 1; i < arrivals.size(); ++i) {
    if (arrivals[i] >= from) gaps.push_back(to_ms(arrivals[i] - arrivals[i - 1]));
  }
  return gaps;
}

LiveStream::LiveStream(uint16_t port, const Ask& ask, Instant deadline)
    : job_(run(port, ask.body(), ask.max_tokens, deadline)) {}

Task<> LiveStream::run(uint16_t port, std::string body, size_t max_tokens, Instant deadline) {
  try {
    const HttpRequest request{.method = "POST", .path = kCompletionsPath, .body = std::move(body)};
    const OnBodyPiece on_piece = [this](std::string_view bytes) { take(bytes); };
    answer_.sent = Clock::now();
    const HttpResponse response = co_await send_request(port, request, deadline, on_piece);
    if (response.status != 200) fail("a completion got the status {}: {:.300}", response.status, response.body);
    for (const size_t count : {static_cast<size_t>(answer_.completion_tokens),
                               answer_.tokens.empty() ? max_tokens : answer_.tokens.size()}) {
      if (count != max_tokens) fail("a stream had {} of {} tokens", count, max_tokens);
    }
  } catch (const Error& error) {
    failure_ = error.what();
  }
  ended_ = true;
  changed_.notify_all();
}

void LiveStream::take_event(std::string_view event) {
  constexpr std::string_view kIds = R"("token_ids":[)";
  if (event.starts_with(R"(data: {"error")")) fail("the stream ended with {:.300}", event);
  if (const size_t at = event.find(kIds); at != std::string_view::npos) {
    for (const std::string_view id :
         split(event.substr(at + kIds.size(), event.find(']', at) - at - kIds.size()), ',')) {
      if (const auto token = number_after(id, "")) answer_.add(*token);
    }
  } else if (answer_.tokens.empty() && event.find(R"("text":)") != std::string_view::npos) {
    answer_.arrivals.push_back(Clock::now());
  }
  if (const auto cached = number_after(event, R"("cached_tokens":)")) answer_.cached_tokens = *cached;
  if (const auto count = number_after(event, R"("completion_tokens":)")) answer_.completion_tokens = *count;
}

void LiveStream::take(std::string_view bytes) {
  constexpr std::string_view kEventEnd = "\n\n";
  unread_ += bytes;
  std::string_view rest = unread_;
  for (size_t end = 0; (end = rest.find(kEventEnd)) != std::string_view::npos;) {
    take_event(rest.substr(0, end));
    rest.remove_prefix(end + kEventEnd.size());
  }
  unread_.erase(0, unread_.size() - rest.size());
  changed_.notify_all();
}

Task<> LiveStream::until(size_t tokens) {
  while (!ended_ && answer_.arrivals.size() < tokens) co_await changed_.wait();
  if (!failure_.empty()) throw Error(failure_);
}

Task<Answer> complete(uint16_t port, Ask ask, Instant deadline) {
  LiveStream stream(port, ask, deadline);
  co_await stream.until();
  co_return stream.answer();
}

Task<std::vector<Answer>> complete_all(uint16_t port, std::vector<Ask> asks, Instant deadline) {
  std::list<LiveStream> streams;
  for (const Ask& ask : asks) streams.emplace_back(port, ask, deadline);
  std::vector<Answer> answers;
  for (LiveStream& stream : streams) {
    co_await stream.until();
    answers.push_back(stream.answer());
  }
  co_return answers;
}

}  // namespace stoker::bench

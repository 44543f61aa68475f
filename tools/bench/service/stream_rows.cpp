#include "tools/bench/service/stream_rows.h"

#include <algorithm>
#include <array>
#include <list>

#include "base/error.h"
#include "base/finally.h"
#include "base/json.h"
#include "supervisor/http/client.h"
#include "supervisor/process/procfs.h"
#include "tools/bench/service/card.h"
#include "worker/model/forward_pass.h"

namespace stoker::bench {
namespace {

constexpr int kTokensBeforeKill = 16;
constexpr int kComparedTokens = 64;
// A killed stream must outlast the making of a spare, and is hung up on as soon as it has.
constexpr int kMostKilledTokens = 8192;
// The dead instance's last steps may still be on their way to the client when its successor has taken over.
constexpr ptrdiff_t kGapsOfHandOver = 3;
constexpr int kDecodedTokens = 128;
constexpr int kLongPrompts = 4;
constexpr int kShortPromptTokens = 16;

// One prompt, and how it is answered when nothing happens.
struct Baseline {
  std::string label;
  Ask ask;
  Answer answer;
};

// The first request fills the prefix cache, so that the second computes exactly what the killed ones will.
Task<Baseline> take_baseline(Lab& lab, const Server& server, int context) {
  Baseline baseline{.label = formatted(" at {} tokens", context), .ask = lab.new_ask(context, kComparedTokens)};
  Ask priming = baseline.ask;
  priming.max_tokens = 1;
  co_await complete(server.port(), priming, lab.long_deadline());
  baseline.answer = co_await complete(server.port(), baseline.ask, lab.long_deadline());
  baseline.ask.max_tokens = std::min(kMostKilledTokens, max_context(lab.subject()) - context);
  co_return baseline;
}

void add_gaps(Row& row, const std::string& label, const std::vector<double>& gaps_ms) {
  row.add("median gap" + label, kMilliseconds, median(gaps_ms));
  row.add("longest gap" + label, kMilliseconds, largest(gaps_ms));
}

Task<Json> post_json(const Lab& lab, uint16_t port, std::string path, Json body) {
  const HttpRequest request{.method = "POST", .path = std::move(path), .body = to_text(body)};
  const HttpResponse response = co_await send_request(port, request, lab.long_deadline());
  if (response.status != 200) fail("{} got the status {}: {:.300}", request.path, response.status, response.body);
  co_return parse_json(response.body, "a completion");
}

// By how much the first of two tokens is the more likely to follow a prompt.
Task<double> lead_in_vllm(const Lab& lab, uint16_t port, std::vector<int32_t> prompt, std::array<int32_t, 2> tokens) {
  const Json body{{"prompt", prompt},
                  {"max_tokens", 1},
                  {"temperature", 0},
                  {"logprobs", 20},
                  {"return_tokens_as_token_ids", true}};
  const Json answer = co_await post_json(lab, port, kCompletionsPath, body);
  const Json& best = answer.at(Json::json_pointer("/choices/0/logprobs/top_logprobs/0"));
  const auto logprob = [&best](int32_t token) {
    const auto found = best.find(formatted("token_id:{}", token));
    if (found == best.end()) fail("a killed stream differs from the undisturbed one, and one has an unlikely token");
    return found->get<double>();
  };
  co_return logprob(tokens[0]) - logprob(tokens[1]);
}

Task<double> lead_in_sglang(const Lab& lab, uint16_t port, std::vector<int32_t> prompt, std::array<int32_t, 2> tokens) {
  const Json body{{"input_ids", prompt},
                  {"sampling_params", {{"max_new_tokens", 1}, {"temperature", 0}}},
                  {"return_logprob", true},
                  {"token_ids_logprob", tokens}};
  const Json answer = co_await post_json(lab, port, "/generate", body);
  const Json& both = answer.at(Json::json_pointer("/meta_info/output_token_ids_logprobs/0"));
  co_return both.at(0).at(0).get<double>() - both.at(1).at(0).get<double>();
}

// vLLM and SGLang compute the KV cache of a continued stream by one prefill, which rounds otherwise than the steps did.
// So they may choose another token where two are all but equally likely.
Task<> require_near_tie(const Lab& lab, uint16_t port, std::vector<int32_t> prompt, std::array<int32_t, 2> tokens,
                        Row& row) {
  constexpr double kRounding = 0.25;  // two steps of a bf16 logit between 16 and 32
  const auto find_lead = lab.subject().engine() == KnownEngine::kVllm ? lead_in_vllm : lead_in_sglang;
  const double lead = co_await find_lead(lab, port, prompt, tokens);
  const double apart = std::abs(lead);
  row.add("two tokens apart, where a killed stream differs", {"logits"}, apart);
  if (apart > kRounding) row.mark_failed("a killed stream differs from the undisturbed one by more than rounding");
}

// The kill falls at another moment of a step in each run.
Task<> kill_in_mid_stream(Lab& lab, Server& server, const Baseline& baseline, int run, Row& row) {
  const double step_fraction = (run + 0.5) / row.runs;
  const Instant deadline = lab.short_deadline();
  const Status before = co_await server.status(deadline);
  const pid_t victim = before.serving.at(0);
  LiveStream stream(server.port(), baseline.ask, deadline);
  co_await stream.until(kTokensBeforeKill);
  const std::chrono::duration<double, std::milli> into_step(step_fraction * baseline.answer.mean_gap_ms());
  co_await sleep_for(std::chrono::duration_cast<Duration>(into_step));

  const Instant killed = Clock::now();
  kill_replica(victim, run);
  co_await stream.until(kComparedTokens);
  const Status settled = co_await server.settle(deadline, victim);
  settled.recovery.require_route(server.route());
  const Answer& answer = stream.answer();
  co_await stream.until(answer.tokens.size() + kGapsOfHandOver + 1);

  const std::chrono::duration<double, std::milli> recovery(settled.recovery.ms);
  std::vector<double> later_gaps = answer.gaps_ms(killed + std::chrono::duration_cast<Duration>(recovery));
  if (std::ssize(later_gaps) <= kGapsOfHandOver) fail("the stream was over before the kill; use a shorter --context");
  later_gaps.erase(later_gaps.begin(), later_gaps.begin() + kGapsOfHandOver);
  row.add("longest gap" + baseline.label + ", killed", kMilliseconds, largest(answer.gaps_ms(killed)));
  row.add_phases(settled.recovery.phases_ms);
  if (server.route() == Route::kStandby || server.route() == Route::kParked) {
    add_gaps(row, baseline.label + ", making the spare", later_gaps);
  }

  const std::vector<int32_t>& expected = baseline.answer.tokens;
  const auto [wanted, given] = std::ranges::mismatch(expected, answer.tokens);
  if (wanted == expected.end()) co_return;
  if (lab.subject().model)
    co_return row.mark_failed(
        formatted("a killed stream differs from the undisturbed one at token {}", wanted - expected.begin()));
  std::vector<int32_t> so_far = baseline.ask.prompt;
  so_far.insert(so_far.end(), expected.begin(), wanted);
  const std::array tokens{*wanted, *given};
  co_await require_near_tie(lab, server.port(), so_far, tokens, row);
}

// Clients that each begin another stream when theirs has ended.
class SteadyLoad {
 public:
  SteadyLoad(Lab& lab, uint16_t port) : lab_(lab), port_(port) {
    for (const LiveStream*& stream : streams_) clients_.emplace_back(keep_streaming(stream));
  }

  // Until each client has had a new token, or one has failed.
  Task<bool> until_flowing() {
    const Instant since = Clock::now();
    const auto flows = [since](const LiveStream* stream) {
      return stream != nullptr && !stream->answer().arrivals.empty() && stream->answer().arrivals.back() > since;
    };
    for (const LiveStream* const& stream : streams_) {
      while (!ending_ && !flows(stream)) co_await sleep_for(kPollInterval);
    }
    co_return !ending_;
  }

  // Throws the Error of a stream that has failed.
  Task<> finish(Row& row) {
    ending_ = true;
    for (Job& client : clients_) co_await client.join();
    row.add("streams that ended whole", {"streams", true}, finished_);
    row.add("longest gap", kMilliseconds, longest_gap_ms_);
  }

 private:
  Task<> keep_streaming(const LiveStream*& current) {
    constexpr int kPromptTokens = 128;
    constexpr int kAnswerTokens = 384;
    const Finally end_all([this, &current] {
      ending_ = true;
      current = nullptr;
    });
    while (!ending_) {
      LiveStream stream(port_, lab_.new_ask(kPromptTokens, kAnswerTokens), lab_.long_deadline());
      current = &stream;
      co_await stream.until();
      ++finished_;
      longest_gap_ms_ = std::max(longest_gap_ms_, largest(stream.answer().gaps_ms()));
    }
  }

  Lab& lab_;
  uint16_t port_;
  std::array<const LiveStream*, 64> streams_{};
  bool ending_ = false;
  int finished_ = 0;
  double longest_gap_ms_ = 0;
  std::list<Job> clients_;
};

Task<Status> kill_and_settle(const Lab& lab, Server& server, Status before, int run) {
  kill_replica(before.serving.at(0), run);
  Status status = co_await server.settle(lab.short_deadline(), before.serving.at(0));
  status.recovery.require_route(server.route());
  co_return status;
}

// In megabytes: the card's, the supervisor's, and that of the processes below it.
Task<std::array<double, 3>> memory_in_use(const Lab& lab, const Server& server) {
  const uint64_t free_bytes = co_await steady_free_bytes(lab);
  const std::array used{-to_megabytes(free_bytes), to_megabytes(anonymous_bytes(std::vector(1, server.pid()))),
                        to_megabytes(anonymous_bytes(descendants(server.pid())))};
  co_return used;
}

}  // namespace

Task<> measure_killed_stream(Lab& lab, Row& row, Route route) {
  Server& server = *co_await lab.settled_server(route);
  for (const int context : lab.options().contexts) {
    const Baseline baseline = co_await take_baseline(lab, server, context);
    add_gaps(row, baseline.label + ", undisturbed", baseline.answer.gaps_ms());
    for (int run = 0; run < row.runs; ++run) {
      co_await kill_in_mid_stream(lab, server, baseline, run, row);
    }
  }
}

// Memory is compared between two instances that have each just taken over, with no load.
Task<> measure_kills_under_load(Lab& lab, Row& row) {
  Server& server = *co_await lab.settled_server(Route::kStandby);
  const Reply before = co_await probe(lab.subject(), server.port(), lab.long_deadline());
  Status status = co_await server.status(lab.short_deadline());
  status = co_await kill_and_settle(lab, server, status, 0);
  const std::array<double, 3> at_first = co_await memory_in_use(lab, server);

  SteadyLoad load(lab, server.port());
  for (int run = 0; run < row.runs; ++run) {
    const bool flowing = co_await load.until_flowing();
    if (!flowing) break;
    status = co_await kill_and_settle(lab, server, status, run);
    row.add("recovery", kMilliseconds, status.recovery.ms);
    row.add_phases(status.recovery.phases_ms);
  }
  co_await load.finish(row);

  co_await kill_and_settle(lab, server, status, 0);
  const std::array<double, 3> at_last = co_await memory_in_use(lab, server);
  const Reply reply = co_await probe(lab.subject(), server.port(), lab.long_deadline());
  require_same(reply, before);
  constexpr std::array kOwners{"the card's", "the supervisor's", "its processes'"};
  for (size_t i = lab.subject().gpu ? 0 : 1; i < kOwners.size(); ++i)
    row.add(formatted("growth of {} memory", kOwners.at(i)), kMegabytes, at_last.at(i) - at_first.at(i));
}

Task<> measure_decode(Lab& lab, Row& row) {
  const Server& server = *co_await lab.settled_server(Route::kCold);
  const int context = lab.options().contexts.front();
  const double step_gb = static_cast<double>(decode_weight_bytes(lab.subject().model->architecture, 1)) / 1e9;
  std::vector<double> rates;
  for (int run = 0; run < row.runs; ++run) {
    const Ask ask = lab.new_ask(context, kDecodedTokens);
    const Answer answer = co_await complete(server.port(), ask, lab.long_deadline());
    rates.push_back(1000 / answer.mean_gap_ms());
    row.add(formatted("rate at {} tokens", context), kTokensPerSecond, rates.back());
    row.add("weights read", kGigabytesPerSecond, step_gb * rates.back());
  }
  if (!lab.subject().gpu) co_return;

  const CopyRates copy = co_await measure_copy_rates(lab);
  row.add("copy bandwidth", kGigabytesPerSecond, copy.within_gb_per_s);
  for (const double rate : rates) row.add("share of copy", kShare, 100 * step_gb * rate / copy.within_gb_per_s);
}

Task<> measure_long_prompts(Lab& lab, Row& row) {
  const int context = max_context(lab.subject());
  const int tokens = std::min(lab.options().long_prompt_tokens, context - 1);
  const Server& server = *co_await lab.settled_server(Route::kCold);
  row.title += formatted(": {} of {} tokens", kLongPrompts, tokens);
  for (int run = 0; run < row.runs; ++run) {
    const std::vector<Ask> prompts = lab.new_asks(kLongPrompts, tokens, 1);
    const Ask ask = lab.new_ask(kShortPromptTokens, std::min(kMostKilledTokens, context - kShortPromptTokens));
    LiveStream stream(server.port(), ask, lab.long_deadline());
    co_await stream.until(kComparedTokens);
    const double undisturbed_ms = median(stream.answer().gaps_ms());

    const Instant began = Clock::now();
    for (const Ask& prompt : prompts) co_await complete(server.port(), prompt, lab.long_deadline());
    const double elapsed_ms = ms_since(began);
    const size_t so_far = stream.answer().tokens.size();
    co_await stream.until(so_far + 1);  // which ends the gap that is still open
    if (stream.answer().tokens.size() == so_far) fail("the stream was over before the prompts; use shorter ones");
    row.add("median gap, undisturbed", kMilliseconds, undisturbed_ms);
    add_gaps(row, ", beside the prompts", stream.answer().gaps_ms(began));
    row.add("prompts read", kTokensPerSecond, 1000.0 * kLongPrompts * tokens / elapsed_ms);
  }
}

}  // namespace stoker::bench

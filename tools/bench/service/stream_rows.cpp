#include "tools/bench/service/stream_rows.h"

#include <algorithm>
#include <csignal>

#include "base/error.h"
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

// `step_fraction` is how far into a step the kill falls.
Task<> kill_in_mid_stream(Lab& lab, Server& server, const Baseline& baseline, double step_fraction, Row& row) {
  const Instant deadline = lab.short_deadline();
  const Status before = co_await server.status(deadline);
  const pid_t victim = before.serving.at(0);
  LiveStream stream(server.port(), baseline.ask, deadline);
  co_await stream.until(kTokensBeforeKill);
  const std::chrono::duration<double, std::milli> into_step(step_fraction * baseline.answer.mean_gap_ms());
  co_await sleep_for(std::chrono::duration_cast<Duration>(into_step));

  const Instant killed = Clock::now();
  if (::kill(victim, SIGKILL) != 0) fail_errno("cannot kill pid {}", victim);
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
  const auto difference = std::ranges::mismatch(expected, answer.tokens).in1;
  if (difference != expected.end()) {
    row.mark_failed(
        formatted("a killed stream differs from the undisturbed one at token {}", difference - expected.begin()));
  }
}

}  // namespace

Task<> measure_killed_stream(Lab& lab, Row& row, Route route) {
  Server& server = *co_await lab.settled_server(route);
  for (const int context : lab.options().contexts) {
    const Baseline baseline = co_await take_baseline(lab, server, context);
    add_gaps(row, baseline.label + ", undisturbed", baseline.answer.gaps_ms());
    for (int run = 0; run < row.runs; ++run) {
      co_await kill_in_mid_stream(lab, server, baseline, (run + 0.5) / row.runs, row);
    }
  }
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

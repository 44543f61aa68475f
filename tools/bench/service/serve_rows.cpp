// The rows of `stoker bench serve`.

#include <algorithm>
#include <csignal>
#include <ctime>
#include <list>
#include <set>

#include "base/log.h"
#include "supervisor/driver/nvml.h"
#include "supervisor/process/procfs.h"
#include "tools/bench/service/alone_rows.h"
#include "tools/bench/service/bare.h"
#include "tools/bench/service/card.h"
#include "tools/bench/service/stream_rows.h"

namespace stoker::bench {
namespace {

constexpr int kServingRuns = 3;
constexpr int kReplicas = 4;
constexpr int kShortTokens = 16;
constexpr Unit kPercent{"%"};

template <typename Quantity>
std::vector<double> each(const std::vector<Answer>& answers, Quantity quantity) {
  std::vector<double> values;
  values.reserve(answers.size());
  for (const Answer& answer : answers) values.push_back(std::invoke(quantity, answer));
  return values;
}

std::optional<double> energy_joules(const Subject& subject) {
  try {
    if (subject.gpu) return nvml::energy_joules(subject.gpu->uuid);
  } catch (const Error& error) {
    log_warning("{}", error.what());
  }
  return std::nullopt;
}

Task<> measure_throughput(Lab& lab, Row& row) {
  const Options& options = lab.options();
  const Server& server = *co_await lab.settled_server();
  row.title +=
      formatted(": {} streams, {} tokens in and {} out", options.streams, options.prompt_tokens, options.output_tokens);
  const double tokens = static_cast<double>(options.streams) * options.output_tokens;
  for (int run = 0; run < row.runs; ++run) {
    const std::vector<Ask> asks = lab.new_asks(options.streams, options.prompt_tokens, options.output_tokens);
    const std::optional<double> joules_before = energy_joules(lab.subject());
    const Instant began = Clock::now();
    const std::vector<Answer> answers = co_await complete_all(server.port(), asks, lab.long_deadline());
    const double elapsed_ms = ms_since(began);
    const double joules = joules_before ? energy_joules(lab.subject()).value_or(0) - *joules_before : 0;

    row.add("output", kTokensPerSecond, 1000 * tokens / elapsed_ms);
    if (joules > 0) row.add("efficiency", {"tokens/J", true}, tokens / joules);
    const std::vector<double> first_ms = each(answers, &Answer::first_token_ms);
    row.add("median first token", kMilliseconds, median(first_ms));
    row.add("slowest first token", kMilliseconds, largest(first_ms));
    std::vector<double> gaps_ms;
    for (const Answer& answer : answers) std::ranges::copy(answer.gaps_ms(), std::back_inserter(gaps_ms));
    row.add("median gap", kMilliseconds, median(gaps_ms));
    row.add("longest gap", kMilliseconds, largest(gaps_ms));
  }
}

Task<double> output_rate(Lab& lab, const Server& server, std::string schema) {
  const Options& options = lab.options();
  std::vector<Ask> asks = lab.new_asks(options.streams, options.prompt_tokens, options.output_tokens);
  for (Ask& ask : asks) ask.schema = schema;
  const Instant began = Clock::now();
  co_await complete_all(server.port(), asks, lab.long_deadline());
  co_return 1000.0 * options.streams* options.output_tokens / ms_since(began);
}

Task<> measure_constrained(Lab& lab, Row& row) {
  const Server& server = *co_await lab.settled_server(Route::kCold);
  // With an item for each token, no answer ends early.
  const std::string schema =
      formatted(R"({{"type":"array","minItems":{},"items":{{"type":"object","required":["name","count"],)"
                R"("properties":{{"name":{{"type":"string"}},"count":{{"type":"integer"}}}}}}}})",
                lab.options().output_tokens);
  co_await output_rate(lab, server, schema);  // compiles the grammar
  for (int run = 0; run < row.runs; ++run) {
    const double free = co_await output_rate(lab, server, "");
    const double constrained = co_await output_rate(lab, server, schema);
    row.add("free", kTokensPerSecond, free);
    row.add("constrained", kTokensPerSecond, constrained);
    row.add("constrained over free", {"times", true}, constrained / free);
  }
}

// Beside the KV cache, once every replica has served.
Task<double> used_megabytes(Lab& lab, Server& server, int replicas, uint64_t free_bytes_before) {
  co_await server.scale(replicas, lab.long_deadline());
  const Status status = co_await server.settle(lab.long_deadline());
  const std::vector<Ask> asks = lab.new_asks(4 * replicas, kShortTokens, kShortTokens);
  co_await complete_all(server.port(), asks, lab.long_deadline());
  if (!lab.subject().gpu)
    co_return to_megabytes(status.region_bytes.at(kWeightsRegion) + anonymous_bytes(status.serving));
  const uint64_t free_bytes = co_await steady_free_bytes(lab);
  co_return to_megabytes(free_bytes_before) - to_megabytes(free_bytes + status.region_bytes.at(kKvRegion));
}

Task<> measure_replicas(Lab& lab, Row& row) {
  for (int run = 0; run < row.runs; ++run) {
    co_await lab.end_server();
    const uint64_t free_bytes = co_await steady_free_bytes(lab);
    Server& server = *co_await lab.settled_server(Route::kCold);
    const double one_mb = co_await used_megabytes(lab, server, 1, free_bytes);
    row.add("one replica", kMegabytes, one_mb);
    const double four_mb = co_await used_megabytes(lab, server, kReplicas, free_bytes);
    row.add("four replicas", kMegabytes, four_mb);
    row.add("four over one", {"times"}, four_mb / one_mb);
    co_await server.scale(1, lab.long_deadline());
  }
}

Task<> measure_prefix(Lab& lab, Row& row) {
  const int tokens = std::min(lab.options().prefix_tokens, max_context(lab.subject()) - 1);
  Server& server = *co_await lab.settled_server(Route::kCold);
  row.title += formatted(": {} tokens", tokens);
  co_await probe(lab.subject(), server.port(), lab.long_deadline());
  for (const Ask& ask : lab.new_asks(row.runs, tokens, 1)) {
    const Status before = co_await server.status(lab.short_deadline());
    const Answer miss = co_await complete(server.port(), ask, lab.long_deadline());
    co_await server.restart(lab.short_deadline());
    co_await server.settle(lab.short_deadline(), before.serving.at(0));
    const Answer hit = co_await complete(server.port(), ask, lab.long_deadline());
    if (miss.cached_tokens != 0 || hit.cached_tokens < tokens - KvLayout::kPageTokens) {
      fail("the cache gave {} tokens of the new prompt and {} of the repeated one", miss.cached_tokens,
           hit.cached_tokens);
    }
    row.add("first token, miss", kMilliseconds, miss.first_token_ms());
    row.add("first token, hit", kMilliseconds, hit.first_token_ms());
    row.add("miss over hit", {"times", true}, miss.first_token_ms() / hit.first_token_ms());
  }
}

// The engine is stopped until all are open, or the first could finish before the last had begun.
Task<> hold_streams(Lab& lab, Server& server, Row& row) {
  const int count = lab.options().open_streams;
  const Instant deadline = lab.long_deadline();
  Status status = co_await server.status(deadline);
  const pid_t engine = status.serving.at(0);
  if (::kill(engine, SIGSTOP) != 0) fail_errno("cannot stop pid {}", engine);
  std::list<LiveStream> streams;
  for (const Ask& ask : lab.new_asks(count, kShortTokens, kShortTokens))
    streams.emplace_back(server.port(), ask, deadline);
  for (const Instant opened_by = lab.short_deadline(); status.requests < count;) {
    if (Clock::now() >= opened_by) fail("the supervisor holds only {} of {} streams", status.requests, count);
    co_await sleep_for(kPollInterval);
    status = co_await server.status(deadline);
  }
  constexpr Unit kStreams{"streams", true};
  row.add("held at once", kStreams, status.requests);
  row.add("supervisor's memory", kMegabytes, to_megabytes(anonymous_bytes(std::vector(1, server.pid()))));

  const Instant resumed = Clock::now();
  ::kill(engine, SIGCONT);
  for (LiveStream& stream : streams) co_await stream.until();
  row.add("time until all had finished", kMilliseconds, ms_since(resumed));
}

Task<> measure_open_streams(Lab& lab, Row& row) {
  Server& server = *co_await lab.settled_server(Route::kCold);
  for (int run = 0; run < row.runs; ++run) co_await hold_streams(lab, server, row);
}

double cpu_ms(pid_t pid) {
  clockid_t clock{};
  timespec time{};
  if (::clock_getcpuclockid(pid, &clock) != 0 || ::clock_gettime(clock, &time) != 0) {
    fail("cannot read the CPU time of pid {}", pid);
  }
  return to_ms(std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec));
}

// One batch of streams, as it went through the supervisor.
struct Wave {
  std::string label;
  std::vector<Ask> asks;
  double step_ms = 0;
  double first_token_ms = 0;
};

Task<Wave> supervised_wave(Lab& lab, const Server& server, int streams, Row& row) {
  const int steps = lab.options().output_tokens;
  Wave wave{.label = formatted(", batch {}", streams), .asks = lab.new_asks(streams, kShortTokens, steps)};
  const double cpu_before_ms = cpu_ms(server.pid());
  const std::vector<Answer> answers = co_await complete_all(server.port(), wave.asks, lab.long_deadline());
  const double step_cpu_ms = (cpu_ms(server.pid()) - cpu_before_ms) / steps;
  wave.step_ms = median(each(answers, &Answer::mean_gap_ms));
  wave.first_token_ms = median(each(answers, &Answer::first_token_ms));
  row.add("step through HTTP" + wave.label, kMilliseconds, wave.step_ms);
  row.add("supervisor's CPU for a step" + wave.label, kMilliseconds, step_cpu_ms);
  row.add("supervisor's CPU over the step" + wave.label, kPercent, 100 * step_cpu_ms / wave.step_ms);
  co_return wave;
}

Task<> measure_overhead(Lab& lab, Row& row) {
  const int many = std::min(lab.options().streams, lab.subject().worker.engine.max_sequences);
  const Server& server = *co_await lab.settled_server(Route::kCold);
  co_await probe(lab.subject(), server.port(), lab.long_deadline());
  const std::set batches{1, many};
  std::vector<Wave> waves;
  waves.reserve(batches.size() * row.runs);
  for (const int streams : batches) {
    for (int run = 0; run < row.runs; ++run) waves.push_back(co_await supervised_wave(lab, server, streams, row));
  }
  co_await lab.end_server();

  BareEngine engine(lab, many, kShortTokens + lab.options().output_tokens);
  co_await engine.start(false);
  for (const Wave& wave : waves) {
    const std::vector<Answer> answers = co_await engine.complete_all(wave.asks);
    const double step_ms = median(each(answers, &Answer::mean_gap_ms));
    row.add("step of the engine alone" + wave.label, kMilliseconds, step_ms);
    row.add("added to a step" + wave.label, kPercent, 100 * (wave.step_ms / step_ms - 1));
    row.add("added to the first token" + wave.label, kMilliseconds,
            wave.first_token_ms - median(each(answers, &Answer::first_token_ms)));
  }
  co_await engine.program().end();
}

}  // namespace

std::vector<RowPlan> serve_rows() {
  return {
      {"replicas", "the device's memory beside the KV cache", 1, Needs::kBuiltIn, measure_replicas},
      {"throughput", "distinct prompts, all sent at once", kServingRuns, Needs::kStreams, measure_throughput},
      {"constrained", "JSON answers beside free ones", kServingRuns, Needs::kBuiltIn, measure_constrained},
      {"prefix", "a prompt that another process has cached", kServingRuns, Needs::kBuiltIn, measure_prefix},
      {"long-prompts", "one stream's gaps while long prompts arrive", kServingRuns, Needs::kBuiltIn,
       measure_long_prompts},
      {"open-streams", "many streams held open, and then finished", 1, Needs::kBuiltIn, measure_open_streams},
      {"overhead", "the supervisor's share of a token's time", kServingRuns, Needs::kBuiltIn, measure_overhead},
      alone_row(),
  };
}

}  // namespace stoker::bench

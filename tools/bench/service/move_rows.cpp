#include "tools/bench/service/move_rows.h"

#include <algorithm>
#include <array>
#include <list>

#include "base/error.h"
#include "base/units.h"
#include "tools/bench/service/card.h"
#include "worker/model/weight_layout.h"

namespace stoker::bench {
namespace {

constexpr int kStreams = 16;
// They must outlast the migration, and are hung up on as soon as they have.
constexpr int kMostMovedTokens = 4096;
constexpr size_t kTokensAround = 8;

// What the config gives, or else just enough.
uint64_t kv_bytes_for(const Subject& subject, int sequences, int tokens) {
  const EngineConfig& engine = subject.worker.engine;
  if (engine.kv_cache_bytes != 0) return engine.kv_cache_bytes;
  // A sequence leases a page ahead, and takes another at a hand-over.
  const uint64_t pages = std::max(sequences * (divide_up(tokens, KvLayout::kPageTokens) + 2),
                                  divide_up(engine.max_context, KvLayout::kPageTokens) + 1);
  return pages * subject.model->architecture.kv_layout().page_bytes();
}

Task<> add_memory(const Lab& lab, Row& row, std::string when, uint64_t idle_free_bytes) {
  if (!lab.subject().gpu) co_return;
  const uint64_t free_bytes = co_await steady_free_bytes(lab);
  row.add("card's memory above idle, " + when, kMegabytes, to_megabytes(idle_free_bytes) - to_megabytes(free_bytes));
}

Task<> time_park(Lab& lab, Server& server, Row& row, std::string figure, uint64_t idle_free_bytes) {
  const Instant began = Clock::now();
  const Status status = co_await server.park(lab.long_deadline());
  const double ms = ms_since(began);
  if (!status.parked) fail("the worker is not parked");
  row.add(figure, kMilliseconds, ms);
  co_await add_memory(lab, row, "parked", idle_free_bytes);
}

struct Wake {
  Duration first_token;
  Recovery recovery;

  double gb_per_s() const { return to_megabytes(recovery.region_bytes) / recovery.regions_ms; }
};

Task<Wake> time_wake(const Lab& lab, Server& server, const Reply& before) {
  const Instant sent = Clock::now();
  const Reply reply = co_await probe(lab.subject(), server.port(), lab.long_deadline());
  const Status status = co_await server.settle(lab.short_deadline());
  status.recovery.require_route(Route::kParked);
  require_same(reply, before);
  co_return Wake{reply.arrived - sent, status.recovery};
}

// So that the device holds one of the built-in engines, and not two.
Task<Arrangement> engine_twins(const Lab& lab) {
  const Subject& subject = lab.subject();
  const uint64_t weights_bytes = WeightLayout(subject.model->architecture).total_bytes;
  uint64_t kv_bytes = kv_bytes_for(subject, 1, KvLayout::kPageTokens);
  Arrangement twins{.twin = true};
  if (subject.gpu) {
    const uint64_t free_bytes = co_await steady_free_bytes(lab);
    const uint64_t over_half = free_bytes / 100 * 55;
    kv_bytes = std::max(kv_bytes, over_half - std::min(over_half, weights_bytes));
    twins.keys["device"] = formatted(R"("{}")", subject.gpu->uuid);
  } else {
    twins.settings = formatted("cpu_devices = [{}]\n", (weights_bytes + kv_bytes) / 2 * 3);
    twins.keys["device"] = R"("cpu:0")";
  }
  twins.keys["kv_cache"] = std::to_string(kv_bytes);
  co_return twins;
}

// On the CPU no bit depends on the batch, so each stream must be the start of an undisturbed one.
Task<> compare_streams(const Lab& lab, const Server& server, std::vector<Ask> asks, std::vector<Answer> moved) {
  for (size_t i = 0; i < asks.size(); ++i) asks[i].max_tokens = static_cast<int>(moved[i].tokens.size());
  const std::vector<Answer> undisturbed = co_await complete_all(server.port(), asks, lab.long_deadline());
  for (size_t i = 0; i < asks.size(); ++i) {
    if (moved[i].tokens != undisturbed[i].tokens) fail("a stream that was moved differs from an undisturbed one");
  }
}

Task<std::vector<Answer>> migrate_under(Lab& lab, Server& server, std::vector<Ask> asks, std::string to, Row& row) {
  std::list<LiveStream> streams;
  for (const Ask& ask : asks) streams.emplace_back(server.port(), ask, lab.long_deadline());
  for (LiveStream& stream : streams) co_await stream.until(kTokensAround);
  const size_t so_far = streams.back().answer().tokens.size();
  const Instant all_running = Clock::now();
  co_await streams.back().until(so_far + kTokensAround);
  const double undisturbed_ms = median(streams.back().answer().gaps_ms(all_running));

  const Instant began = Clock::now();
  const Status status = co_await server.migrate(to, lab.long_deadline());
  const double migration_ms = ms_since(began);
  std::vector<Answer> answers;
  double longest_ms = 0;
  for (LiveStream& stream : streams) {
    const size_t wanted = stream.answer().tokens.size() + kTokensAround;
    co_await stream.until(wanted);
    if (stream.answer().tokens.size() < wanted) fail("a stream was over before the migration; use a shorter --context");
    longest_ms = std::max(longest_ms, largest(stream.answer().gaps_ms(began)));
    answers.push_back(stream.answer());
  }
  row.add("median gap, undisturbed", kMilliseconds, undisturbed_ms);
  row.add("longest gap, moving to " + to, kMilliseconds, longest_ms);
  row.add("whole migration to " + to, kMilliseconds, migration_ms);
  row.add_phases(status.recovery.phases_ms);
  co_return answers;
}

}  // namespace

Task<> measure_wake(Lab& lab, Row& row) {
  const Subject& subject = lab.subject();
  co_await lab.end_server();
  const uint64_t idle_free_bytes = co_await steady_free_bytes(lab);
  Server& server = *co_await lab.settled_server();
  const Reply before = co_await probe(subject, server.port(), lab.long_deadline());
  std::optional<Ask> cached;  // so that there are KV pages to save
  if (subject.model) {
    cached = lab.new_ask(lab.options().contexts.front(), 1);
    co_await complete(server.port(), *cached, lab.long_deadline());
  }
  co_await use_cache(lab, server.port());
  co_await add_memory(lab, row, "serving", idle_free_bytes);
  co_await time_park(lab, server, row, "first park", idle_free_bytes);

  std::vector<double> rates;
  std::vector<double> early_rates;
  for (int run = 0; run < row.runs; ++run) {
    co_await wait_for_zeroing(lab);
    const Wake wake = co_await time_wake(lab, server, before);
    if (cached) {
      const Answer again = co_await complete(server.port(), *cached, lab.long_deadline());
      if (again.cached_tokens < std::ssize(cached->prompt) - KvLayout::kPageTokens) fail("the prefix cache was lost");
    }
    add_first_token(row, wake.first_token, wake.recovery);
    co_await server.park(lab.long_deadline());
    const Wake early = co_await time_wake(lab, server, before);
    row.add("first token, straight after a park", kMilliseconds, to_ms(early.first_token));
    if (wake.recovery.region_bytes > 0) {
      row.add("regions copied back", kMegabytes, to_megabytes(wake.recovery.region_bytes));
      row.add("regions' rate", kGigabytesPerSecond, rates.emplace_back(wake.gb_per_s()));
      row.add("regions' rate, straight after a park", kGigabytesPerSecond, early_rates.emplace_back(early.gb_per_s()));
    }
    co_await time_park(lab, server, row, "later park", idle_free_bytes);
  }
  co_await lab.end_server();
  if (!subject.gpu || rates.empty()) co_return;

  const CopyRates copy = co_await measure_copy_rates(lab);
  row.add("pinned copy rate", kGigabytesPerSecond, copy.pinned_gb_per_s);
  for (const double rate : rates) row.add("share of pinned copy", kShare, 100 * rate / copy.pinned_gb_per_s);
  for (const double rate : early_rates) {
    row.add("share of pinned copy, straight after a park", kShare, 100 * rate / copy.pinned_gb_per_s);
  }
}

Task<> measure_swap(Lab& lab, Row& row) {
  const Subject& subject = lab.subject();
  co_await lab.end_server();
  Arrangement twins{.twin = true};
  if (subject.model) twins = co_await engine_twins(lab);
  Server& server = *co_await lab.new_server(lab.route_without_spares(), twins);

  // Until each has started, and has had its first park.
  constexpr std::array kWorkers{kWorkerName, kTwinName};
  std::array<Reply, 2> before;
  for (int turn = 0; turn < 4; ++turn)
    before.at(turn % 2) = co_await probe(subject, server.port(), lab.long_deadline(), kWorkers.at(turn % 2));
  co_await lab.until_baseline_is_saved();
  for (int run = 0; run < row.runs; ++run) {
    const Status parked = co_await server.status(lab.short_deadline(), kWorkers.at(run % 2));
    if (!parked.parked) fail("both workers fit the device, so there is no swap");
    const Instant sent = Clock::now();
    const Reply reply = co_await probe(subject, server.port(), lab.long_deadline(), kWorkers.at(run % 2));
    const Status woken = co_await server.status(lab.short_deadline(), kWorkers.at(run % 2));
    require_same(reply, before.at(run % 2));
    add_first_token(row, reply.arrived - sent, woken.recovery);
  }
  co_await lab.end_server();
}

Task<> measure_migration(Lab& lab, Row& row) {
  const Subject& subject = lab.subject();
  const std::string home = subject.gpu ? formatted("cuda:{}", subject.gpu->index) : "cpu:0";
  std::string away = subject.gpu ? home : "cpu:1";
  if (!lab.options().migrate_to.empty()) away = lab.options().migrate_to;
  const int context = lab.options().contexts.front();
  const int tokens = std::clamp(max_context(subject) - context, 1, kMostMovedTokens);
  row.title += formatted(": {} streams at {} tokens, between {} and {}", kStreams, context, home, away);

  Arrangement lean;  // the default KV cache leaves no room for a copy
  lean.keys["device"] = formatted(R"("{}")", home);
  lean.keys["kv_cache"] = std::to_string(kv_bytes_for(subject, kStreams, context + tokens));
  Server& server = *co_await lab.new_server(Route::kCold, lean);
  for (int run = 0; run < row.runs; ++run) {
    co_await server.settle(lab.long_deadline());
    const std::vector<Ask> asks = lab.new_asks(kStreams, context, tokens);
    const std::string to = run % 2 == 0 ? away : home;
    const std::vector<Answer> moved = co_await migrate_under(lab, server, asks, to, row);
    if (!subject.gpu && away.starts_with("cpu")) co_await compare_streams(lab, server, asks, moved);
  }
  co_await lab.end_server();
}

}  // namespace stoker::bench

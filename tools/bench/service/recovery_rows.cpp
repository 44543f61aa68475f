// The rows of `stoker bench recovery`.

#include "base/error.h"
#include "supervisor/snapshot/store.h"
#include "tools/bench/service/alone_rows.h"
#include "tools/bench/service/card.h"
#include "tools/bench/service/move_rows.h"
#include "tools/bench/service/plain.h"
#include "tools/bench/service/stream_rows.h"

namespace stoker::bench {
namespace {

constexpr int kRuns = 5;
constexpr int kStandbyRuns = 20;
constexpr int kMigrations = 4;

Task<> measure_standby_memory(Lab& lab, Row& row) {
  co_await lab.settled_server();
  const uint64_t free_without = co_await steady_free_bytes(lab);
  co_await lab.settled_server(Route::kStandby);
  const uint64_t free_with = co_await steady_free_bytes(lab);
  row.add("card's memory that the standby adds", kMegabytes, to_megabytes(free_without) - to_megabytes(free_with));
}

Task<> measure_kill(Lab& lab, Row& row, Route route) {
  if (route == Route::kStandby && lab.subject().has_slabs()) co_await measure_standby_memory(lab, row);
  Server& server = *co_await lab.settled_server(route);
  const Reply before = co_await probe(lab.subject(), server.port(), lab.long_deadline());
  Status status = co_await server.status(lab.short_deadline());
  for (int run = 0; run < row.runs; ++run) {
    const pid_t victim = status.serving.at(0);
    co_await use_cache(lab, server.port());
    const Instant killed = Clock::now();
    kill_replica(victim, run);
    const Reply reply = co_await probe(lab.subject(), server.port(), lab.short_deadline());
    status = co_await server.settle(lab.short_deadline(), victim);
    status.recovery.require_route(route);
    require_same(reply, before);
    if (to_ms(reply.arrived - killed) < status.recovery.ms) fail("a process of the killed instance gave the answer");
    add_first_token(row, reply.arrived - killed, status.recovery);
  }
}

// Times a new supervisor from its exec. Without an answer from `before`, its own next one must agree.
Task<> time_start(Lab& lab, Row& row, Route route, std::optional<Reply> before) {
  Server& server = *co_await lab.new_server(route);
  const Reply reply = co_await probe(lab.subject(), server.port(), lab.long_deadline());
  const Status status = co_await server.settle(lab.long_deadline());
  status.recovery.require_route(route);
  if (!before) before = co_await probe(lab.subject(), server.port(), lab.short_deadline());
  require_same(reply, *before);
  add_first_token(row, reply.arrived - server.launched(), status.recovery);
}

// Each run tunes anew, and may then round in its own way, so runs are not compared with each other.
Task<> measure_first_start(Lab& lab, Row& row) {
  for (int run = 0; run < row.runs; ++run) {
    co_await lab.end_server();
    fs::remove_all(lab.state().root());
    fs::remove_all(lab.state().snapshots());
    co_await time_start(lab, row, Route::kCold, std::nullopt);
  }
}

Task<> measure_new_supervisor(Lab& lab, Row& row) {
  const Server& server = *co_await lab.settled_server(Route::kSnapshot);
  const std::optional<Reply> before = co_await probe(lab.subject(), server.port(), lab.long_deadline());
  for (int run = 0; run < row.runs; ++run) co_await time_start(lab, row, Route::kSnapshot, before);
}

Task<> measure_image(Lab& lab, Row& row) {
  Server& server = *co_await lab.settled_server(Route::kSnapshot);
  const Status status = co_await server.status(lab.short_deadline());
  row.add("image size", kMegabytes, to_megabytes(SnapshotStore(lab.state().snapshots()).find(status.snapshot).bytes));
}

void add_route(std::vector<RowPlan>& rows, Route route, const std::string& what_waits, int runs = kRuns) {
  const std::string name(to_string(route));
  rows.push_back({name, "a request sent at the kill, " + what_waits, runs, Needs::kNothing,
                  [route](Lab& lab, Row& row) { return measure_kill(lab, row, route); }});
  rows.push_back({name + "-stream", "a stream killed in mid-flight, " + what_waits, runs, Needs::kTokenIds,
                  [route](Lab& lab, Row& row) { return measure_killed_stream(lab, row, route); }});
}

}  // namespace

std::vector<RowPlan> recovery_rows() {
  std::vector<RowPlan> rows;
  rows.push_back(
      {"first-start", "a new supervisor with no snapshot, regions or tuning", 3, Needs::kNothing, measure_first_start});
  add_route(rows, Route::kCold, "with regions resident and tuning cached");
  rows.push_back({"decode", "one undisturbed stream through HTTP", kRuns, Needs::kBuiltIn, measure_decode});
  rows.push_back({"image", "the snapshot on disk", 1, Needs::kNothing, measure_image});
  rows.push_back({"new-supervisor", "a new supervisor with a snapshot and no regions", kRuns, Needs::kNothing,
                  measure_new_supervisor});
  add_route(rows, Route::kSnapshot, "with a snapshot");
  add_route(rows, Route::kParked, "with a parked spare");
  add_route(rows, Route::kStandby, "with a standby", kStandbyRuns);
  rows.push_back({"under-load", "kills in the midst of 64 streams, with a standby", kStandbyRuns, Needs::kStreams,
                  measure_kills_under_load});
  rows.push_back({"wake", "a request to a parked worker", kRuns, Needs::kNothing, measure_wake});
  rows.push_back({"swap", "a request to a parked worker, for which another must be parked", kRuns, Needs::kTokenIds,
                  measure_swap});
  rows.push_back({"migrate", "a live migration", kMigrations, Needs::kBuiltIn, measure_migration});
  rows.push_back(alone_row());
  rows.push_back(
      {"own-sleep", "vLLM's own wake from its sleep mode, without Stoker", 3, Needs::kVllm, measure_own_sleep});
  rows.push_back({"plain", "the driver and CRIU alone, on a whole process", 1, Needs::kNothing, measure_plain_restore});
  return rows;
}

}  // namespace stoker::bench

#include "tools/bench/service/lab.h"

#include <algorithm>

#include "base/error.h"
#include "supervisor/snapshot/store.h"

namespace stoker::bench {

Duration Lab::slowest_start() const { return std::max(slowest_start_, server_ ? server_->start_time() : Duration()); }

Instant Lab::short_deadline() const {
  constexpr Duration kLeast = std::chrono::seconds(20);
  return after(std::min(options_.timeout, kLeast + 2 * slowest_start()));
}

// A command starts cold under a new supervisor if its regions could not be saved, which can take a minute.
bool Lab::can_reroute(Route route) const {
  return subject_.worker.command && server_ && server_->route() != route && server_->route() != Route::kCold &&
         route != Route::kCold;
}

Task<Server*> Lab::settled_server(Route route) {
  if (failed_starts_.contains(route)) throw Error(failed_starts_.at(route));
  try {
    if (can_reroute(route)) {
      write_file_atomically(config_file(), subject_.config_text(route));
      co_await server_->reroute(route, long_deadline());
    }
    if (!server_ || server_->route() != route) co_await new_server(route);
    Status status = co_await server_->settle(long_deadline());
    // A new supervisor is still loading the baseline into RAM, if it fits there.
    for (const Instant loaded_by = short_deadline(); status.baseline_on_disk && Clock::now() < loaded_by;) {
      co_await sleep_for(10 * kPollInterval);
      status = co_await server_->status(long_deadline());
    }
  } catch (const Error& error) {
    failed_starts_[route] = error.what();
    throw;
  }
  co_return server_.get();
}

Task<Server*> Lab::new_server(Route route, Arrangement arrangement) {
  co_await end_server();
  write_file_atomically(config_file(), subject_.config_text(route, arrangement));
  server_ = std::make_unique<Server>(state_, route);
  co_await server_->launch(config_file(), long_deadline());
  co_return server_.get();
}

Task<> Lab::until_baseline_is_saved() const {
  const auto lacks_it = [](const Snapshot& each) {
    return has_region(each.manifest, kBaselineRegion) && each.saved_regions.empty();
  };
  const Instant deadline = short_deadline();
  while (Clock::now() < deadline && std::ranges::any_of(SnapshotStore(state_.snapshots()).list(), lacks_it))
    co_await sleep_for(10 * kPollInterval);
}

Task<> Lab::end_server() {
  if (!server_) co_return;
  co_await until_baseline_is_saved();
  slowest_start_ = slowest_start();
  co_await server_->end();
  server_.reset();
}

Ask Lab::new_ask(int prompt_tokens, int max_tokens) {
  constexpr int kInEveryVocabulary = 256;
  if (int64_t{prompt_tokens} + max_tokens > max_context(subject_)) {
    fail("a prompt of {} tokens and an answer of {} do not fit the context of {}", prompt_tokens, max_tokens,
         max_context(subject_));
  }
  const int vocab = subject_.model ? subject_.model->architecture.vocab : kInEveryVocabulary;
  return {random_prompt(prompt_tokens, vocab, ++prompts_), max_tokens};
}

std::vector<Ask> Lab::new_asks(int count, int prompt_tokens, int max_tokens) {
  std::vector<Ask> asks(count);
  for (Ask& ask : asks) ask = new_ask(prompt_tokens, max_tokens);
  return asks;
}

Task<> use_cache(Lab& lab, uint16_t port) {
  constexpr int kPrompts = 16;
  if (lab.subject().engine() == KnownEngine::kNone) co_return;
  const std::vector<Ask> asks = lab.new_asks(kPrompts, lab.options().contexts.front(), 2);
  co_await complete_all(port, asks, lab.long_deadline());
}

void add_first_token(Row& row, Duration time, const Recovery& recovery) {
  row.add(kFirstToken, kMilliseconds, to_ms(time));
  row.add_phases(recovery.phases_ms);
  // Before the supervisor's clock began, and after it had handed over.
  row.add_phases({{"rest", to_ms(time) - recovery.ms}});
}

}  // namespace stoker::bench

#include "tools/bench/service/lab.h"

#include <algorithm>

#include "base/error.h"

namespace stoker::bench {

Duration Lab::slowest_start() const { return std::max(slowest_start_, server_ ? server_->start_time() : Duration()); }

Instant Lab::short_deadline() const {
  constexpr Duration kLeast = std::chrono::seconds(20);
  return after(std::min(options_.timeout, kLeast + 2 * slowest_start()));
}

// A command that has regions starts cold under each new supervisor, which can take a minute.
bool Lab::can_reroute(Route route) const {
  return subject_.worker.command && server_ && server_->route() != Route::kCold && route < server_->route();
}

Task<Server*> Lab::settled_server(Route route) {
  if (failed_starts_.contains(route)) throw Error(failed_starts_.at(route));
  try {
    if (can_reroute(route)) {
      write_file_atomically(config_file(), subject_.config_text(route));
      co_await server_->reroute(route, long_deadline());
    }
    if (!server_ || server_->route() != route) co_await new_server(route);
    co_await server_->settle(long_deadline());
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

Task<> Lab::end_server() {
  if (!server_) co_return;
  slowest_start_ = slowest_start();
  co_await server_->end();
  server_.reset();
}

Ask Lab::new_ask(int prompt_tokens, int max_tokens) {
  if (int64_t{prompt_tokens} + max_tokens > max_context(subject_)) {
    fail("a prompt of {} tokens and an answer of {} do not fit the context of {}", prompt_tokens, max_tokens,
         max_context(subject_));
  }
  return {random_prompt(prompt_tokens, subject_.model->architecture.vocab, ++prompts_), max_tokens};
}

std::vector<Ask> Lab::new_asks(int count, int prompt_tokens, int max_tokens) {
  std::vector<Ask> asks(count);
  for (Ask& ask : asks) ask = new_ask(prompt_tokens, max_tokens);
  return asks;
}

void add_first_token(Row& row, Duration time, const Recovery& recovery) {
  row.add(kFirstToken, kMilliseconds, to_ms(time));
  row.add_phases(recovery.phases_ms);
  // Before the supervisor's clock began, and after it had handed over.
  row.add_phases({{"rest", to_ms(time) - recovery.ms}});
}

}  // namespace stoker::bench

#include "supervisor/http/stream_journal.h"

#include "supervisor/http/exchange.h"

namespace stoker {
namespace {

constexpr size_t kLongestJournalledEvent = kMiB;
constexpr std::string_view kEndOfEvent = "\n\n";

}  // namespace

StreamJournal::Additions StreamJournal::begin_delivery(std::string_view body) {
  held_.clear();
  resumed_ = events_ > 0;
  return additions(body);
}

void StreamJournal::filter(std::string& piece) {
  if (passes_all_) return;
  size_t from = held_.empty() ? 0 : held_.size() - 1;
  held_ += piece;
  piece.clear();
  size_t start = 0;
  for (size_t end = 0; (end = held_.find(kEndOfEvent, from)) != std::string::npos; from = start) {
    const std::string_view event = std::string_view(held_).substr(start, end + kEndOfEvent.size() - start);
    start += event.size();
    const size_t before = piece.size();
    if (event.starts_with("data: [DONE]") || event.starts_with(R"(data: {"error")")) {
      complete_ = true;
      piece += event;
    } else {
      take(event, piece);
    }
    if (piece.size() > before) ++events_;
  }
  held_.erase(0, start);
  if (held_.size() <= kLongestJournalledEvent) return;
  give_up();
  if (resumed_) fail("an event of the continued stream is longer than {}", format_bytes(kLongestJournalledEvent));
  piece += std::exchange(held_, {});
  passes_all_ = true;
}

void StreamJournal::pay(BodyBudget& budget) {
  if (!can_continue_ || bytes() <= std::max(kSmallBodyBytes, share_.bytes())) return;
  share_ = {};
  if (budget.is_half_free()) share_ = budget.try_take(2 * bytes());
  if (share_.bytes() == 0) give_up();
}

void StreamJournal::give_up() {
  can_continue_ = false;
  share_ = {};
  forget();
}

}  // namespace stoker

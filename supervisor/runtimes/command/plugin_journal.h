#pragma once

#include "supervisor/http/stream_journal.h"

namespace stoker {

// Stoker's plug-in in vLLM or SGLang does the work; see its protocol.py. It puts its records in a comment before each
// event, and needs them back.
class PluginJournal : public StreamJournal {
 private:
  Additions additions(std::string_view /*body*/) override {
    if (!resumed()) return {.headers = {{std::string(kJournalHeader), "start"}}};
    return {{{std::string(kJournalHeader), "resume"}}, formatted(R"(,"stoker_journal":[{}])", records_)};
  }

  void take(std::string_view event, std::string& out) override {
    constexpr std::string_view kComment = ": stoker ";
    if (event.starts_with(kComment)) {
      const size_t end = event.find('\n');
      if (!records_.empty()) records_ += ',';
      if (can_continue()) records_ += event.substr(kComment.size(), end - kComment.size());
      event.remove_prefix(end + 1);
    } else {
      give_up();
      if (resumed()) fail("the successor cannot continue the stream");
    }
    out += event;
  }

  size_t bytes() const override { return records_.size(); }
  void forget() override { std::string().swap(records_); }

  std::string records_;
};

}  // namespace stoker

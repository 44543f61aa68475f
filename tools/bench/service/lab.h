#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "tools/bench/service/options.h"
#include "tools/bench/service/report.h"
#include "tools/bench/service/server.h"
#include "tools/bench/service/subject.h"

namespace stoker::bench {

// What the rows of a run share: one state folder, so that the snapshot and the tuning are made once, and at most one
// supervisor, which serves the next row too if that needs the same route.
class Lab {
 public:
  // The options must outlive it, and so must the folders, which are its own and may be the same.
  Lab(const Options& options, Subject subject, Subject plain_subject, fs::path folder, const fs::path& images_folder)
      : options_(options),
        subject_(std::move(subject)),
        plain_subject_(std::move(plain_subject)),
        folder_(std::move(folder)),
        state_(StateFolder::choose((folder_ / "state").string(), (images_folder / "snapshots").string())) {}

  const Options& options() const { return options_; }
  const Subject& subject() const { return subject_; }
  const Subject& plain_subject() const { return plain_subject_; }  // the same, unless --plain-worker names another
  const StateFolder& state() const { return state_; }

  // For a step that may include a first start.
  Instant long_deadline() const { return after(options_.timeout); }
  // For a step that is no slower than the slowest start so far, so that a failure costs little waiting.
  Instant short_deadline() const;

  // These give a server that lasts until another is asked for.
  Task<Server*> settled_server(Route route);
  // With no spares. A command that has slabs comes from its snapshot, which takes a minute less than a cold start.
  Task<Server*> settled_server() { return settled_server(route_without_spares()); }
  Route route_without_spares() const { return subject_.has_slabs() ? Route::kSnapshot : Route::kCold; }
  // It has only just begun to listen. One with an arrangement must be ended by the row that asked for it.
  Task<Server*> new_server(Route route, Arrangement arrangement);
  Task<Server*> new_server(Route route) { return new_server(route, Arrangement()); }

  // A supervisor writes it in the background, and the next one would start cold without it.
  Task<> until_baseline_is_saved() const;
  Task<> end_server();
  std::string last_words() const { return server_ ? server_->last_words() : ""; }

  // A request whose prompt no other has had. Throws an Error if the model has no room for it.
  Ask new_ask(int prompt_tokens, int max_tokens);
  std::vector<Ask> new_asks(int count, int prompt_tokens, int max_tokens);

 private:
  Duration slowest_start() const;
  bool can_reroute(Route route) const;
  fs::path config_file() const { return folder_ / "stoker.toml"; }

  const Options& options_;
  Subject subject_;
  Subject plain_subject_;
  fs::path folder_;
  StateFolder state_;
  std::unique_ptr<Server> server_;
  std::map<Route, std::string> failed_starts_;
  Duration slowest_start_{};  // of the servers that have ended
  uint32_t prompts_ = 0;
};

// So that a recovery has a used KV cache to repair. It does nothing unless the subject is a recognised engine.
Task<> use_cache(Lab& lab, uint16_t port);

// The client's time to the first token, with the supervisor's phases of it.
void add_first_token(Row& row, Duration time, const Recovery& recovery);

// What a row needs its subject to be.
enum class Needs : uint8_t { kNothing, kStreams, kTokenIds, kBuiltIn, kVllm, kCommand };

// A measurement that can be chosen by name.
struct RowPlan {
  std::string name;
  std::string title;
  int runs = 0;
  Needs needs = Needs::kBuiltIn;
  std::function<Task<>(Lab& lab, Row& row)> measure;  // takes `row.runs` samples, or throws
};

// Each in the order that starts the fewest supervisors.
std::vector<RowPlan> recovery_rows();
std::vector<RowPlan> serve_rows();

}  // namespace stoker::bench

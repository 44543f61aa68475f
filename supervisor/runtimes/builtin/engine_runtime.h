#pragma once

#include <memory>
#include <string>
#include <vector>

#include "supervisor/instance/runtime.h"
#include "supervisor/journal/dispatcher.h"
#include "supervisor/runtimes/builtin/engine_site.h"
#include "supervisor/runtimes/builtin/latency.h"

namespace stoker {

// A worker that runs the built-in engine. A loader process fills the regions, and every instance maps them.
class EngineRuntime : public Runtime {
 public:
  using Runtime::Runtime;

  Task<> prepare() override;
  Identity identity() const override;
  std::vector<fs::path> files() const override;
  std::shared_ptr<Instance> make_instance(Instance::Role role) override;
  void save(SnapshotInfo& info) const override { info.tuning = home_->setup.tuning; }
  void adopt(const SnapshotInfo& info) override { home_->setup.tuning = info.tuning; }
  TuningFile tuning() const override;
  Task<bool> has_room() override;
  uint64_t replicas_bytes(const Place& place) const override;
  uint64_t regions_bytes() const override;
  std::vector<Extent> used_parts(const RegionHandle& region) const override;
  std::string why_no_move(const Place& target) const override;
  std::unique_ptr<LiveMove> begin_live_move(const std::shared_ptr<Site>& target) override;
  void distrust_regions() override;
  void forget_regions(bool files_changed) override;
  Task<> serve(Exchange& exchange, Instant arrived) override;
  void abort_requests() override { dispatcher_.abort_all(503, gate_.refusal()); }
  uint64_t progress() const override { return dispatcher_.totals().generated_tokens + convictions_; }
  void describe(Json& status) const override;

  Json bequeath() const override;
  void inherit(const Json& saved) override;
  std::shared_ptr<Instance> inherit_instance(const Json& saved, const TakeFd& take) override;
  void set_paused(bool paused) override { dispatcher_.set_paused(paused); }
  bool at_rest() const override { return dispatcher_.at_rest(); }
  Task<> resume(Exchange& exchange, const Json& saved) override;

 private:
  class HttpClient;
  friend class EngineInstance;
  friend class EngineMove;

  // What stoker-model says of a model.
  struct Model {
    std::string folder;
    std::vector<fs::path> files;
    uint64_t weights_bytes = 0;
    uint64_t page_bytes = 0;
    int32_t page_tokens = 0;
    int32_t max_context = 0;
  };

  Task<> follow(RequestId id, HttpClient& client, Exchange& exchange, Instant arrived);
  static Json bequeath_request(const Request& request);
  static Request inherit_request(const Json& saved);

  Task<> find_model();
  EngineSetup make_setup(const Place& place) const;
  Task<> read_tuning();
  void keep_tuning(EngineSite& home, std::string tuning);
  Task<Rooms::Turn> make_room_to_load();
  void begin_loading(Rooms::Turn turn = nullptr);
  Task<> load_regions(Rooms::Turn turn);
  Task<> load_out_of_turn(std::shared_ptr<EngineSite> home);
  Task<> run_loader(std::shared_ptr<EngineSite> home);
  const std::shared_ptr<PageLedger>& ledger_of(EngineSite& home) const;

  Model model_;
  TuningFile tuning_file_;  // as it was read
  std::shared_ptr<EngineSite> home_ = std::make_shared<EngineSite>(EngineSite{context_.site});
  Dispatcher dispatcher_;
  EngineId next_engine_ = 1;
  uint64_t convictions_ = 0;  // requests that were failed for killing instances
  Latencies latencies_;
  Job loading_;
  JobSet saving_;
};

}  // namespace stoker

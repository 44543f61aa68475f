#pragma once

#include <memory>
#include <string>
#include <vector>

#include "supervisor/instance/program.h"
#include "supervisor/runtimes/builtin/engine_router.h"

namespace stoker {

// What the built-in engine's instances on one placement have in common.
struct EngineMemory {
  bool loaded() const {
    return placement->regions.regions().contains(kWeightsRegion) && placement->regions.regions().contains(kKvRegion);
  }

  std::shared_ptr<Placement> placement;
  EngineSetup setup;                   // but for the device and the budget, which may change
  std::shared_ptr<PageLedger> ledger;  // of the KV region, once that has been loaded
};

// How the built-in engine is started. A loader process fills the regions, and every instance maps them.
class EngineProgram : public Program {
 public:
  EngineProgram(WorkerContext& context, EngineRouter& router) : Program(context), router_(router) {}

  Task<> prepare() override;
  std::vector<fs::path> files() const override;
  Task<> load() override;
  std::shared_ptr<ProcessInstance> make_instance(Instance::Role role) override;
  Identity identity() const override;
  void save(SnapshotInfo& info) const override { info.tuning = memory_->setup.tuning; }
  void adopt(const SnapshotInfo& info) override { memory_->setup.tuning = info.tuning; }
  TuningFile tuning() const override;
  Footprint footprint(const Place& place, size_t device) const override;
  std::vector<Extent> used_parts(const RegionHandle& region) const override;
  std::string why_no_move(const Devices& targets) const override;
  std::unique_ptr<LiveMove> begin_live_move(const std::shared_ptr<Placement>& target) override;
  bool is_cache(const std::string& region) const override { return region == kKvRegion; }
  void shrink_cache(uint64_t bytes) override { ledger_of(*memory_)->shrink(bytes / model_.page_bytes); }
  void empty_cache(bool corrupt) override;
  void forget_regions() override;
  void describe(Json& status) const override;
  Json serialize() const override;
  void inherit(const Json& saved) override;

 private:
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
    static auto fields(auto& m) {
      return std::tie(m.folder, m.files, m.weights_bytes, m.page_bytes, m.page_tokens, m.max_context);
    }
  };

  Task<> find_model();
  EngineSetup make_setup(const Place& place) const;
  Task<> read_tuning();
  void keep_tuning(EngineMemory& memory, std::string tuning);
  Task<> load_regions(Reservation reservation);
  Task<> run_loader(std::shared_ptr<EngineMemory> memory);
  const std::shared_ptr<PageLedger>& ledger_of(EngineMemory& memory) const;

  EngineRouter& router_;
  Model model_;
  TuningFile tuning_file_;  // as it was read
  std::shared_ptr<EngineMemory> memory_ = std::make_shared<EngineMemory>(EngineMemory{context_.placement});
  EngineId next_engine_ = 1;
  Job loading_;
  JobSet saving_;
};

}  // namespace stoker

#pragma once

#include <memory>

#include "supervisor/memory/region_mover.h"
#include "supervisor/runtimes/builtin/engine_program.h"

namespace stoker {

// The weights and the published KV pages are copied while the streams run. After the hand-over each stream finds its
// pages in the new prefix cache, and computes only its last few tokens again.
class EngineMove : public LiveMove {
 public:
  EngineMove(EngineProgram& program, const std::shared_ptr<Placement>& target);

  Task<> make_regions(Phases& phases) override;
  std::shared_ptr<ProcessInstance> make_instance() override;
  Task<> catch_up(Phases& phases) override;
  void commit() override;

 private:
  RegionHandle source_region(const std::string& name) const;

  EngineProgram& program_;
  std::shared_ptr<EngineMemory> source_;
  std::shared_ptr<EngineMemory> target_;
  uint64_t generation_;
  RegionMover mover_;
};

}  // namespace stoker

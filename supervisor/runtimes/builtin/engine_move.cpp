#include "supervisor/runtimes/builtin/engine_move.h"

#include "supervisor/journal/page_transfer.h"
#include "supervisor/runtimes/builtin/engine_instance.h"

namespace stoker {
namespace {

constexpr int32_t kBatchPages = 256;
constexpr int kMostRounds = 8;  // pages may be published as fast as they are copied

}  // namespace

EngineMove::EngineMove(EngineProgram& program, const std::shared_ptr<Placement>& target)
    : program_(program),
      source_(program.memory_),
      target_(std::make_shared<EngineMemory>(EngineMemory{target, program.make_setup(target->place())})),
      generation_(source_->placement->regions.generation()),
      mover_(program.context_.host.parking, source_->placement->place(), target->place(),
             program.context_.config.driver_timeout) {
  target_->setup.tuning = source_->setup.tuning.empty() ? program.tuning_file_.text : source_->setup.tuning;
}

RegionHandle EngineMove::source_region(const std::string& name) const {
  const RegionStore& regions = source_->placement->regions;
  if (regions.generation() != generation_ || !source_->loaded()) fail("its regions were loaded anew meanwhile");
  return duplicate(regions.regions().at(name));
}

Task<> EngineMove::make_regions(Phases& phases) {
  RegionHandle weights = co_await mover_.clone(source_region(kWeightsRegion));
  target_->placement->regions.put(std::move(weights));
  phases.end("copy_weights");
  co_await program_.run_loader(target_);  // which finds the weights there, and sizes the KV cache as at a start
  phases.end("make_kv");
}

std::shared_ptr<ProcessInstance> EngineMove::make_instance() {
  return std::make_shared<EngineInstance>(Instance::Role::kActive, program_, target_);
}

Task<> EngineMove::catch_up(Phases& phases) {
  const uint64_t page_bytes = program_.model_.page_bytes;
  source_region(kKvRegion);  // for its Error
  PageTransfer transfer(program_.ledger_of(*source_), program_.ledger_of(*target_));
  for (int round = 0; round < kMostRounds && transfer.survey() > 0; ++round) {
    while (true) {
      PageTransfer::Batch batch = transfer.next(kBatchPages);
      if (batch.from.empty()) break;
      std::vector<Span> spans;
      spans.reserve(batch.from.size());
      for (int32_t i = 0; i < batch.from.size(); ++i) {
        spans.push_back({batch.from.pages()[i] * page_bytes, batch.to.pages()[i] * page_bytes, page_bytes});
      }
      co_await mover_.copy(source_region(kKvRegion), duplicate(target_->placement->regions.regions().at(kKvRegion)),
                           spans);
      transfer.commit(std::move(batch));
      program_.router_.dispatcher.dispatch();  // a sequence may have been waiting for those pages
    }
  }
  transfer.survey();  // the source may have been found corrupt
  phases.end("copy_kv");
}

void EngineMove::commit() {
  source_region(kWeightsRegion);  // for its Error
  const PageLedger& ledger = *program_.ledger_of(*target_);
  if (!program_.router_.dispatcher.all_fit(ledger)) {
    fail("its KV cache there would hold {} tokens, which is too few for a running request",
         int64_t{ledger.capacity()} * ledger.page_tokens());
  }
  program_.memory_ = target_;
}

}  // namespace stoker

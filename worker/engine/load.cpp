#include "worker/engine/load.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "worker/backends/device.h"
#include "worker/engine/kv_size.h"
#include "worker/engine/setup.h"
#include "worker/model/weights.h"

namespace stoker {
namespace {

// What must fit on the device.
struct Demand {
  uint64_t weights_bytes = 0;  // 0 if they are there already
  uint64_t kv_bytes = 0;
  uint64_t instances_bytes = 0;
};

void check_memory(const EngineSetup& setup, const Demand& demand, uint64_t free_bytes) {
  const uint64_t total = demand.weights_bytes + demand.kv_bytes + demand.instances_bytes;
  if (total <= free_bytes) return;
  fail_input(
      "too little memory on {}: {} is free and {} is needed ({} of weights, {} of KV cache, {} for instances); free "
      "some, or lower kv_cache, replicas or standby",
      setup.device, format_bytes(free_bytes), format_bytes(total), format_bytes(demand.weights_bytes),
      format_bytes(demand.kv_bytes), format_bytes(demand.instances_bytes));
}

// A region that exists needs no memory, and only opening it tells. So the demand is judged after that, but before a
// byte is read or a page touched.
WorkerRegion open_if_it_fits(WorkerLibrary& worker, const EngineSetup& setup, const stoker_region_options& options,
                             const Demand& demand, uint64_t free_bytes) {
  std::optional<WorkerRegion> region;
  try {
    region = worker.open(options);
  } catch (const Error&) {
    check_memory(setup, demand, free_bytes);
    throw;
  }
  if (region->must_fill()) check_memory(setup, demand, free_bytes);
  return *region;
}

}  // namespace

void load(WorkerLibrary& worker, const EngineSetup& setup) {
  const Instant start = Clock::now();
  const Model model = read_model(setup.folder, setup.fp8, setup.fp8_kv);
  const FillFunction fill = open_weights(model);
  const std::unique_ptr<Device> device = open_device(setup.device);
  const auto page_bytes = static_cast<uint64_t>(model.architecture.kv_layout().page_bytes());

  Demand demand{
      .weights_bytes = WeightLayout(model.architecture).total_bytes,
      .kv_bytes = kv_region_bytes(setup, page_bytes, /*room_bytes=*/0),
      .instances_bytes = static_cast<uint64_t>(setup.instances) *
                         device->instance_bytes(model.architecture, backend_limits(setup), setup.decode_sms),
  };
  uint64_t free_bytes = device->free_bytes();
  if (setup.budget_bytes != 0) {
    free_bytes = std::min(free_bytes, setup.budget_bytes);
    demand.instances_bytes = 0;
  }
  stoker_region_options options{kWeightsRegion, setup.device.c_str(), demand.weights_bytes, 0, STOKER_REGION_CREATE};
  const WorkerRegion weights = open_if_it_fits(worker, setup, options, demand, free_bytes);
  if (weights.must_fill()) {
    device->upload(weights.data(), demand.weights_bytes, fill);
    worker.commit(weights);
    log_info("loaded {} of weights onto {} in {}", format_bytes(demand.weights_bytes), setup.device,
             format_duration(Clock::now() - start));
  } else {
    demand.weights_bytes = 0;
  }

  const uint64_t room_bytes = free_bytes - std::min(free_bytes, demand.weights_bytes + demand.instances_bytes);
  demand.kv_bytes = kv_region_bytes(setup, page_bytes, room_bytes);
  options = {kKvRegion, setup.device.c_str(), demand.kv_bytes, 0, STOKER_REGION_CREATE | STOKER_REGION_WRITABLE};
  const WorkerRegion kv = open_if_it_fits(worker, setup, options, demand, free_bytes);
  if (kv.must_fill()) worker.commit(kv);
  std::_Exit(0);  // the kernel frees all faster than the destructors would
}

}  // namespace stoker

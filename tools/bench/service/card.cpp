#include "tools/bench/service/card.h"

#include "base/error.h"
#include "base/install.h"
#include "base/json.h"
#include "supervisor/driver/nvml.h"
#include "supervisor/process/run_program.h"

namespace stoker::bench {

Task<uint64_t> steady_free_bytes(const Lab& lab) {
  if (!lab.subject().gpu) co_return 0;
  const Instant deadline = lab.short_deadline();
  for (uint64_t last = 0; Clock::now() < deadline;) {
    const uint64_t now = nvml::free_bytes(lab.subject().gpu->uuid);
    if (now == std::exchange(last, now)) co_return now;
    co_await sleep_for(std::chrono::milliseconds(200));
  }
  fail("the GPU's free memory keeps changing; is another program using it?");
}

Task<> wait_for_zeroing(const Lab& lab) {
  if (lab.subject().gpu) co_await sleep_for(std::chrono::seconds(1));
}

Task<CopyRates> measure_copy_rates(Lab& lab) {
  co_await lab.end_server();
  co_await steady_free_bytes(lab);
  co_await wait_for_zeroing(lab);
  const std::vector<std::string> argv{own_program("stoker-bench-kernels"), "--json", "copy"};
  RunOptions options;
  options.env["CUDA_VISIBLE_DEVICES"] = lab.subject().gpu->uuid;
  const ProgramResult result = co_await run_program(argv, lab.short_deadline(), options);
  if (!result.status.ok()) fail("stoker-bench-kernels {}: {:.300}", result.status.describe(), result.errors);
  const Json report = parse_json(result.output, "the output of stoker-bench-kernels");
  const CopyRates rates{report.at("copy_gb_per_s"), report.at("pinned_gb_per_s")};
  co_return rates;
}

}  // namespace stoker::bench

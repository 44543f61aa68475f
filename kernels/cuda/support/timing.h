#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

namespace stoker::cuda {

struct Timing {
  double median_us = 0;
  double min_us = 0;
  double max_us = 0;
};

// Times, with events, the work that `enqueue` puts on `stream`: once unmeasured, then `runs` times. Waits for it.
Timing time_on_gpu(cudaStream_t stream, int runs, const std::function<void()>& enqueue);

// The same for several kinds of work, which take turns so that a drift of the clock affects them alike.
std::vector<Timing> time_alternately(cudaStream_t stream, int kinds, int runs, const std::function<void(int)>& enqueue);

// The bandwidth of a large device-to-device copy in GB/s, counting bytes read plus bytes written.
double measure_copy_gb_per_s(cudaStream_t stream);

// That of a large copy from pinned host memory to the device.
double measure_pinned_gb_per_s(cudaStream_t stream);

}  // namespace stoker::cuda

#include "kernels/cuda/support/timing.h"

#include <algorithm>
#include <vector>

#include "base/units.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {
namespace {

double gb_per_s_to_device(const std::byte* from, size_t bytes, cudaStream_t stream) {
  const DeviceBuffer<std::byte> to(bytes);
  const Timing timing = time_on_gpu(stream, 11, [&] {
    check(cudaMemcpyAsync(to.data(), from, bytes, cudaMemcpyDefault, stream), "copy GPU memory");
  });
  return 1e-3 * static_cast<double>(bytes) / timing.median_us;
}

}  // namespace

std::vector<Timing> time_alternately(cudaStream_t stream, int kinds, int runs,
                                     const std::function<void(int)>& enqueue) {
  std::vector<Event> marks;
  for (int mark = 0; mark <= kinds * runs; ++mark) marks.emplace_back(cudaEventDefault);
  // All runs are queued before any is awaited, so that the GPU does not idle between them.
  for (int run = 0; const Event& mark : marks) {
    enqueue(run++ % kinds);
    mark.record(stream);
  }
  marks.back().wait();

  std::vector<std::vector<double>> times_us(kinds);
  for (int run = 1; run <= kinds * runs; ++run) {
    float ms = 0;
    check(cudaEventElapsedTime(&ms, marks[run - 1], marks[run]), "read a CUDA timer");
    times_us[run % kinds].push_back(1000.0 * ms);
  }
  std::vector<Timing> timings;
  for (std::vector<double>& times : times_us) {
    std::ranges::sort(times);
    timings.push_back({.median_us = times[times.size() / 2], .min_us = times.front(), .max_us = times.back()});
  }
  return timings;
}

Timing time_on_gpu(cudaStream_t stream, int runs, const std::function<void()>& enqueue) {
  return time_alternately(stream, 1, runs, [&](int) { enqueue(); }).front();
}

double measure_copy_gb_per_s(cudaStream_t stream) {
  const DeviceBuffer<std::byte> from(kGiB);
  check(cudaMemsetAsync(from.data(), 0x5a, from.bytes(), stream), "fill GPU memory");
  return 2 * gb_per_s_to_device(from.data(), from.bytes(), stream);
}

double measure_pinned_gb_per_s(cudaStream_t stream) {
  const PinnedBuffer<std::byte> from(256 * kMiB);
  std::fill_n(from.data(), from.size(), std::byte{0x5a});
  return gb_per_s_to_device(from.data(), from.bytes(), stream);
}

}  // namespace stoker::cuda

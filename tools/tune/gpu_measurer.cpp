#include "tools/tune/gpu_measurer.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/error.h"
#include "kernels/cuda/support/probes.h"
#include "supervisor/driver/nvml.h"
#include "tools/tune/watts.h"

namespace stoker::tune {
namespace {

constexpr double kMeteredUs = 450'000;  // four steps of the energy counter
constexpr double kGraphUs = 10'000;
constexpr double kMostInGraph = 1024;

// As NVML spells it.
std::string current_uuid() {
  int device = 0;
  cudaDeviceProp properties{};
  cuda::check(cudaGetDevice(&device), "find the current GPU");
  cuda::check(cudaGetDeviceProperties(&properties, device), "read the GPU's properties");
  std::string digits;
  for (const char byte : properties.uuid.bytes) digits += formatted("{:02x}", static_cast<unsigned char>(byte));
  for (const size_t place : {20, 16, 12, 8}) digits.insert(place, "-");
  return "GPU-" + digits;
}

}  // namespace

GpuMeasurer::GpuMeasurer(const Architecture& architecture, const std::byte* weights, const BackendLimits& limits)
    : activations_(cuda::Activations(nullptr, architecture, limits).bytes),
      no_slots_(cuda::to_device(std::vector<int32_t>(cuda::max_padded_rows(limits), cuda::kNoSlot))),
      projections_(architecture, {.weights = weights}, {activations_.data(), architecture, limits}),
      projector_(projections_.scratch()),
      tuner_(projector_, stream_),
      samples_(projections_.all(limits, no_slots_.data())),
      uuid_(current_uuid()) {
  try {
    nvml::energy_joules(uuid_);
  } catch (const Error& error) {
    why_no_energy_meter_ = error.what();
  }
}

std::vector<Job> GpuMeasurer::jobs(const cuda::Tuning& saved) const {
  std::vector<Job> jobs;
  for (const auto& [shape, samples] : samples_) {
    jobs.push_back({.shape = shape, .uses = static_cast<int>(samples.size())});
    if (const auto known = saved.methods.find(shape); known != saved.methods.end()) jobs.back().saved = known->second;
  }
  return jobs;
}

// All the work is queued first, since reading the meter takes long enough for the GPU to idle.
std::optional<double> GpuMeasurer::joules(const ProjectionShape& shape, const Method& method, double us) {
  const std::vector<cuda::Projection>& samples = samples_.at(shape);
  // Power depends on the data.
  cuda::fill_random(reinterpret_cast<Bf16*>(activations_.data()), activations_.size() / sizeof(Bf16), 1, stream_);
  cuda::route_at_random(samples.front(), stream_);
  const auto in_graph = static_cast<size_t>(std::min(std::ceil(kGraphUs / us), kMostInGraph));
  // As in the tuner's timing, the parts that are left for the next norm do not count.
  const cuda::Graph graph(stream_, [&] {
    for (size_t i = 0; i < in_graph; ++i) std::ignore = projector_.start(samples[i % samples.size()], method, stream_);
  });
  const auto launches = static_cast<size_t>(std::ceil(kMeteredUs / (us * in_graph)));
  const cuda::Event start(cudaEventDefault);
  const cuda::Event end(cudaEventDefault);
  start.record(stream_);
  for (size_t launch = 0; launch < launches; ++launch) graph.launch(stream_);
  end.record(stream_);

  std::vector<MeterReading> readings;
  while (true) {
    const double joules = nvml::energy_joules(uuid_);
    if (cudaEventQuery(end) != cudaErrorNotReady) break;
    readings.push_back({Clock::now(), joules});
  }
  float ms = 0;
  cuda::check(cudaEventElapsedTime(&ms, start, end), "read a CUDA timer");
  const std::optional<double> watts = mean_watts(readings);
  if (!watts) return std::nullopt;
  return *watts * ms / 1000 / static_cast<double>(launches * in_graph);
}

}  // namespace stoker::tune

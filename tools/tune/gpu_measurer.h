#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/cuda/gemm/tuner.h"
#include "tools/tune/search.h"
#include "worker/backends/cuda/projections.h"

namespace stoker::tune {

// Runs a model's projections as a worker's tuner does, on the current GPU or SmShare. The weights outlive it.
class GpuMeasurer final : public Measurer {
 public:
  GpuMeasurer(const Architecture& architecture, const std::byte* weights, const BackendLimits& limits);

  std::vector<Job> jobs(const cuda::Tuning& saved) const;

  Instant now() override { return Clock::now(); }
  std::vector<Method> first_guesses(const ProjectionShape& shape) override { return projector_.candidates(shape); }
  std::vector<cuda::LtFamily> families(const ProjectionShape& shape) override { return projector_.families(shape); }
  bool supports(const ProjectionShape& shape, const Method& method) override {
    return projector_.supports(shape, method);
  }
  std::optional<double> time_us(const ProjectionShape& shape, const Method& method) override {
    return tuner_.time_if_right_us(samples_.at(shape), method);
  }
  bool has_energy_meter() override { return why_no_energy_meter_.empty(); }
  std::optional<double> joules(const ProjectionShape& shape, const Method& method, double us) override;

  const std::string& why_no_energy_meter() const { return why_no_energy_meter_; }

 private:
  cuda::Stream stream_;
  cuda::DeviceBuffer<std::byte> activations_;
  cuda::DeviceBuffer<int32_t> no_slots_;
  cuda::Projections projections_;
  cuda::Projector projector_;
  cuda::Tuner tuner_;
  std::map<ProjectionShape, std::vector<cuda::Projection>> samples_;  // every use of the shape in a step
  std::string uuid_;
  std::string why_no_energy_meter_;
};

}  // namespace stoker::tune

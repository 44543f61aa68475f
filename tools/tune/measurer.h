#pragma once

#include <optional>
#include <vector>

#include "base/clock.h"
#include "kernels/cuda/gemm/lt_gemm.h"

namespace stoker::tune {

using cuda::Method;
using cuda::ProjectionShape;

// All that the search needs of the hardware. An Error from any call means that nothing more can be measured.
class Measurer {
 public:
  virtual ~Measurer() = default;

  virtual Instant now() = 0;

  // What a worker times at warm-up: all variants of our own kernel, and cuBLASLt's guesses.
  virtual std::vector<Method> first_guesses(const ProjectionShape& shape) = 0;
  virtual std::vector<cuda::LtFamily> families(const ProjectionShape& shape) = 0;
  // Quick: it runs nothing.
  virtual bool supports(const ProjectionShape& shape, const Method& method) = 0;

  // Of one projection. Nothing if it does not run, or its output is wrong.
  virtual std::optional<double> time_us(const ProjectionShape& shape, const Method& method) = 0;

  virtual bool has_energy_meter() = 0;
  // Of one projection that takes about `us`. It is slow, and gives nothing if the meter did not move.
  virtual std::optional<double> joules(const ProjectionShape& shape, const Method& method, double us) = 0;
};

}  // namespace stoker::tune

#pragma once

#include <cuda.h>

#include <array>
#include <memory>

#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {

// Some of a GPU's SMs, as a green context. It has the memory and the kernels of the primary context. The streams and
// events that were made in it must be destroyed before it is. One thread uses it.
class SmShare {
 public:
  // While one lives, the share is the thread's current context: new streams and graphs run on its SMs alone, and
  // current_gpu() counts only those.
  class Scope {
   public:
    // Does nothing for null.
    explicit Scope(const SmShare* share);
    Scope(Scope&&) = delete;
    ~Scope();

   private:
    const SmShare* share_;
    const SmShare* outer_;
  };

  // At least `first_sms` SMs of the current GPU, as many more as the driver rounds up to, and then all the others.
  // Throws a bad-input Error if that leaves none.
  static std::array<std::unique_ptr<SmShare>, 2> split(int first_sms);

  // That of the innermost Scope, or null.
  static const SmShare* current();

  SmShare(CUdevice device, CUdevResource sms);
  SmShare(SmShare&&) = delete;
  ~SmShare();

  const GpuInfo& gpu() const { return gpu_; }
  int all_sms() const { return all_sms_; }

 private:
  GpuInfo gpu_;
  int all_sms_;
  CUgreenCtx green_ = nullptr;
  CUcontext context_ = nullptr;
};

}  // namespace stoker::cuda

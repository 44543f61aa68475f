#include "kernels/cuda/support/sm_share.h"

#include <utility>

#include "base/error.h"

namespace stoker::cuda {
namespace {

thread_local const SmShare* current_share = nullptr;

// The driver's function of that name, looked up on first use.
#define DRIVER(name)                                                                          \
  ([] {                                                                                       \
    static const auto function = reinterpret_cast<decltype(&(name))>(driver_function(#name)); \
    return function;                                                                          \
  }())

void check_driver(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  DRIVER(cuGetErrorString)(result, &reason);
  fail("cannot {}: {} (CUDA error {})", action, reason != nullptr ? reason : "unknown", static_cast<int>(result));
}

}  // namespace

SmShare::Scope::Scope(const SmShare* share) : share_(share), outer_(current_share) {
  if (share == nullptr) return;
  check_driver(DRIVER(cuCtxPushCurrent)(share->context_), "enter a green context");
  current_share = share;
}

SmShare::Scope::~Scope() {
  if (share_ == nullptr) return;
  CUcontext left = nullptr;
  DRIVER(cuCtxPopCurrent)(&left);
  current_share = outer_;
}

std::array<std::unique_ptr<SmShare>, 2> SmShare::split(int first_sms) {
  int index = 0;
  check(cudaGetDevice(&index), "find the current GPU");
  check(cudaSetDevice(index), "open the GPU");  // so that a Scope has the primary context to return to
  CUdevice device = 0;
  check_driver(DRIVER(cuDeviceGet)(&device, index), "find the current GPU");
  CUdevResource all{};
  check_driver(DRIVER(cuDeviceGetDevResource)(device, &all, CU_DEV_RESOURCE_TYPE_SM), "list the GPU's SMs");

  CUdevResource first{};
  CUdevResource rest{};
  unsigned groups = 1;
  if (std::cmp_less(first_sms, all.sm.smCount)) {
    const CUresult result = DRIVER(cuDevSmResourceSplitByCount)(&first, &groups, &all, &rest, 0, first_sms);
    if (result != CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION) check_driver(result, "divide the GPU's SMs");
    if (result != CUDA_SUCCESS) groups = 0;
  }
  if (groups == 0 || rest.type != CU_DEV_RESOURCE_TYPE_SM || rest.sm.smCount == 0) {
    fail_input("cannot set {} SMs apart and leave some: the {} has {}, in groups of {}; lower decode_sms", first_sms,
               current_gpu().name, all.sm.smCount, all.sm.smCoscheduledAlignment);
  }
  return {std::make_unique<SmShare>(device, first), std::make_unique<SmShare>(device, rest)};
}

const SmShare* SmShare::current() { return current_share; }

SmShare::SmShare(CUdevice device, CUdevResource sms) : gpu_(current_gpu()), all_sms_(gpu_.sm_count) {
  gpu_.sm_count = static_cast<int>(sms.sm.smCount);
  CUdevResourceDesc description = nullptr;
  check_driver(DRIVER(cuDevResourceGenerateDesc)(&description, &sms, 1), "describe a share of the GPU's SMs");
  check_driver(DRIVER(cuGreenCtxCreate)(&green_, description, device, CU_GREEN_CTX_DEFAULT_STREAM),
               "create a green context");
  const CUresult result = DRIVER(cuCtxFromGreenCtx)(&context_, green_);
  if (result != CUDA_SUCCESS) DRIVER(cuGreenCtxDestroy)(green_);
  check_driver(result, "use a green context");
}

SmShare::~SmShare() { DRIVER(cuGreenCtxDestroy)(green_); }

}  // namespace stoker::cuda

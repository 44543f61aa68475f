#include "kernels/cuda/support/tensor_map.h"

#include <array>

#include "base/error.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {

CUtensorMap map_tensor(const char* what, const void* base, int element_bytes,
                       std::initializer_list<MapDimension> dimensions, L2Fetch fetch) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  constexpr size_t kMaxRank = 5;
  std::array<cuuint64_t, kMaxRank> sizes{};
  std::array<cuuint64_t, kMaxRank> strides_bytes{};
  std::array<cuuint32_t, kMaxRank> box{};
  std::array<cuuint32_t, kMaxRank> steps{};
  for (size_t i = 0; const MapDimension& dimension : dimensions) {
    sizes.at(i) = dimension.size;
    strides_bytes.at(i) = dimension.stride * element_bytes;
    box.at(i) = dimension.copied;
    steps.at(i++) = 1;
  }
  CUtensorMap map;
  const CUresult status =
      encode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
             dimensions.size(), const_cast<void*>(base), sizes.data(), &strides_bytes[1], box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             fetch == L2Fetch::k256Bytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("cannot make a tensor map of {}: driver error {}", what, static_cast<int>(status));
  return map;
}

}  // namespace stoker::cuda

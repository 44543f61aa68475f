#include "kernels/cuda/gemm/lt_gemm.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <optional>

#include "base/error.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {
namespace {

constexpr int kSuggestions = 8;

void* find_symbol(const char* name) {
  static void* const library = [] {
    // Never closed: graphs hold its kernels.
    void* handle = dlopen(formatted("libcublasLt.so.{}", CUBLAS_VER_MAJOR).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail("cannot load cuBLASLt: {}; add its folder to LD_LIBRARY_PATH", dlerror());
    return handle;
  }();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail("cannot use cuBLASLt: it has no {}", name);
  return symbol;
}

// The library's function of that name, looked up on first use.
#define LT(name)                                                                          \
  ([] {                                                                                   \
    static const auto function = reinterpret_cast<decltype(&(name))>(find_symbol(#name)); \
    return function;                                                                      \
  }())

void check_lt(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cannot {}: {}", action, LT(cublasLtGetStatusString)(status));
}

void destroy_handle(cublasLtHandle_t handle) { LT(cublasLtDestroy)(handle); }

struct Setting {
  int LtAlgorithm::* field;
  cublasLtMatmulAlgoConfigAttributes_t attribute;
  size_t bytes;  // the low bytes of the field, as every CUDA host is little-endian
};

constexpr std::array<Setting, 8> kSettings{{
    {&LtAlgorithm::tile, CUBLASLT_ALGO_CONFIG_TILE_ID, 4},
    {&LtAlgorithm::stages, CUBLASLT_ALGO_CONFIG_STAGES_ID, 4},
    {&LtAlgorithm::cluster, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2},
    {&LtAlgorithm::inner_shape, CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2},
    {&LtAlgorithm::split_k, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 4},
    {&LtAlgorithm::reduction, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4},
    {&LtAlgorithm::swizzle, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4},
    {&LtAlgorithm::custom, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4},
}};

LtAlgorithm describe(const cublasLtMatmulAlgo_t& native) {
  LtAlgorithm algorithm;
  const auto read = [&](const Setting& setting) {
    check_lt(LT(cublasLtMatmulAlgoConfigGetAttribute)(&native, setting.attribute, &(algorithm.*setting.field),
                                                      setting.bytes, nullptr),
             "read a cuBLASLt algorithm");
  };
  read({&LtAlgorithm::id, CUBLASLT_ALGO_CONFIG_ID, 4});
  for (const Setting& setting : kSettings) read(setting);
  return algorithm;
}

// cuBLASLt is column-major, so it computes the transpose: weights * transpose(input).
struct Problem {
  // Asking about algorithms in FP8 needs scales too, though any aligned address will do.
  Problem(const ProjectionShape& shape, const void* weight_scales, const void* input_scales)
      : factor_type(shape.fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF),
        output_type(shape.finish == Finish::kStoreFloat ? CUDA_R_32F : CUDA_R_16BF) {
    const auto describe_matrix = [](cublasLtMatrixLayoutOpaque_t& layout, cudaDataType type, int width, int height,
                                    int stride) {
      check_lt(LT(cublasLtMatrixLayoutInit_internal)(&layout, sizeof layout, type, width, height, stride),
               "describe a matrix");
    };
    describe_matrix(weights, factor_type, shape.inner, shape.columns, shape.inner);
    describe_matrix(input, factor_type, shape.inner, shape.rows, shape.inner);
    describe_matrix(output, output_type, shape.columns, shape.rows, output_stride(shape));
    check_lt(LT(cublasLtMatmulDescInit_internal)(&product, sizeof product, CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "describe a matrix product");
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (shape.sms != 0) set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t{shape.sms});
    if (!shape.fp8 || scales_afterwards(shape)) return;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F});
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F});
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight_scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, input_scales);
  }

  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check_lt(LT(cublasLtMatmulDescSetAttribute)(&product, attribute, static_cast<const void*>(&value), sizeof(Value)),
             "describe a matrix product");
  }

  cublasStatus_t start(cublasLtHandle_t handle, int id, cublasLtMatmulAlgo_t& native) const {
    return LT(cublasLtMatmulAlgoInit)(handle, CUBLAS_COMPUTE_32F, CUDA_R_32F, factor_type, factor_type, output_type,
                                      output_type, id, &native);
  }

  // Nothing if the library knows no such algorithm.
  std::optional<cublasLtMatmulAlgo_t> build(cublasLtHandle_t handle, const LtAlgorithm& algorithm) const {
    cublasLtMatmulAlgo_t native{};
    cublasStatus_t status = start(handle, algorithm.id, native);
    for (const Setting& setting : kSettings) {
      if (status != CUBLAS_STATUS_SUCCESS) break;
      status = LT(cublasLtMatmulAlgoConfigSetAttribute)(&native, setting.attribute, &(algorithm.*setting.field),
                                                        setting.bytes);
    }
    return status == CUBLAS_STATUS_SUCCESS ? std::optional(native) : std::nullopt;
  }

  cudaDataType factor_type;
  cudaDataType output_type;
  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t weights{};
  cublasLtMatrixLayoutOpaque_t input{};
  cublasLtMatrixLayoutOpaque_t output{};
};

// A capability's values: none if the library does not tell, and one unless it is a list.
std::vector<int> capability(const cublasLtMatmulAlgo_t& native, cublasLtMatmulAlgoCapAttributes_t attribute) {
  size_t bytes = 0;
  const auto read = [&](int* into) {
    return LT(cublasLtMatmulAlgoCapGetAttribute)(&native, attribute, into, bytes, &bytes) == CUBLAS_STATUS_SUCCESS;
  };
  if (!read(nullptr) || bytes == 0) return {};
  std::vector<int> values(bytes / sizeof(int));
  return read(values.data()) ? values : std::vector<int>();
}

LtFamily describe_family(int id, const cublasLtMatmulAlgo_t& native) {
  const auto number = [&](cublasLtMatmulAlgoCapAttributes_t attribute) {
    const std::vector<int> values = capability(native, attribute);
    return values.empty() ? 0 : values.front();
  };
  static_assert(LtFamily::kOrderedReduction == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  LtFamily family{.id = id,
                  .tiles = capability(native, CUBLASLT_ALGO_CAP_TILE_IDS),
                  .stages = capability(native, CUBLASLT_ALGO_CAP_STAGES_IDS),
                  .splits = number(CUBLASLT_ALGO_CAP_SPLITK_SUPPORT) != 0 &&
                            (number(CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK) & LtFamily::kOrderedReduction) != 0,
                  .swizzles = number(CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT) == 1,
                  .max_custom = number(CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX)};
  // The library has no capability for clusters. These have up to 8 blocks, which every GPU with clusters can place.
  if (current_gpu().compute_capability >= 90) {
    family.clusters = {CUBLASLT_CLUSTER_SHAPE_1x1x1, CUBLASLT_CLUSTER_SHAPE_2x1x1, CUBLASLT_CLUSTER_SHAPE_1x2x1,
                       CUBLASLT_CLUSTER_SHAPE_4x1x1, CUBLASLT_CLUSTER_SHAPE_2x2x1, CUBLASLT_CLUSTER_SHAPE_1x4x1,
                       CUBLASLT_CLUSTER_SHAPE_4x2x1, CUBLASLT_CLUSTER_SHAPE_2x4x1, CUBLASLT_CLUSTER_SHAPE_8x1x1};
  }
  return family;
}

}  // namespace

struct LtGemm::State {
  Problem to_ask_about(const ProjectionShape& shape) const { return {shape, workspace.data(), workspace.data()}; }

  Owned<cublasLtHandle_t, destroy_handle> handle;
  DeviceBuffer<std::byte> workspace{kWorkspaceBytes};
};

LtGemm::LtGemm() : state_(std::make_unique<State>()) {
  cublasLtHandle_t handle = nullptr;
  check_lt(LT(cublasLtCreate)(&handle), "start cuBLASLt");
  state_->handle.reset(handle);
}

LtGemm::~LtGemm() = default;

size_t LtGemm::library_version() { return LT(cublasLtGetVersion)(); }

std::vector<LtAlgorithm> LtGemm::suggest(const ProjectionShape& shape) const {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check_lt(LT(cublasLtMatmulPreferenceInit_internal)(&preference, sizeof preference), "ask cuBLASLt for algorithms");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_lt(LT(cublasLtMatmulPreferenceSetAttribute)(&preference, attribute, &value, sizeof value),
             "ask cuBLASLt for algorithms");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // A split product is summed in float and in a fixed order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

  Problem problem = state_->to_ask_about(shape);
  std::array<cublasLtMatmulHeuristicResult_t, kSuggestions> results{};
  int count = 0;
  const cublasStatus_t status = LT(cublasLtMatmulAlgoGetHeuristic)(
      state_->handle.get(), &problem.product, &problem.weights, &problem.input, &problem.output, &problem.output,
      &preference, kSuggestions, results.data(), &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check_lt(status, "ask cuBLASLt for algorithms");
  std::vector<LtAlgorithm> algorithms(count);
  for (int i = 0; i < count; ++i) algorithms[i] = describe(results[i].algo);
  return algorithms;
}

std::vector<LtFamily> LtGemm::families(const ProjectionShape& shape) const {
  const Problem problem = state_->to_ask_about(shape);
  std::array<int, 128> ids{};
  int count = 0;
  check_lt(LT(cublasLtMatmulAlgoGetIds)(state_->handle.get(), CUBLAS_COMPUTE_32F, CUDA_R_32F, problem.factor_type,
                                        problem.factor_type, problem.output_type, problem.output_type, ids.size(),
                                        ids.data(), &count),
           "list cuBLASLt's algorithms");
  std::vector<LtFamily> families;
  for (const int id : std::span(ids).first(count)) {
    cublasLtMatmulAlgo_t native{};
    if (problem.start(state_->handle.get(), id, native) == CUBLAS_STATUS_SUCCESS) {
      families.push_back(describe_family(id, native));
    }
  }
  return families;
}

bool LtGemm::supports(const ProjectionShape& shape, const LtAlgorithm& algorithm) const {
  Problem problem = state_->to_ask_about(shape);
  const auto native = problem.build(state_->handle.get(), algorithm);
  cublasLtMatmulHeuristicResult_t result{};
  return native &&
         LT(cublasLtMatmulAlgoCheck)(state_->handle.get(), &problem.product, &problem.weights, &problem.input,
                                     &problem.output, &problem.output, &*native, &result) == CUBLAS_STATUS_SUCCESS &&
         result.workspaceSize <= kWorkspaceBytes;
}

void LtGemm::multiply(const Projection& projection, const LtAlgorithm& algorithm, cudaStream_t stream) const {
  Problem problem(projection.shape, projection.fp8_weights.scales, projection.fp8_input.scales);
  const auto native = problem.build(state_->handle.get(), algorithm);
  if (!native) fail("cannot multiply matrices: cuBLASLt has no such algorithm");
  const float one = 1;
  const float kept = projection.shape.finish == Finish::kAdd ? 1 : 0;
  check_lt(LT(cublasLtMatmul)(state_->handle.get(), &problem.product, &one, projection.weight_values(),
                              &problem.weights, projection.input_values(), &problem.input, &kept, projection.output,
                              &problem.output, projection.output, &problem.output, &*native, state_->workspace.data(),
                              kWorkspaceBytes, stream),
           "multiply matrices");
}

}  // namespace stoker::cuda

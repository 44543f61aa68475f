if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_cuda_support
  SOURCES launch_config.cpp probes.cu runtime.cpp sm_share.cpp tensor_map.cpp timing.cpp
  PUBLIC stoker_kernels_common CUDA::cudart_static)
# Kernels call the constexpr functions of kernels/common.
target_compile_options(stoker_cuda_support PUBLIC $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

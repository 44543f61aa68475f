add_subdirectory(attention)

if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(ampere_kernel SOURCES ampere_kernel.cu PUBLIC stoker_cuda_support)
set_target_properties(ampere_kernel PROPERTIES CUDA_ARCHITECTURES 80-virtual)

stoker_test(cuda_kernels_test LABELS gpu
  SOURCES experts_test.cpp launch_test.cpp projection_test.cpp sampler_test.cpp sm_ids.cu sm_share_test.cpp
          tuner_test.cpp
  LINK ampere_kernel stoker_cuda_gemm stoker_cuda_sampling stoker_quantize stoker_reference)
stoker_test(tuning_test SOURCES tuning_test.cpp LINK stoker_cuda_gemm)

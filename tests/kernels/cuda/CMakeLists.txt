add_subdirectory(attention)

if(NOT STOKER_CUDA)
  return()
endif()

stoker_test(cuda_kernels_test LABELS gpu SOURCES projection_test.cpp sampler_test.cpp sm_ids.cu sm_share_test.cpp
  LINK stoker_cuda_gemm stoker_cuda_sampling stoker_quantize stoker_reference)
stoker_test(tuning_test SOURCES tuning_test.cpp LINK stoker_cuda_gemm)

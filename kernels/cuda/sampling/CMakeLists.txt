if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_cuda_sampling SOURCES sampler.cu PUBLIC stoker_cuda_support)

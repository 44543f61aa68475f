if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_cuda_elementwise SOURCES elementwise.cu norm.cu routing.cu PUBLIC stoker_cuda_support)

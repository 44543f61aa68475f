if(NOT STOKER_CUDA)
  return()
endif()

stoker_test(cuda_backend_test LABELS gpu SOURCES backend_test.cpp LINK stoker_cuda_backend)

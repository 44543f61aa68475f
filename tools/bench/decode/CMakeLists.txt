stoker_library(stoker_token_gaps SOURCES token_gaps.cpp PUBLIC stoker_engine)

if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_workload SOURCES workload.cpp PUBLIC stoker_cuda_backend stoker_token_gaps)
stoker_program(stoker-bench-decode SOURCES main.cpp LINK stoker_gpu_command stoker_workload)
# Optimising the argument parser would double the time to compile, for nothing.
target_compile_options(stoker-bench-decode PRIVATE -O0)

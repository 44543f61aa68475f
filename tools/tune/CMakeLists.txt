if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_tune_search
  SOURCES breeder.cpp front.cpp report.cpp search.cpp watts.cpp
  PUBLIC stoker_cuda_gemm)
stoker_program(stoker-tune
  SOURCES gpu_measurer.cpp main.cpp
  LINK stoker_config stoker_cuda_backend stoker_gpu_command stoker_nvml stoker_process stoker_records stoker_tune_search)
# The time goes to the GPU.
target_compile_options(stoker_tune_search PRIVATE -O0)
target_compile_options(stoker-tune PRIVATE -O0)

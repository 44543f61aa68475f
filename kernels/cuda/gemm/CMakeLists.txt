if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_cuda_gemm
  SOURCES grouped_gemm.cpp grouped_portable.cu large_gemm.cpp lt_gemm.cpp medium_gemm.cpp projector.cpp skinny_gemm.cu
          tuner.cpp tuning.cpp
  PUBLIC stoker_cuda_elementwise
  PRIVATE dep::toml)
stoker_hopper_kernels(stoker_hopper_gemm FOR stoker_cuda_gemm SOURCES grouped_hopper.cu large_kernel.cu medium_kernel.cu)

# cuBLASLt is loaded on first use, from the toolkit that built this or from the usual place on another host.
get_filename_component(cublas_folder ${CUDA_cublasLt_LIBRARY} DIRECTORY)
target_link_options(stoker_cuda_gemm INTERFACE "LINKER:-rpath,${cublas_folder}:/usr/local/cuda/lib64")

# A tuning file is stale once a kernel that it chooses variants of has changed.
set(source_hash)
foreach(source hopper.cuh grouped_kernel.cuh grouped_portable.cu grouped_hopper.cu
    skinny_gemm.cu skinny_ring.cuh skinny_inputs.cuh skinny_finish.cuh
    medium_job.h medium_kernel.cu medium_ring.cuh medium_mma.cuh medium_finish.cuh
    large_job.h large_kernel.cu large_finish.cuh)
  file(READ ${source} text)
  string(SHA256 source_hash "${source_hash}${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
endforeach()
string(SUBSTRING ${source_hash} 0 12 source_hash)
set_property(SOURCE tuner.cpp PROPERTY COMPILE_DEFINITIONS
  STOKER_KERNEL_BUILD="${source_hash}-nvcc${CMAKE_CUDA_COMPILER_VERSION}${STOKER_CONTROLS_KEY}")

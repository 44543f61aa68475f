if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_cuda_gemm
  SOURCES grouped_gemm.cpp grouped_portable.cu large_gemm.cpp lt_gemm.cpp medium_gemm.cpp projector.cpp skinny_gemm.cu
          tuner.cpp tuning.cpp
  PUBLIC stoker_cuda_elementwise
  PRIVATE dep::toml)
stoker_hopper_kernels(stoker_hopper_gemm FOR stoker_cuda_gemm SOURCES grouped_hopper.cu large_kernel.cu medium_kernel.cu)

# CUDA Tile C++ needs a newer nvcc than the rest, so its kernel is compiled apart and embedded.
find_program(STOKER_TILE_NVCC nvcc PATHS ${PROJECT_SOURCE_DIR}/.deps/cuda-tile/nvidia/cu13/bin NO_DEFAULT_PATH
             DOC "An nvcc of 13.3 or later, with tileiras beside it")
target_compile_definitions(stoker_cuda_gemm PRIVATE STOKER_TILE=$<BOOL:${STOKER_TILE_NVCC}>)
if(STOKER_TILE_NVCC)
  set(cubin ${CMAKE_CURRENT_BINARY_DIR}/grouped_tile.cubin)
  add_custom_command(OUTPUT ${cubin} DEPENDS grouped_tile.cu grouped_tile.h VERBATIM
    COMMAND ${STOKER_TILE_NVCC} -std=c++20 -DNDEBUG --enable-tile --tilecubin -arch=sm_90 -o ${cubin}
            -I${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/grouped_tile.cu)
  target_sources(stoker_cuda_gemm PRIVATE grouped_tile_launch.cpp)
  set_source_files_properties(grouped_tile_launch.cpp PROPERTIES
    OBJECT_DEPENDS ${cubin} COMPILE_DEFINITIONS STOKER_TILE_CUBIN="${cubin}")
endif()

# cuBLASLt is loaded on first use, from the toolkit that built this or from the usual place on another host.
get_filename_component(cublas_folder ${CUDA_cublasLt_LIBRARY} DIRECTORY)
target_link_options(stoker_cuda_gemm INTERFACE "LINKER:-rpath,${cublas_folder}:/usr/local/cuda/lib64")

# A tuning file is stale once a kernel that it chooses variants of has changed.
set(source_hash)
foreach(source hopper.cuh grouped_kernel.cuh grouped_portable.cu grouped_hopper.cu grouped_tile.cu grouped_tile.h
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

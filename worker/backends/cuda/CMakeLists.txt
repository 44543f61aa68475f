if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_cuda_backend
  SOURCES activations.cpp cuda_backend.cpp cuda_device.cpp decoder.cpp lane.cpp projections.cpp scratch.cpp
          step.cpp upload.cpp
  PUBLIC stoker_attention stoker_backend stoker_cuda_gemm stoker_cuda_sampling stoker_ipc)

add_library(stoker-cuda MODULE module.cpp)
target_link_libraries(stoker-cuda PRIVATE stoker_cuda_backend)
target_link_options(stoker-cuda PRIVATE "LINKER:--no-undefined,--exclude-libs,ALL")
set_target_properties(stoker-cuda PROPERTIES PREFIX "")
install(TARGETS stoker-cuda LIBRARY DESTINATION ${STOKER_LIBEXEC})

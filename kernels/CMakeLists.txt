if(STOKER_CUDA)
  find_path(cutlass_INCLUDE cute/arch/mma_sm90_gmma.hpp
    HINTS ${PROJECT_SOURCE_DIR}/.deps/cutlass/cutlass_library/source/include)
  if(NOT cutlass_INCLUDE)
    message(STATUS "No CUTLASS headers found (tools/get-cutlass fetches them): building the portable kernels alone")
  endif()
endif()

# stoker_hopper_kernels(NAME FOR target SOURCES file... LINK target...) builds kernels for sm_90a on CUTLASS's headers,
# if there are any. In `target`, STOKER_CUTLASS tells whether it did.
function(stoker_hopper_kernels name)
  cmake_parse_arguments(arg "" "FOR" "SOURCES;LINK" ${ARGN})
  target_compile_definitions(${arg_FOR} PRIVATE STOKER_CUTLASS=$<BOOL:${cutlass_INCLUDE}>)
  if(NOT cutlass_INCLUDE)
    return()
  endif()
  stoker_library(${name} SOURCES ${arg_SOURCES} PUBLIC stoker_cuda_support ${arg_LINK})
  target_include_directories(${name} SYSTEM PRIVATE ${cutlass_INCLUDE})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(${arg_FOR} PRIVATE ${name})
endfunction()

stoker_add_subfolders()

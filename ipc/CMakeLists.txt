stoker_library(stoker_ipc
  SOURCES channel.cpp cuda_driver.cpp lifeline.cpp region.cpp region_gpu.cpp region_host.cpp slab_call.cpp
  PUBLIC stoker_base)

# It is linked into the preloaded library too.
add_library(stoker_moves STATIC moves.c)
target_include_directories(stoker_moves PUBLIC $<TARGET_PROPERTY:stoker_ipc,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(stoker_moves PRIVATE _GNU_SOURCE)
target_compile_options(stoker_moves PRIVATE -Wall -Wextra)
set_target_properties(stoker_moves PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)

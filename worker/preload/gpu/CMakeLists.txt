# It is loaded into any program, so it carries its own C++ runtime, and exports nothing but what it intercepts.
add_library(stoker-slabs MODULE gate.cpp interception.cpp legacy_ipc.cpp shared_memory.cpp virtual_memory.cpp slab_heap.cpp slab_thread.cpp)
stoker_expose_folder(stoker-slabs PRIVATE)
stoker_precompile(stoker-slabs)
target_link_libraries(stoker-slabs PRIVATE stoker_ipc)
target_link_options(stoker-slabs PRIVATE -static-libstdc++ -static-libgcc LINKER:--no-undefined,--gc-sections,--wrap=dlsym
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(stoker-slabs PROPERTIES PREFIX "")
install(TARGETS stoker-slabs LIBRARY DESTINATION ${STOKER_LIBEXEC})

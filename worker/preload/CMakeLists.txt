# It is loaded into any program, so it is C, and needs nothing but the C library.
add_library(stoker-preload MODULE addresses.c imports.c node.c paths.c reseed.c)
target_link_libraries(stoker-preload PRIVATE stoker_moves)
target_compile_definitions(stoker-preload PRIVATE _GNU_SOURCE RESEED_PY="${CMAKE_CURRENT_SOURCE_DIR}/reseed.py"
  RESEED_CJS="${CMAKE_CURRENT_SOURCE_DIR}/reseed.cjs")
target_compile_options(stoker-preload PRIVATE -Wall -Wextra)
# The C library's headers promise that no path is null, but its functions survive one, and so must their stand-ins.
target_compile_options(stoker-preload PRIVATE -fno-delete-null-pointer-checks -Wno-nonnull-compare)
target_link_options(stoker-preload PRIVATE -fno-sanitize=all)
set_source_files_properties(reseed.c PROPERTIES OBJECT_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/reseed.py)
set_source_files_properties(node.c PROPERTIES OBJECT_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/reseed.cjs)
set_target_properties(stoker-preload PROPERTIES PREFIX "")
install(TARGETS stoker-preload LIBRARY DESTINATION ${STOKER_LIBEXEC})
stoker_add_subfolders()

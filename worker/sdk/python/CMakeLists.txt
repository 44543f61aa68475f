# Assembles the package under the build's python/ folder, for use through PYTHONPATH. pip builds wheel/ instead.
set(package ${PROJECT_BINARY_DIR}/python/stoker)
file(GLOB modules CONFIGURE_DEPENDS stoker/*.py stoker/py.typed)
add_custom_target(stoker_python ALL
  COMMAND ${CMAKE_COMMAND} -E make_directory ${package}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${modules} $<TARGET_FILE:stoker_shared> ${package}
  DEPENDS stoker_shared)

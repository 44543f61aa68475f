# For developers: built on request, and not installed.
add_executable(bench-inputs EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(bench-inputs PRIVATE stoker_snapshot)
set_target_properties(bench-inputs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

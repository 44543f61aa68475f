# For developers: built on request, and not installed.
add_executable(bench-proxy EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(bench-proxy PRIVATE stoker_http)
set_target_properties(bench-proxy PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

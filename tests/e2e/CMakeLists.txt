add_library(saboteur MODULE saboteur.cpp)
set_target_properties(saboteur PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
# It is loaded into every process of a test, and CRIU can dump none that is instrumented.
target_compile_options(saboteur PRIVATE -fno-sanitize=all)
target_link_options(saboteur PRIVATE -fno-sanitize=all LINKER:--as-needed)

add_executable(static-notebook notebooks/static.c)
add_executable(static-caller static_caller.c)
foreach(program static-notebook static-caller)
  target_link_options(${program} PRIVATE -static -fno-sanitize=all)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endforeach()

add_library(last-draw MODULE last_draw.c)
set_target_properties(last-draw PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_compile_definitions(last-draw PRIVATE _GNU_SOURCE)
target_compile_options(last-draw PRIVATE -fno-sanitize=all)
target_link_options(last-draw PRIVATE -fno-sanitize=all)

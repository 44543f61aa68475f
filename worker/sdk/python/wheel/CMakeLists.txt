# What pip builds: libstoker.so alone, from a C++20 compiler and fmt's headers, which pip also brings.
cmake_minimum_required(VERSION 3.25)
project(stoker_wheel LANGUAGES C CXX)

get_filename_component(root ../../../.. ABSOLUTE)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_path(fmt_INCLUDE fmt/core.h PATH_SUFFIXES cmeel.prefix/include REQUIRED)

# The main build's version needs all of the project's dependencies.
function(stoker_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# The part of base/ that the library uses. The rest has further dependencies.
set(base_sources error.cpp fd.cpp file.cpp format.cpp mapping.cpp text.cpp units.cpp)
list(TRANSFORM base_sources PREPEND ${root}/base/)
stoker_library(stoker_base SOURCES ${base_sources} PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(stoker_base PUBLIC ${root})
target_include_directories(stoker_base SYSTEM PUBLIC ${fmt_INCLUDE})
target_compile_definitions(stoker_base PUBLIC FMT_HEADER_ONLY=1)

add_subdirectory(${root}/ipc ipc EXCLUDE_FROM_ALL)
add_subdirectory(${root}/worker/sdk/c sdk)
install(TARGETS stoker_shared LIBRARY DESTINATION stoker COMPONENT wheel)

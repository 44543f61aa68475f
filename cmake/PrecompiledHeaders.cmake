# Most of the time that a file takes to compile goes into parsing the standard library and nlohmann/json, and into
# instantiating the same templates as its neighbours. So those headers are precompiled, and a target's files are compiled
# several at a time: the names in their anonymous namespaces must differ.

# Defines the target that holds a precompiled header. Only files with the same options can use it.
function(stoker_header_set name)
  cmake_parse_arguments(arg "" "" "HEADERS;OPTIONS;LINK" ${ARGN})
  set(source ${PROJECT_BINARY_DIR}/${name}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE dep::fmt dep::json ${arg_LINK})
  target_compile_options(${name} PRIVATE ${arg_OPTIONS})
  set(headers
    algorithm array atomic charconv chrono cmath coroutine cstring deque filesystem functional future list map memory
    optional set span string thread unordered_map unordered_set variant vector fmt/core.h nlohmann/json.hpp
    ${arg_HEADERS})
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  target_precompile_headers(${name} PRIVATE ${headers})
endfunction()

# Called at the end of the target's folder, when its options are known.
function(stoker_choose_header_set target)
  get_target_property(options ${target} COMPILE_OPTIONS)
  get_target_property(libraries ${target} LINK_LIBRARIES)
  if(GTest::gtest_main IN_LIST libraries)
    set(set stoker_gtest_headers)
  elseif(options MATCHES "-O0")
    set(set stoker_unoptimised_headers)
  else()
    set(set stoker_headers)
  endif()
  target_precompile_headers(${target} REUSE_FROM ${set})
endfunction()

function(stoker_batch_sources target)
  get_target_property(sources ${target} SOURCES)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12
    UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  # GCC takes the files of a batch for headers.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fPIC>)  # programs would have -fPIE
  foreach(source ${sources})
    get_source_file_property(own_options ${source} COMPILE_OPTIONS)
    if(own_options OR NOT source MATCHES "\\.cpp$")
      set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

function(stoker_precompile target)
  if(STOKER_PCH)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL stoker_choose_header_set ${target})")
  endif()
  if(STOKER_PCH OR STOKER_BATCHES)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL stoker_batch_sources ${target})")
  endif()
endfunction()

if(STOKER_PCH)
  stoker_header_set(stoker_headers)
  stoker_header_set(stoker_unoptimised_headers OPTIONS -O0)
endif()

cmake_minimum_required(VERSION 3.25)
project(stoker VERSION 0.1.0 DESCRIPTION "A supervisor that keeps GPU inference processes warm" LANGUAGES C CXX)

option(STOKER_CUDA "Build the CUDA back end if a CUDA toolkit is found" ON)
option(STOKER_TESTS "Build the tests" ON)
option(STOKER_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(STOKER_FUZZ "Build tests/fuzz for libFuzzer, with the sanitizers; needs clang" OFF)
option(STOKER_BATCHES "Compile files in batches, without precompiled headers" OFF)
option(STOKER_PCH "Precompile common headers and compile files in batches, which clang-tidy and clangd cannot follow" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Toolchain)
include(Dependencies)
include(Targets)

foreach(folder base config ipc kernels worker supervisor cli tools packaging)
  add_subdirectory(${folder})
endforeach()

if(STOKER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(Packaging)

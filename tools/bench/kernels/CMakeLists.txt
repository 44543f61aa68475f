if(NOT STOKER_CUDA)
  return()
endif()

stoker_program(stoker-bench-kernels
  SOURCES attention_cases.cpp gemm_cases.cpp main.cpp measure.cpp report.cpp step_cases.cpp
  LINK stoker_gpu_command stoker_process stoker_reference stoker_workload)
# Optimising the argument parser and the report would double the time to compile, for nothing.
set_source_files_properties(main.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0)

configure_file(peers.py ${PROJECT_BINARY_DIR}/${STOKER_LIBEXEC}/peers.py COPYONLY)
install(FILES peers.py DESTINATION ${STOKER_LIBEXEC})

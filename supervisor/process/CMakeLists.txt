stoker_library(stoker_procfs SOURCES account.cpp exit_status.cpp namespaces.cpp procfs.cpp PUBLIC stoker_base)
stoker_program(stoker-init SOURCES init_main.cpp LINK stoker_procfs stoker_ipc)

stoker_library(stoker_process
  SOURCES init_process.cpp remote_calls.cpp run_program.cpp sandbox.cpp
  PUBLIC stoker_async stoker_procfs)
add_dependencies(stoker_process stoker-init)

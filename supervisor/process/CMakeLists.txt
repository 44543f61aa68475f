stoker_library(stoker_procfs SOURCES account.cpp exit_status.cpp namespaces.cpp procfs.cpp PUBLIC stoker_ipc)
stoker_program(stoker-init SOURCES access_watcher.cpp init_main.cpp LINK stoker_procfs)

stoker_library(stoker_process
  SOURCES init_process.cpp remote_calls.cpp run_program.cpp sandbox.cpp write_watcher.cpp
  PUBLIC stoker_async stoker_procfs)
add_dependencies(stoker_process stoker-init stoker-preload)

stoker_library(stoker_procfs SOURCES account.cpp exit_status.cpp namespaces.cpp procfs.cpp PUBLIC stoker_ipc)
stoker_library(stoker_interception
  SOURCES access_watcher.cpp addresses.cpp call_notes.cpp held_calls.cpp redirection.cpp relay.cpp remote_calls.cpp
          rename_by_copy.cpp services.cpp
  PUBLIC stoker_procfs PRIVATE stoker_moves)
stoker_program(stoker-init SOURCES init_main.cpp LINK stoker_interception)

stoker_library(stoker_process
  SOURCES init_process.cpp run_program.cpp sandbox.cpp write_watcher.cpp
  PUBLIC stoker_async stoker_interception)
add_dependencies(stoker_process stoker-init stoker-preload)

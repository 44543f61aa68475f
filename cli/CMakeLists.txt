stoker_program(stoker DESTINATION bin
  SOURCES check.cpp commands.cpp delegate.cpp main.cpp screen.cpp serve_flags.cpp status_view.cpp stopwatch.cpp
          tail.cpp trials.cpp
  LINK stoker_command_program stoker_daemon stoker_snapshot_cli dep::cli11)
stoker_program(stoker-probe SOURCES probe_main.cpp LINK stoker_procfs stoker_ipc)
add_dependencies(stoker stoker-probe)

# Nothing here runs for long enough to repay the time that optimising it takes.
target_compile_options(stoker PRIVATE -O0)
target_compile_options(stoker-probe PRIVATE -O0)

stoker_add_subfolders()

stoker_library(stoker_command_program
  SOURCES command_instance.cpp command_program.cpp command_router.cpp hang_watch.cpp llama_journal.cpp
          plugins.cpp port.cpp program_files.cpp ranks.cpp
  PUBLIC stoker_process_instance)

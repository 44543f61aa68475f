stoker_library(stoker_command_runtime
  SOURCES command_instance.cpp command_runtime.cpp inheritance.cpp port.cpp program_files.cpp
  PUBLIC stoker_instance)

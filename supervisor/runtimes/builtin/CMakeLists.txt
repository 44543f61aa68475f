stoker_library(stoker_engine_runtime
  SOURCES engine_instance.cpp engine_move.cpp engine_runtime.cpp inheritance.cpp serve.cpp
  PUBLIC stoker_instance stoker_journal)

stoker_library(stoker_engine_program
  SOURCES engine_instance.cpp engine_move.cpp engine_program.cpp engine_router.cpp
  PUBLIC stoker_journal stoker_process_instance)

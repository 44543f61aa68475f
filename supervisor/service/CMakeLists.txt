stoker_library(stoker_service
  SOURCES inheritance.cpp launcher.cpp migration.cpp parking.cpp routes.cpp snapshot_keeper.cpp status.cpp upkeep.cpp worker.cpp
  PUBLIC stoker_instance
  PRIVATE stoker_command_runtime stoker_engine_runtime)

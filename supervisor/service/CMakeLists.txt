# The controller and its operations, which act only through version.h.
stoker_library(stoker_controller
  SOURCES attempt.cpp commands.cpp controller.cpp decide.cpp service.cpp state.cpp
          ops/end.cpp ops/migrate.cpp ops/park.cpp ops/recover.cpp ops/roll_out.cpp ops/snapshot.cpp
  PUBLIC stoker_instance stoker_policy)

stoker_library(stoker_service
  SOURCES device_memory.cpp input_tracker.cpp launcher.cpp moves.cpp region_keeper.cpp routes.cpp snapshot_keeper.cpp
          status.cpp worker.cpp
  PUBLIC stoker_controller stoker_process_instance
  PRIVATE stoker_command_program stoker_engine_program)

stoker_library(stoker_snapshot_cli
  SOURCES report.cpp snapshot_cli.cpp transfer.cpp
  PUBLIC stoker_snapshot_store
  PRIVATE stoker_snapshot)

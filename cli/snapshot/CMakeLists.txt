stoker_library(stoker_archive SOURCES archive.cpp tar.cpp PUBLIC stoker_snapshot_store PRIVATE dep::zstd)

stoker_library(stoker_snapshot_cli
  SOURCES report.cpp snapshot_cli.cpp transfer.cpp
  PUBLIC stoker_archive
  PRIVATE stoker_snapshot)

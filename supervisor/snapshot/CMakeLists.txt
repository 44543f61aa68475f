# The store alone is enough for the commands that need no supervisor.
stoker_library(stoker_snapshot_store
  SOURCES checksum.cpp dependencies.cpp folders.cpp manifest.cpp retention.cpp saved_regions.cpp staleness.cpp stamps.cpp
          store.cpp warm_up_lock.cpp
  PUBLIC stoker_ipc stoker_procfs)

stoker_library(stoker_snapshot
  SOURCES criu.cpp criu_image.cpp dump.cpp forked.cpp inputs.cpp memory_extract.cpp memory_fill.cpp
          rebind.cpp reseed.cpp restore.cpp shared_files.cpp
  PUBLIC stoker_process stoker_snapshot_store)

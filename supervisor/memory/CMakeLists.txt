stoker_library(stoker_memory
  SOURCES device_budget.cpp park_store.cpp parked_regions.cpp place.cpp region_mover.cpp region_store.cpp slabs.cpp
  PUBLIC stoker_driver stoker_policy)

stoker_library(stoker_base
  SOURCES background.cpp error.cpp fd.cpp file.cpp format.cpp hash.cpp host_memory.cpp install.cpp json.cpp
          json_node.cpp log.cpp log_writer.cpp mapping.cpp parallel.cpp text.cpp units.cpp
  PUBLIC dep::fmt dep::json Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE dep::xxhash)
set_property(SOURCE install.cpp PROPERTY COMPILE_DEFINITIONS STOKER_VERSION="${PROJECT_VERSION}")

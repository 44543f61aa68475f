stoker_library(stoker_daemon
  SOURCES control.cpp reload.cpp run.cpp succession.cpp supervisor.cpp systemd.cpp
  PUBLIC stoker_gateway)

stoker_library(stoker_gateway SOURCES front_door.cpp metrics.cpp PUBLIC stoker_service PRIVATE stoker_daemon)

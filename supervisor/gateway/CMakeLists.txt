# Apart from the rest, so that its tests and fuzzer need no workers.
stoker_library(stoker_model_field SOURCES model_field.cpp PUBLIC stoker_http PRIVATE dep::rapidjson)
stoker_library(stoker_gateway
  SOURCES access.cpp endpoints.cpp front_door.cpp incidents.cpp metrics.cpp polls.cpp store_size.cpp
          traffic.cpp worker_finder.cpp
  PUBLIC stoker_service
  PRIVATE stoker_model_field)

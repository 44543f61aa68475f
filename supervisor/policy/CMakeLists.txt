stoker_library(stoker_policy SOURCES remap.cpp routes.cpp swap.cpp PUBLIC stoker_config)

stoker_library(stoker_policy SOURCES gpu_choice.cpp remap.cpp routes.cpp swap.cpp PUBLIC stoker_config)

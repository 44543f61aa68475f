stoker_library(stoker_config
  SOURCES command.cpp config.cpp engines.cpp env_file.cpp keys.cpp requests.cpp setting.cpp toml.cpp values.cpp worker.cpp
  PUBLIC stoker_base
  PRIVATE dep::toml)
# A config is read once, so its code is not worth optimising.
target_compile_options(stoker_config PRIVATE -O0)

stoker_library(stoker_backend
  SOURCES background_submit.cpp check_step.cpp cpu_backend.cpp cpu_decoder.cpp device.cpp
  PUBLIC stoker_model stoker_kernels_cpu)

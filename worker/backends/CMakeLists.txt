stoker_library(stoker_backend
  SOURCES background_submit.cpp check_step.cpp cpu/cpu_backend.cpp cpu/cpu_decoder.cpp device.cpp
  PUBLIC stoker_model stoker_kernels_cpu)

stoker_add_subfolders()

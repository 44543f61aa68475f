stoker_library(stoker_nvml SOURCES nvml.cpp PUBLIC stoker_base PRIVATE ${CMAKE_DL_LIBS})
stoker_program(stoker-driver SOURCES helper_main.cpp LINK stoker_ipc stoker_nvml)
stoker_library(stoker_gpu_mover SOURCES gpu_mover.cpp PUBLIC stoker_ipc)
stoker_program(stoker-copier SOURCES copier_main.cpp LINK stoker_gpu_mover)

stoker_library(stoker_driver
  SOURCES copier.cpp driver.cpp hazards.cpp helper.cpp resident.cpp
  PUBLIC stoker_async
  PRIVATE stoker_procfs)
add_dependencies(stoker_driver stoker-driver stoker-copier)

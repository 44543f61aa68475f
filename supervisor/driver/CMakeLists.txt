stoker_library(stoker_nvml SOURCES nvml.cpp PUBLIC stoker_base PRIVATE ${CMAKE_DL_LIBS})
stoker_program(stoker-driver SOURCES helper_main.cpp LINK stoker_ipc stoker_nvml)
stoker_library(stoker_chunk_hash SOURCES chunk_hash.cpp PUBLIC stoker_base)
stoker_library(stoker_gpu_mover SOURCES chunk_kernels.cpp gpu_mover.cpp slab_work.cpp PUBLIC stoker_chunk_hash stoker_ipc)
stoker_program(stoker-copier SOURCES copier_main.cpp LINK stoker_gpu_mover)

stoker_library(stoker_driver
  SOURCES copier.cpp driver.cpp hazards.cpp helper.cpp resident.cpp
  PUBLIC stoker_async stoker_chunk_hash
  PRIVATE stoker_procfs)
add_dependencies(stoker_driver stoker-driver stoker-copier)

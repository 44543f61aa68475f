# The controller needs only the first, so it can be simulated without processes.
stoker_library(stoker_instance SOURCES gate.cpp instances.cpp suspects.cpp PUBLIC stoker_config stoker_procfs stoker_tasks)

stoker_library(stoker_process_instance
  SOURCES devices.cpp library_link.cpp output_reader.cpp process_instance.cpp process_state.cpp program.cpp
          serialization.cpp slab_link.cpp slab_steps.cpp
  PUBLIC stoker_http stoker_instance stoker_memory stoker_records stoker_snapshot)

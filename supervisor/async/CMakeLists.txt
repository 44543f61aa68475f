# Tasks run on the EventLoop that their program is linked with: libuv's in stoker_async, or a simulation's.
stoker_library(stoker_tasks SOURCES job.cpp wait.cpp PUBLIC stoker_ipc)
stoker_library(stoker_async SOURCES link.cpp loop.cpp PUBLIC stoker_tasks dep::uv)
# The linker reads each archive once, and must see what the tasks need before it leaves this one.
target_sources(stoker_async PRIVATE $<TARGET_OBJECTS:stoker_tasks>)

stoker_test(controller_test
  SOURCES controller_test.cpp simulated_version.cpp simulation.cpp virtual_loop.cpp
  LINK stoker_controller)

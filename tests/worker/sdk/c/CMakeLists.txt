stoker_test_program(c-worker SOURCES c_worker.c LINK stoker_shared)

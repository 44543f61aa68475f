stoker_test_program(model_logits SOURCES model_logits.cpp LINK stoker_backend stoker_ipc)
stoker_test(backend_test SOURCES backend_test.cpp LINK stoker_backend)

stoker_add_subfolders()

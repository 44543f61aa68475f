stoker_test_program(driver-shell SOURCES driver_shell.cpp LINK stoker_driver)
stoker_test(chunk_hash_test SOURCES chunk_hash_test.cpp LINK stoker_chunk_hash)

if(STOKER_CUDA)
  stoker_test(gpu_mover_test LABELS gpu SOURCES gpu_mover_test.cpp LINK stoker_gpu_mover stoker_cuda_support)
endif()

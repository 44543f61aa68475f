stoker_test(key_split_test SOURCES key_split_test.cpp LINK stoker_key_split)

if(NOT STOKER_CUDA)
  return()
endif()

stoker_test(attention_test LABELS gpu SOURCES attention_test.cpp problem.cpp LINK stoker_attention stoker_reference)

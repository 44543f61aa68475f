stoker_library(stoker_key_split SOURCES key_split.cpp PUBLIC stoker_base)

if(NOT STOKER_CUDA)
  return()
endif()

stoker_library(stoker_attention SOURCES attention.cpp decode.cu prefill.cu widen.cu PUBLIC stoker_cuda_support)
stoker_hopper_kernels(stoker_hopper_attention FOR stoker_attention
  SOURCES hopper_prefill.cu tensor_map.cpp LINK stoker_key_split)

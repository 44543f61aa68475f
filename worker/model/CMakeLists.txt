stoker_library(stoker_model
  SOURCES config.cpp files.cpp forward_pass.cpp model.cpp quantization_config.cpp quantized_tensor.cpp safetensors.cpp
          stored_tensor.cpp weight_layout.cpp weights.cpp
          families/gemma3.cpp families/llama.cpp families/mistral.cpp families/parts.cpp families/qwen2.cpp
          families/qwen3.cpp families/qwen3_moe.cpp families/rope.cpp
  PUBLIC stoker_kernels_common
  PRIVATE stoker_quantize)

# Run these with tools/fuzz. The seeds of each are in seeds/NAME.
include(Fuzzing)

stoker_fuzzer(request LINK stoker_byte_model)
stoker_fuzzer(model_config LINK stoker_model)
stoker_fuzzer(safetensors LINK stoker_model)
stoker_fuzzer(config LINK stoker_config)
stoker_fuzzer(http LINK stoker_http)
stoker_fuzzer(model_field LINK stoker_model_field)
stoker_fuzzer(messages LINK stoker_ipc)
stoker_fuzzer(tokenizer LINK stoker_text)
stoker_fuzzer(chat_template LINK stoker_text)
stoker_fuzzer(manifest LINK stoker_snapshot_store)
stoker_fuzzer(archive LINK stoker_archive)

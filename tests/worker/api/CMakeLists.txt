stoker_library(stoker_byte_model SOURCES byte_model.cpp PUBLIC stoker_api)

stoker_test(api_test SOURCES grammar_test.cpp request_test.cpp response_test.cpp LINK stoker_byte_model)

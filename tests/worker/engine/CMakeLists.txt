stoker_test(engine_test
  SOURCES background_submit_test.cpp engine_test.cpp random_orders_test.cpp tiny_backend.cpp
  LINK stoker_byte_model stoker_engine stoker_token_gaps)

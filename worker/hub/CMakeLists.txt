stoker_program(stoker-model
  SOURCES cache.cpp http.cpp main.cpp progress.cpp remote.cpp settings.cpp sha256.cpp
  LINK stoker_model CURL::libcurl OpenSSL::Crypto)

stoker_library(stoker_http
  SOURCES body_budget.cpp client.cpp connection.cpp event_stream.cpp exchange.cpp forwarding.cpp message.cpp pool.cpp
          proxy.cpp reader.cpp server.cpp socket.cpp stream.cpp stream_journal.cpp tunnel.cpp
  PUBLIC stoker_async stoker_config
  PRIVATE dep::llhttp)

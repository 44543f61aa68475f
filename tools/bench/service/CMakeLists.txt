# The client that takes in tokens is the one part whose speed shows in a figure.
stoker_library(stoker_bench_client SOURCES completions.cpp PUBLIC stoker_http)

stoker_program(stoker-bench
  SOURCES alone_rows.cpp bare.cpp card.cpp chart.cpp lab.cpp main.cpp move_rows.cpp plain.cpp program.cpp
          recovery_rows.cpp report.cpp serve_rows.cpp server.cpp session.cpp stream_rows.cpp subject.cpp
  LINK stoker_bench_client stoker_command_program stoker_model stoker_nvml dep::cli11)
target_compile_options(stoker-bench PRIVATE -O0)

configure_file(chart.py ${PROJECT_BINARY_DIR}/${STOKER_LIBEXEC}/chart.py COPYONLY)
install(FILES chart.py DESTINATION ${STOKER_LIBEXEC})

stoker_test_program(snapshot-subject SOURCES subject.cpp LINK Threads::Threads)
# It paints tens of megabytes. And a sanitizer's shadow memory would hide what the tests measure.
target_compile_options(snapshot-subject PRIVATE -O2 -fno-sanitize=all)
target_link_options(snapshot-subject PRIVATE -fno-sanitize=all)
set_target_properties(snapshot-subject PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)

stoker_test(snapshot-test SOURCES archive_test.cpp inputs_test.cpp restore_test.cpp store_test.cpp
  LINK stoker_snapshot stoker_snapshot_cli)
add_dependencies(snapshot-test snapshot-subject)

stoker_test_program(snapshot-shell SOURCES snapshot_shell.cpp LINK stoker_snapshot stoker_driver)

stoker_library(stoker_library SOURCES session.cpp stoker.cpp PRIVATE stoker_ipc)

# libstoker.so, for other programs. It carries its own C++ runtime, as theirs (conda's, say) may be older.
add_library(stoker_shared SHARED $<TARGET_OBJECTS:stoker_library>)
target_include_directories(stoker_shared INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(stoker_shared PRIVATE stoker_ipc)
target_link_options(stoker_shared PRIVATE
  -static-libstdc++ LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(stoker_shared PROPERTIES OUTPUT_NAME stoker LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
install(TARGETS stoker_shared LIBRARY DESTINATION lib)
install(FILES stoker.h DESTINATION include)

# What Stoker loads into the engines that it recognises, so that their streams can be continued.
add_library(stoker-llama MODULE llama/draws.c)
target_include_directories(stoker-llama PRIVATE $<TARGET_PROPERTY:stoker_ipc,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(stoker-llama PRIVATE _GNU_SOURCE)
target_compile_options(stoker-llama PRIVATE -Wall -Wextra)
target_link_options(stoker-llama PRIVATE -fno-sanitize=all)
set_target_properties(stoker-llama PROPERTIES PREFIX "")
install(TARGETS stoker-llama LIBRARY DESTINATION ${STOKER_LIBEXEC})

# A folder for PYTHONPATH, in which vLLM and SGLang find a package as pip would have left it.
file(GLOB_RECURSE python_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/python CONFIGURE_DEPENDS
     python/*.py python/METADATA python/*.txt)
foreach(file ${python_files})
  configure_file(python/${file} ${PROJECT_BINARY_DIR}/${STOKER_LIBEXEC}/python-plugin/${file} COPYONLY)
endforeach()
install(DIRECTORY python/ DESTINATION ${STOKER_LIBEXEC}/python-plugin PATTERN __pycache__ EXCLUDE)

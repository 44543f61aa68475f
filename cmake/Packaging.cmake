# What goes into an installed tree beside the targets, and the .deb and tarball that `cpack` makes of it.

# The CRIU of tools/get-criu is preferred to the system's.
file(GLOB fetched_criu CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/.deps/criu/criu)
set(criu_link ${PROJECT_BINARY_DIR}/${STOKER_LIBEXEC}/criu)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${STOKER_LIBEXEC})
if(fetched_criu)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/.deps/criu ${criu_link} SYMBOLIC)
  install(DIRECTORY .deps/criu/ DESTINATION ${STOKER_LIBEXEC}/criu USE_SOURCE_PERMISSIONS)
else()
  file(REMOVE ${criu_link})
endif()

install(FILES ${xgrammar_folder}/LICENSE ${xgrammar_folder}/NOTICE DESTINATION share/doc/stoker/xgrammar)
install(DIRECTORY docs examples DESTINATION share/doc/stoker PATTERN __pycache__ EXCLUDE)
install(FILES README.md DESTINATION share/doc/stoker OPTIONAL)

execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE glibc_version)
string(REGEX MATCH "[0-9.]+" glibc_version "${glibc_version}")
string(REGEX MATCH "^[0-9]+" gcc_version ${CMAKE_CXX_COMPILER_VERSION})

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "Stoker maintainers")
set(CPACK_PACKAGE_DESCRIPTION "Stoker snapshots warm inference workers and brings them back after a crash.")
set(CPACK_PACKAGE_FILE_NAME stoker-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
# By hand, because dpkg-shlibdeps would count the libraries that CRIU brings with it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS
  "libc6 (>= ${glibc_version}), libstdc++6 (>= ${gcc_version}), libcurl4, ca-certificates")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS python3-matplotlib)  # for `stoker bench recovery --svg`
include(CPack)

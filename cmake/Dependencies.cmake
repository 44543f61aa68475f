# Third-party libraries. The small ones link statically or header-only, because GPU hosts often lack them.

find_package(Threads REQUIRED)

# static_dependency(NAME HEADER ARCHIVE...) defines dep::NAME from the first archive found.
function(static_dependency name header)
  find_path(${name}_INCLUDE ${header} REQUIRED)
  find_library(${name}_ARCHIVE NAMES ${ARGN} REQUIRED)
  add_library(dep::${name} STATIC IMPORTED)
  set_target_properties(dep::${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_ARCHIVE}
    INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE})
endfunction()

# header_dependency(NAME HEADER [DEFINITION...]) defines dep::NAME.
function(header_dependency name header)
  find_path(${name}_INCLUDE ${header} REQUIRED)
  add_library(dep::${name} INTERFACE IMPORTED)
  target_include_directories(dep::${name} INTERFACE ${${name}_INCLUDE})
  target_compile_definitions(dep::${name} INTERFACE ${ARGN})
endfunction()

header_dependency(cli11 CLI/CLI.hpp)
header_dependency(fmt fmt/core.h FMT_HEADER_ONLY=1)
header_dependency(json nlohmann/json.hpp)
header_dependency(rapidjson rapidjson/reader.h)
header_dependency(toml toml++/toml.h TOML_HEADER_ONLY=1)
header_dependency(xxhash xxhash.h XXH_INLINE_ALL=1)

static_dependency(pcre2 pcre2.h libpcre2-8.a)
static_dependency(utf8proc utf8proc.h libutf8proc.a)
static_dependency(uv uv.h libuv_a.a libuv.a)
static_dependency(zstd zstd.h libzstd.a)
target_link_libraries(dep::uv INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# No distribution packages XGrammar. The script does nothing if an earlier build or tools/common.sh has run it.
set(xgrammar_folder ${PROJECT_SOURCE_DIR}/.deps/xgrammar)
file(MAKE_DIRECTORY ${xgrammar_folder}/include)
add_custom_command(OUTPUT ${xgrammar_folder}/lib/libxgrammar.a COMMAND ${PROJECT_SOURCE_DIR}/tools/get-xgrammar VERBATIM)
add_custom_target(get_xgrammar DEPENDS ${xgrammar_folder}/lib/libxgrammar.a)
add_library(dep::xgrammar STATIC IMPORTED)
add_dependencies(dep::xgrammar get_xgrammar)
set_target_properties(dep::xgrammar PROPERTIES
  IMPORTED_LOCATION ${xgrammar_folder}/lib/libxgrammar.a
  INTERFACE_INCLUDE_DIRECTORIES ${xgrammar_folder}/include)

find_package(CURL REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)  # shared, as libcurl brings it to every host

# Debian 12 and Ubuntu 24.04 ship llhttp only as C sources, in node-llhttp.
find_path(llhttp_INCLUDE llhttp.h PATHS /usr/share/include/llhttp REQUIRED)
find_path(llhttp_SOURCES llhttp.c PATHS /usr/share/llhttp)
if(llhttp_SOURCES)
  add_library(llhttp STATIC ${llhttp_SOURCES}/api.c ${llhttp_SOURCES}/http.c ${llhttp_SOURCES}/llhttp.c)
  target_include_directories(llhttp SYSTEM PUBLIC ${llhttp_INCLUDE})
  add_library(dep::llhttp ALIAS llhttp)
else()
  static_dependency(llhttp llhttp.h libllhttp.a llhttp)
endif()

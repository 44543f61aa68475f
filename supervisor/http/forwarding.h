#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "supervisor/http/exchange.h"

// The headers that the proxy changes on their way to a program and back.

namespace stoker {

// Leaves out the headers that concern one connection, and those that frame the body, which each side writes anew.
Headers end_to_end(const Headers& headers);

// The end-to-end headers that a program gets. `prefix` is what was taken off the request's path.
Headers headers_for_program(const Exchange& exchange, std::string_view prefix, uint16_t port);

// A program's `Location` as the client must see it: under `prefix` if it names a path of the program itself. `host`
// is the one that the client asked for, and `port` the program's own.
std::string location_for_client(std::string_view location, std::string_view prefix, std::string_view host,
                                uint16_t port);

}  // namespace stoker

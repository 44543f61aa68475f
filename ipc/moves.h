#pragma once

// Where a restore has moved a copy's listeners to, by the links in kMovedFolder. The preloaded library and the init
// both redirect the copy's calls, so this header is both C and C++.

#include <sys/socket.h>
#include <sys/un.h>

#ifdef __cplusplus
extern "C" {
#endif

// Gives the length of the new address, or 0 if nothing has moved from `address`.
socklen_t find_moved_address(const struct sockaddr* address, socklen_t length, struct sockaddr_un* moved);

// Likewise for the path of a Unix socket.
socklen_t find_moved_path(const char* path, struct sockaddr_un* moved);

// Ports have moved only for TCP.
int follows_moves(int socket);

#ifdef __cplusplus
}
#endif

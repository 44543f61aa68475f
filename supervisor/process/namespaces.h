#pragma once

#include "base/file.h"

namespace stoker {

// Moves the calling thread into new namespaces for good, so it must be one that is about to end. Its next child is
// pid 1.
void enter_namespaces(bool private_network);

// For that child: mounts /proc and a private /dev/shm, and returns a descriptor of the latter.
UniqueFd mount_private_folders();
void raise_loopback();

// Copies the library into the private /dev/shm, and gives its path. There any user can read it, and a snapshot takes it
// along.
fs::path install_preloaded_library(const fs::path& library, bool copyable);
// Shows `source` in the place of `target`, which may not be a link.
void mount_over(const fs::path& source, const fs::path& target);
// Likewise for a file that a program can do without, so it never fails. A missing `target` is made, and stays empty for
// the host.
void offer_file(const fs::path& source, const fs::path& target);

// Makes the next pids in this namespace high enough to miss those of the CRIU that will restore them.
void skip_low_pids();

// Makes this process and its children find no io_uring, which CRIU cannot dump. Programs fall back to epoll, as they
// do under a container's default filter. Recent libuv opens a ring whatever UV_USE_IO_URING says.
void hide_io_uring();

}  // namespace stoker

#pragma once

#include <vector>

#include "supervisor/snapshot/manifest.h"

// The files in a sandbox's /dev/shm, which CRIU opens again by name but does not save. Saving and restoring block.
// Less privileged users can write there, so neither follows a link or enters one of the host's folders.

namespace stoker {

// A copy keeps the program's temporary files and folders in its /dev/shm too, and sees them mounted at their own paths.
// This is where it keeps the one with that index in Manifest::temporary.
fs::path place_of_temporary(size_t index);

// Adds a part to the image for each file, and one only for all the names of a hard link.
std::vector<SharedFile> save_shared_files(const UniqueFd& shm, const std::vector<std::string>& temporary,
                                          const fs::path& image);

void restore_shared_files(const std::vector<SharedFile>& files, const fs::path& image, const UniqueFd& shm);

}  // namespace stoker

#pragma once

#include "base/file.h"

namespace stoker {

// As renameat2(), but between file systems too: it then copies, syncs, renames the copy, and removes the original. What
// is open for writing is not copied, as later writes would be lost. Gives 0, or the errno of the failure.
int rename_by_copy(const fs::path& from, const fs::path& to, unsigned flags);

}  // namespace stoker

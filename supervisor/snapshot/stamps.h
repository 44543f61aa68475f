#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "supervisor/snapshot/manifest.h"

// Stamping a path, and telling later whether it has changed. A file is compared by its contents at any size, but is
// read only if its inode, size or times differ from the stamp's and from those of its last reading. All of it blocks.

namespace stoker {

// Without the checksum. Nothing if it is neither a file nor a folder.
std::optional<FileStamp> look_at(const std::string& path);

// Throws an Error if it cannot be read.
std::string checksum_of(const FileStamp& stamp);

// Likewise, but empty for a large file that would have to be read.
std::string quick_checksum_of(const FileStamp& stamp);

// By one stat() alone. If not, it may still be unchanged.
bool is_untouched(const FileStamp& stamp);
// The others, in their order. It uses every core.
std::vector<const FileStamp*> touched_among(const std::vector<FileStamp>& stamps);
// Empty if it is as it was, or else words such as "has changed" or "is gone".
std::string how_changed(const FileStamp& stamp);

// Keeps the checksums of large files in `file` too, for later processes. Call it before any of the above.
void remember_checksums_in(const fs::path& file);

// The names that count as a folder's contents.
std::set<std::string> names_in(const FileStamp& folder);

// Whether `path` is `pattern`, or lies below it. The pattern may have the shell's wildcards.
bool matches_path(const std::string& pattern, const std::string& path);

// Such as "app.log", "server.log.1" or "nohup.out".
bool is_log_name(std::string_view name);

}  // namespace stoker

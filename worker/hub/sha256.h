#pragma once

#include <string>

#include "base/file.h"

namespace stoker::hub {

// 64 digits, as sha256sum prints them.
std::string sha256_of_file(const fs::path& path);

}  // namespace stoker::hub

#pragma once

#include <string>
#include <vector>

namespace stoker::cli {

// If `arguments` ask for a benchmark or for `tune`, this process becomes that program, which reads the rest itself.
void exec_if_delegated(const std::vector<std::string>& arguments);

}  // namespace stoker::cli

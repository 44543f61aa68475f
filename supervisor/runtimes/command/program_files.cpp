#include "supervisor/runtimes/command/program_files.h"

#include <unistd.h>

#include <cstdlib>
#include <set>

#include "base/error.h"
#include "base/text.h"

namespace stoker {
namespace {

using Files = std::set<fs::path>;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

// Other files among the arguments may be ones that the program writes, such as its log.
bool is_script(const fs::path& path) {
  static const std::set<std::string> kEndings{".py", ".sh",  ".js", ".mjs", ".rb",
                                              ".pl", ".lua", ".jl", ".jar", ".gguf"};
  return is_file(path) && (kEndings.contains(path.extension()) || ::access(path.c_str(), X_OK) == 0);
}

void add_python_modules(const fs::path& folder, Files& files) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".py" && is_file(entry)) {
      files.insert(entry);
    } else if (!entry.is_symlink(ignored) && is_file(entry.path() / "__init__.py")) {
      add_python_modules(entry, files);
    }
  }
}

bool names_local_module(std::string_view argument, const fs::path& cwd) {
  const std::string top(argument.substr(0, argument.find_first_of(".:")));
  return !top.empty() && (is_file(cwd / (top + ".py")) || is_file(cwd / top / "__init__.py"));
}

}  // namespace

fs::path find_program(const CommandConfig& command) {
  const std::string& name = command.argv.front();
  if (name.find('/') != std::string::npos) return (command.cwd / name).lexically_normal();
  const char* inherited = std::getenv("PATH");
  const std::string path = command.env.contains("PATH") ? command.env.at("PATH") : inherited ? inherited : "";
  for (const std::string_view folder : split(path, ':')) {
    fs::path candidate = command.cwd / folder / name;
    if (is_script(candidate)) return candidate;
  }
  return {};
}

std::vector<fs::path> program_files(const CommandConfig& command) {
  Files files;
  for (const fs::path& named : command.depends_on_files) {
    if (!fs::exists(named)) fail_input("depends_on_files names {}, which does not exist", named.string());
    if (!fs::is_directory(named)) {
      files.insert(named);
      continue;
    }
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(named)) {
      if (is_file(entry)) files.insert(entry);
    }
  }
  for (const std::string& argument : command.argv) {
    const bool is_program = &argument == command.argv.data();
    const fs::path path = is_program ? find_program(command) : (command.cwd / argument).lexically_normal();
    if (is_script(path)) {
      files.insert(path);
      if (path.extension() == ".py") add_python_modules(path.parent_path(), files);
    } else if (!is_program && names_local_module(argument, command.cwd)) {
      add_python_modules(command.cwd, files);
    }
  }
  return {files.begin(), files.end()};
}

}  // namespace stoker

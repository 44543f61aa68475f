#include "supervisor/runtimes/command/plugins.h"

#include <cstdlib>

#include "base/install.h"

namespace stoker {

void append_to_list(std::map<std::string, std::string>& env, const char* name, char separator,
                    const std::string& entry) {
  const char* inherited = std::getenv(name);
  std::string& list = env.try_emplace(name, inherited != nullptr ? inherited : "").first->second;
  if (!list.empty()) list += separator;
  list += entry;
}

namespace {

// The loader splits LD_PRELOAD at spaces, and its search path only at colons and semicolons.
void preload(const fs::path& library, std::map<std::string, std::string>& env) {
  if (library.native().find(' ') == std::string::npos) return append_to_list(env, "LD_PRELOAD", ':', library);
  append_to_list(env, "LD_LIBRARY_PATH", ':', library.parent_path());
  append_to_list(env, "LD_PRELOAD", ':', library.filename());
}

}  // namespace

void add_plugin(const CommandConfig& command, std::map<std::string, std::string>& env) {
  if (!command.repeats_inference) return;
  if (command.engine == KnownEngine::kLlamaServer) return preload(own_program("stoker-llama.so"), env);
  append_to_list(env, "PYTHONPATH", ':', own_program("python-plugin"));
  // An engine loads every plug-in, unless this variable names some.
  const char* chosen = command.engine == KnownEngine::kVllm ? "VLLM_PLUGINS" : "SGLANG_PLUGINS";
  if (env.contains(chosen) || std::getenv(chosen) != nullptr) append_to_list(env, chosen, ',', "stoker");
}

}  // namespace stoker

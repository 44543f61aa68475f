#include "config/engines.h"

#include <algorithm>
#include <cstdlib>

namespace stoker {
namespace {

// The values of a flag, as vLLM's parser reads them: it takes _ for -, and "--flag=value" too.
std::optional<Argv> values_of(const Argv& argv, std::string_view flag) {
  for (auto word = argv.begin(); word != argv.end(); ++word) {
    const size_t equals = word->find('=');
    std::string name = word->substr(0, equals);
    std::ranges::replace(name, '_', '-');
    if (name != flag) continue;
    if (equals != std::string::npos) return Argv{word->substr(equals + 1)};
    return Argv(word + 1,
                std::find_if(word + 1, argv.end(), [](const std::string& next) { return next.starts_with('-'); }));
  }
  return std::nullopt;
}

// Several workers hand each other GPU memory, which a slab does not allow. Sleep mode has an allocator of its own, and
// a file of options may ask for anything.
bool rules_out_slabs(const Argv& argv) {
  for (const char* flag :
       {"--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp"}) {
    if (values_of(argv, flag).value_or(Argv{"1"}) != Argv{"1"}) return true;
  }
  return values_of(argv, "--config") || values_of(argv, "--enable-sleep-mode") ||
         std::ranges::any_of(argv, [](const std::string& word) {
           return word.find("transfer") != std::string::npos && word.starts_with("--");
         });
}

bool keeps_what_clients_give(const CommandConfig& command) {
  const auto is_set = [&command](const char* name) {
    return command.env.contains(name) || std::getenv(name) != nullptr;
  };
  return is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING") || is_set("VLLM_ENABLE_RESPONSES_API_STORE");
}

Argv served_names(const Argv& argv) {
  for (const char* flag : {"--served-model-name", "--model", "serve"}) {
    if (const std::optional<Argv> names = values_of(argv, flag); names && !names->empty()) return *names;
  }
  return {};
}

// The prompt is shorter than a block of the prefix cache, so every run computes it. Two tokens pass through both the
// prefill and the decode kernels.
CanaryConfig vllm_canary(const CommandConfig& command) {
  HttpRequest request{"POST", "/v1/completions", R"({"prompt":"Once upon a time","max_tokens":2,"temperature":0})"};
  Argv keys = values_of(command.argv, "--api-key").value_or(Argv());
  if (command.env.contains("VLLM_API_KEY")) keys.push_back(command.env.at("VLLM_API_KEY"));
  if (!keys.empty()) request.headers.emplace_back("Authorization", "Bearer " + keys.front());
  return {.request = request, .pointer = "/choices/0/text", .may_be_refused = true};
}

// Level-2 sleep discards the weights and the KV cache. Waking only allocates them again, so the weights are reloaded
// in between. These endpoints exist only in development mode, and clients must not reach them.
void sleep_through_checkpoints(CommandConfig& command, const GivenKeys& given) {
  if (runs_vllm(command.argv) && !values_of(command.argv, "--enable-sleep-mode"))
    command.argv.emplace_back("--enable-sleep-mode");
  command.env.try_emplace("VLLM_SERVER_DEV_MODE", "1");
  if (!given.public_paths) {
    command.public_paths = {"/v1",         "/health",  "/ping",     "/version", "/metrics", "/tokenize",
                            "/detokenize", "/pooling", "/classify", "/score",   "/rerank",  "/v2/rerank"};
  }
  command.before_snapshot.emplace_back(HttpRequest{"POST", "/sleep?level=2"});
  command.after_restore.insert(
      command.after_restore.begin(),
      {HttpRequest{"POST", "/wake_up?tags=weights"},
       HttpRequest{"POST", "/collective_rpc", R"({"method":"reload_weights"})"},
       HttpRequest{"POST", "/wake_up?tags=kv_cache"}, HttpRequest{"POST", "/reset_prefix_cache"}});
}

}  // namespace

bool runs_vllm(const Argv& argv) {
  const auto serves = [](const fs::path& program, const std::string& next) {
    return program.filename() == "vllm" && next == "serve";
  };
  return std::ranges::adjacent_find(argv, serves) != argv.end() ||
         values_of(argv, "-m") == Argv{"vllm.entrypoints.openai.api_server"};
}

void apply_vllm_preset(WorkerConfig& worker, const GivenKeys& given) {
  CommandConfig& command = worker.command.value();
  // A wrapper script may not pass arguments on, so they are added only to vLLM's own command line.
  if (runs_vllm(command.argv)) {
    if (!values_of(command.argv, "--host")) command.argv.insert(command.argv.end(), {"--host", "127.0.0.1"});
    if (!values_of(command.argv, "--port")) command.argv.insert(command.argv.end(), {"--port", "${PORT}"});
    command.served_names = served_names(command.argv);
  }
  command.env.try_emplace("UV_USE_IO_URING", "0");  // CRIU cannot dump the ring that uvloop would open
  if (!given.ready) command.ready = {Readiness::Kind::kHttp, "/health"};
  if (command.liveness.empty()) command.liveness = "/health";
  if (!command.canary) command.canary = vllm_canary(command);
  if (!given.slabs)
    command.slabs = may_be_snapshotted(worker) && command.devices.size() <= 1 && !rules_out_slabs(command.argv);
  if (given.preset && !command.slabs) sleep_through_checkpoints(command, given);
  command.progress_metrics = "vllm:";
  command.holds_only_cache = !keeps_what_clients_give(command);
}

}  // namespace stoker

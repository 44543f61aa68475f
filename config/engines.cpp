#include "config/engines.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "base/text.h"
#include "config/keys.h"

namespace stoker {
namespace {

// The values of a flag. The engines take _ for -, and vLLM and SGLang take "--flag=value" too.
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

// `PROGRAM serve`, or `python -m MODULE`.
bool runs_server(const Argv& argv, std::string_view program, const char* module) {
  const auto serves = [program](const fs::path& word, const std::string& next) {
    return word.filename() == program && next == "serve";
  };
  return std::ranges::adjacent_find(argv, serves) != argv.end() || values_of(argv, "-m") == Argv{module};
}

bool runs_vllm(const Argv& argv) { return runs_server(argv, "vllm", "vllm.entrypoints.openai.api_server"); }
bool runs_sglang(const Argv& argv) { return runs_server(argv, "sglang", "sglang.launch_server"); }

bool has_any_flag(const Argv& argv, std::initializer_list<const char*> flags) {
  return std::ranges::any_of(flags, [&argv](const char* flag) { return values_of(argv, flag).has_value(); });
}

// The number after the first of these flags that is there: 1 if none is, and 0 if it is no number of GPUs.
int parallel_size(const Argv& argv, std::initializer_list<const char*> flags) {
  for (const char* flag : flags) {
    const std::optional<Argv> values = values_of(argv, flag);
    if (!values) continue;
    const std::string text = join(*values, " ");
    uint8_t size = 0;
    std::from_chars(text.data(), text.data() + text.size(), size);
    return size;
  }
  return 1;
}

// 0 if a file of options may ask for anything, or if the engine has several GPUs and they are not Stoker's to choose.
int engine_gpus(const CommandConfig& command) {
  constexpr int kMostGpus = 256;
  const Argv& argv = command.argv;
  int64_t gpus = parallel_size(argv, {"--tensor-parallel-size", "-tp", "--tp-size", "--tp"});
  gpus *= parallel_size(argv, {"--pipeline-parallel-size", "-pp", "--pp-size", "--pp"});
  gpus *= parallel_size(argv, {"--prefill-context-parallel-size", "-pcp"});
  if (!values_of(argv, "--enable-dp-attention"))  // with which SGLang divides the tensor-parallel ranks instead
    gpus *= parallel_size(argv, {"--data-parallel-size", "-dp", "--dp-size", "--dp"});
  const bool chooses_its_own =
      has_any_flag(argv, {"--nnodes", "-n", "--data-parallel-size-local", "-dpl", "--data-parallel-rank", "-dpn",
                          "--data-parallel-address", "-dpa", "--headless", "--base-gpu-id", "--gpu-id-step"}) ||
      std::ranges::any_of(argv, [](const std::string& word) { return word == "ray" || word.ends_with("=ray"); }) ||
      command.env.contains("CUDA_VISIBLE_DEVICES");
  return values_of(argv, "--config") || gpus > kMostGpus || (gpus > 1 && chooses_its_own) ? 0 : static_cast<int>(gpus);
}

// A transfer hands GPU memory to other programs, which a slab does not allow. vLLM's sleep mode and SGLang's memory
// saver have allocators of their own.
bool rules_out_slabs(const Argv& argv) {
  return has_any_flag(argv, {"--enable-sleep-mode", "--enable-memory-saver", "--disaggregation-mode"}) ||
         std::ranges::any_of(argv, [](const std::string& word) {
           return word.find("transfer") != std::string::npos && word.starts_with("--");
         });
}

void set_gpus_and_slabs(CommandConfig& command, const GivenKeys& given) {
  const int gpus = engine_gpus(command);
  if (command.gpus == 0 && gpus > 1 && (command.devices.empty() || gpus == std::ssize(command.devices)))
    command.gpus = gpus;
  if (!given.slabs) command.slabs = gpus > 0 && !rules_out_slabs(command.argv);
}

bool keeps_what_clients_give(const CommandConfig& command) {
  const auto is_set = [&command](const char* name) {
    return command.env.contains(name) || std::getenv(name) != nullptr;
  };
  return is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING") || is_set("VLLM_ENABLE_RESPONSES_API_STORE");
}

Argv served_names(const Argv& argv) {
  for (const char* flag : {"--served-model-name", "--model-path", "--model", "serve"}) {
    if (const std::optional<Argv> names = values_of(argv, flag); names && !names->empty()) return *names;
  }
  return {};
}

// Every run computes the prompt, and so rounds alike: it is shorter than a block of vLLM's prefix cache, llama-server
// is told to, and SGLang always computes a prompt's last token. Two tokens pass through both the prefill and the decode
// kernels, so the canary is the warm-up too.
CanaryConfig canary_for(const CommandConfig& command, const std::string& root, const char* key_variable) {
  const bool llama = command.engine == KnownEngine::kLlamaServer;
  const char* prompt = command.engine == KnownEngine::kSglang ? "[100]" : R"("Once upon a time")";
  HttpRequest request{"POST", root + "/v1/completions",
                      formatted(R"({{"prompt":{},"max_tokens":2,"temperature":0{}}})", prompt,
                                llama ? R"(,"cache_prompt":false)" : "")};
  Argv keys = values_of(command.argv, "--api-key").value_or(Argv());
  if (command.env.contains(key_variable)) keys.push_back(command.env.at(key_variable));
  if (!keys.empty())
    request.headers.emplace_back("Authorization", "Bearer " + keys[0].substr(0, llama ? keys[0].find(',') : SIZE_MAX));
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

void apply_vllm_preset(WorkerConfig& worker, const GivenKeys& given) {
  CommandConfig& command = worker.command.value();
  if (runs_vllm(command.argv)) command.served_names = served_names(command.argv);
  command.env.try_emplace("UV_USE_IO_URING", "0");  // CRIU cannot dump the ring that uvloop would open
  if (!command.canary) command.canary = canary_for(command, "", "VLLM_API_KEY");
  set_gpus_and_slabs(command, given);
  if (given.preset && !command.slabs) sleep_through_checkpoints(command, given);
  command.holds_only_cache = !keeps_what_clients_give(command);
}

void apply_sglang_preset(CommandConfig& command, const GivenKeys& given) {
  if (runs_sglang(command.argv)) command.served_names = served_names(command.argv);
  // Otherwise /health takes a second, a server whose scheduler has failed waits a minute for diagnostics before it
  // exits, and two processes share GPU memory for images.
  for (const char* name : {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "SGLANG_PYSPY_DUMP_BEFORE_CRASH",
                           "SGLANG_CUDA_COREDUMP_BEFORE_CRASH", "SGLANG_USE_CUDA_IPC_TRANSPORT"}) {
    if (std::getenv(name) == nullptr) command.env.try_emplace(name, "0");
  }
  if (!command.canary) command.canary = canary_for(command, "", /*key_variable=*/"");
  set_gpus_and_slabs(command, given);
  command.holds_only_cache = true;
}

// Another program may well have the server's path among its arguments, so only these may come before it.
bool runs_llama_server(const Argv& argv) {
  constexpr std::array kWrappers{"env", "nice", "ionice", "chrt", "taskset", "numactl", "stdbuf"};
  const auto is_server = [](const fs::path& word) { return word.filename() == "llama-server"; };
  if (argv.empty() || is_server(argv.front())) return !argv.empty();
  return std::ranges::count(kWrappers, fs::path(argv.front()).filename().string()) > 0 &&
         std::ranges::any_of(argv, is_server);
}

// The first value of any of these flags, or else that of the variable which llama-server reads in their place.
std::string llama_option(const CommandConfig& command, std::initializer_list<const char*> flags, const char* variable) {
  for (const char* flag : runs_llama_server(command.argv) ? flags : std::initializer_list<const char*>()) {
    if (const std::optional<Argv> values = values_of(command.argv, flag); values && !values->empty())
      return values->front();
  }
  return command.env.contains(variable) ? command.env.at(variable) : "";
}

Argv llama_names(const CommandConfig& command) {
  Argv names;
  const std::string aliases = llama_option(command, {"-a", "--alias"}, "LLAMA_ARG_ALIAS");
  for (const std::string_view alias : split(aliases, ',')) {
    if (!trim(alias).empty()) names.emplace_back(trim(alias));
  }
  std::string own = llama_option(command, {"-hf", "-hfr", "--hf-repo"}, "LLAMA_ARG_HF_REPO");
  if (own.empty()) own = fs::path(llama_option(command, {"-m", "--model"}, "LLAMA_ARG_MODEL")).filename();
  if (names.empty() && !own.empty()) names.push_back(own);
  return names;
}

}  // namespace

KnownEngine engine_of(const Argv& argv) {
  if (runs_vllm(argv)) return KnownEngine::kVllm;
  if (runs_sglang(argv)) return KnownEngine::kSglang;
  return runs_llama_server(argv) ? KnownEngine::kLlamaServer : KnownEngine::kNone;
}

KnownEngine parse_preset(std::string_view name) {
  constexpr std::array kEngines{KnownEngine::kVllm, KnownEngine::kSglang, KnownEngine::kLlamaServer};
  return kEngines.at(choose(name, {"vllm", "sglang", "llama-server"}));
}

void apply_preset(KnownEngine engine, WorkerConfig& worker, const GivenKeys& given) {
  if (engine == KnownEngine::kNone) return;
  CommandConfig& command = worker.command.value();
  command.engine = engine;
  command.repeats_inference = command.retry_safe || !given.retry_safe;
  // A wrapper script may not pass arguments on, so they are added only to the engine's own command line.
  if (engine_of(command.argv) == engine) {
    if (!values_of(command.argv, "--host")) command.argv.insert(command.argv.end(), {"--host", "127.0.0.1"});
    if (!values_of(command.argv, "--port")) command.argv.insert(command.argv.end(), {"--port", "${PORT}"});
  }
  std::string root;
  if (engine == KnownEngine::kVllm) {
    apply_vllm_preset(worker, given);
  } else if (engine == KnownEngine::kSglang) {
    apply_sglang_preset(command, given);
  } else {
    root = llama_option(command, {"--api-prefix"}, "LLAMA_ARG_API_PREFIX");
    command.served_names = llama_names(command);
    if (!command.canary) command.canary = canary_for(command, root, "LLAMA_API_KEY");
  }
  if (!given.ready) command.ready = {Readiness::Kind::kHttp, root + "/health"};
  if (command.liveness.empty()) command.liveness = root + "/health";
}

bool is_inference(std::string_view method, std::string_view path) {
  constexpr std::array kEndings{"/completions", "/completion",     "/responses",    "/messages", "/count_tokens",
                                "/embeddings",  "/embedding",      "/embed",        "/pooling",  "/classify",
                                "/score",       "/rerank",         "/reranking",    "/infill",   "/tokenize",
                                "/detokenize",  "/transcriptions", "/translations", "/generate", "/invocations"};
  const auto ends_path = [path](std::string_view ending) { return path.ends_with(ending); };
  return method == "GET" || (method == "POST" && std::ranges::any_of(kEndings, ends_path));
}

bool leaves_state(KnownEngine engine, std::string_view path) {
  constexpr std::array kWords{"weight", "lora", "session", "responses"};
  const auto is_in_path = [path](std::string_view word) { return path.find(word) != std::string_view::npos; };
  return engine == KnownEngine::kSglang && std::ranges::any_of(kWords, is_in_path);
}

}  // namespace stoker

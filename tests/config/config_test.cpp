#include "config/config.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/error.h"
#include "base/text.h"
#include "config/engines.h"
#include "config/env_file.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kEngine = "[workers.a]\nmodel = \"m\"\n";
constexpr std::string_view kCommand = "[workers.a]\ncommand = [\"p\"]\n";

Config parse(std::string_view start, std::string_view rest = "") {
  return parse_config(formatted("{}{}", start, rest), "/etc/my café/stoker.toml");
}

std::string refusal(std::string_view start, std::string_view rest = "") {
  try {
    parse_config(formatted("{}{}", start, rest), "s.toml");
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::kBadInput);
    return error.what();
  }
  return "accepted";
}

TEST(Config, AMinimalFileGivesTheDefaults) {
  const Config config = parse(kEngine);
  EXPECT_EQ(config.folder, "/etc/my café");
  EXPECT_EQ(config.listen, ListenAddress{});
  EXPECT_EQ(config.limits, Limits{});
  EXPECT_EQ(config.workers, (std::vector<WorkerConfig>{{"a", {"m"}}}));
}

// This file was written for the first version of the format. It must never be edited, only read.
TEST(Config, EveryKeyOfTheFirstVersionIsRead) {
  const fs::path folder = fs::path(STOKER_FIXTURES);
  const Config config = load_config(folder / "version-1.toml");
  EXPECT_EQ(config.listen, (ListenAddress{"::1", 9000}));
  EXPECT_EQ(config.api_keys, std::vector<std::string>{"sk-fixture"});
  EXPECT_TRUE(config.json_logs);
  EXPECT_EQ(config.drain_timeout, 45s);
  EXPECT_EQ(config.limits, (Limits{2'000'000, 8 * kKiB, 32, 100, 50, 1500ms, 2min, 90min}));
  ASSERT_EQ(config.workers.size(), 2);

  const WorkerConfig chat{.name = "llama-3.2",
                          .engine = {"org/model", 8192, 64, 512, 3, 8 * kGiB},
                          .device = "cuda:1",
                          .replicas = 2,
                          .standby = 3,
                          .parked = 1,
                          .recovery = {Route::kParked, Route::kStandby, Route::kCold},
                          .hold_timeout = 5s,
                          .start_timeout = 6s,
                          .stall_timeout = 7s,
                          .driver_timeout = 8s,
                          .restart_limit = 9,
                          .restart_backoff = 10ms};
  EXPECT_EQ(config.workers[0], chat);

  const CommandConfig embed{
      .argv = {"python3", "server.py", "--port", "${PORT}", "--batch", "8"},
      .env = {{"OMP_NUM_THREADS", "4"}, {"TOKEN", "secret"}},
      .cwd = folder / "app",
      .ready = {Readiness::Kind::kLog, "started"},
      .warmup = {{"GET", "/warm"}, {"PUT", "/embed", "raw", {{"Content-Type", "text/plain"}}}},
      .canary =
          CanaryConfig{{"POST", "/embed", R"({"input":["a \"b\"",1],"scale":0.5,"deep":{"on":true}})"}, "/data/0"},
      .liveness = "/live",
      .liveness_interval = 3s,
      .stop_signal = SIGINT,
      .stop_timeout = 4s,
      .path_prefix = "/embed",
      .public_paths = {"/v1"},
      .retry_safe = true,
      .before_snapshot = {HttpRequest{"POST", "/drop"}},
      .after_restore = {Argv{"sh", "-c", "true"}},
      .depends_on_files = {folder.parent_path() / "weights.bin", "/opt/x"},
      .devices = {0, 1}};
  EXPECT_EQ(config.workers[1], (WorkerConfig{.name = "embed", .command = embed, .models = {"org/embedder"}}));
}

TEST(Config, TheKeysOfParkingAndOfTheEnginesOptionsAreRead) {
  const Config config = parse(R"(park_memory = "1.5G"
cpu_devices = ["1 GB", 4096]
keep_snapshots = 3
[workers.a]
model = "m"
park_after = "5m"
pinned = true
user = 1000
quantize = "FP8"
quantize_kv = "fp8"
decode_sms = 32
tuning = "../t.toml")");
  EXPECT_EQ(config.park_memory_bytes, 3 * kGiB / 2);
  EXPECT_EQ(config.cpu_device_bytes, (std::vector<uint64_t>{1'000'000'000, 4096}));
  EXPECT_EQ(config.keep_snapshots, 3);
  const EngineConfig engine{.model = "m", .fp8 = true, .fp8_kv = true, .decode_sms = 32, .tuning = "/etc/t.toml"};
  EXPECT_EQ(config.workers.at(0),
            (WorkerConfig{.name = "a", .engine = engine, .user = "1000", .park_after = 5min, .pinned = true}));
}

TEST(Config, TheKeysOfTheFrontDoorAreRead) {
  const Config config = parse(R"(api_key = ["one", "two"]
allowed_origins = ["HTTPS://Example.com:443/", "http://localhost:3000"]
trusted_proxies = ["10.128.0.0/9", "::1"]
[limits]
max_body = "1GiB"
[workers.a]
model = "m"
models = "gpt-4o"
request_timeout = "5m")");
  EXPECT_EQ(config.api_keys, (std::vector<std::string>{"one", "two"}));
  EXPECT_EQ(config.allowed_origins, (std::vector<std::string>{"https://example.com", "http://localhost:3000"}));
  EXPECT_EQ(config.limits.max_buffered_bytes, 8 * kGiB);
  EXPECT_EQ(config.workers.at(0),
            (WorkerConfig{.name = "a", .engine = {"m"}, .models = {"gpt-4o"}, .request_timeout = 5min}));
  const Network& inner = config.trusted_proxies.at(0);
  EXPECT_TRUE(inner.holds("10.200.0.1") && inner.holds("::ffff:10.128.0.0") &&
              config.trusted_proxies.at(1).holds("::1"));
  EXPECT_FALSE(inner.holds("10.127.255.255") || inner.holds("::1") || inner.holds(""));
}

TEST(Config, AnEnvFileIsReadAsPeopleSaveIt) {
  const std::map<std::string, std::string> wanted{
      {"A", "1"}, {"B", "two words"}, {"C", "a#b"}, {"D", "$x \\n"}, {"E", "a\n\"b\"\nc"}, {"F", ""}, {"export", "="}};
  const std::vector<std::string> lines{"# note",  "A=0",        "export A = 1",      "",          "B=two words  # why",
                                       "C=a#b",   "D='$x \\n'", "E=\"a\\n\\\"b\\\"", "c\" # why", "F= # none",
                                       "export=="};
  for (const char* line_end : {"\n", "\r\n", "\r"}) {
    EXPECT_EQ(parse_env_file(join(lines, line_end)), wanted);
    EXPECT_EQ(parse_env_file("\xef\xbb\xbf" + join(lines, line_end) + line_end), wanted);
  }
  for (const char* wrong : {"A=1\nhunter2\n", "A=1\nB='hunter2\n", "A=1\nB='a' hunter2"}) {
    try {
      parse_env_file(wrong);
      ADD_FAILURE() << wrong;
    } catch (const Error& error) {
      const std::string_view message = error.what();
      EXPECT_TRUE(message.starts_with("line 2 ") && message.find("hunter2") == std::string_view::npos) << message;
    }
  }
}

TEST(Config, AnErrorNamesFileLineAndKey) {
  const std::vector<std::array<std::string_view, 3>> cases{
      {"api_key = []\n", kEngine, "s.toml:1: api_key: must hold a key"},
      {"allowed_origins = \"example.com\"\n", kEngine, "s.toml:1: allowed_origins: \"example.com\" is not an origin"},
      {"trusted_proxies = \"10.0.0.0/33\"\n", kEngine, "s.toml:1: trusted_proxies: \"10.0.0.0/33\" is not an address"},
      {kEngine, "replcas = 2", R"(s.toml:3: workers.a.replcas: unknown key; did you mean "replicas"?)"},
      {kEngine, "kv_cache_bytes = 2", R"(s.toml:3: workers.a.kv_cache_bytes: unknown key; did you mean "kv_cache"?)"},
      {kEngine, "replicas = 0", "s.toml:3: workers.a.replicas: must be from 1 to 256, not 0"},
      {kEngine, "replicas = \"2\"", "s.toml:3: workers.a.replicas: must be an integer without quotes, not text"},
      {kEngine, "recovery = [\n\"cold\",\n\"snapshots\"]",
       R"(s.toml:5: workers.a.recovery[1]: "snapshots" is not one of standby, parked, snapshot, cold; did you mean "snapshot"?)"},
      {kEngine, "recovery = [\"cold\", \"cold\"]", "s.toml:3: workers.a.recovery: the route cold is named twice"},
      {kEngine, "recovery = []", "s.toml:3: workers.a.recovery: must name a route"},
      {kEngine, "recovery = [\"cold\"]\nstandby = 1", "s.toml:4: workers.a.standby: would never be used"},
      {kEngine, "device = \"cdua:0\"", "s.toml:3: workers.a.device: \"cdua:0\" is not a device"},
      {kEngine, "kv_cache = 8", "s.toml:3: workers.a.kv_cache: must be at least 1.0 KiB, not 8 B"},
      {kEngine, "hold_timeout = -1", "s.toml:3: workers.a.hold_timeout: \"-1\" is not a duration"},
      {kEngine, "hold_timeout = 60s", "s.toml:3: hold_timeout: not valid TOML"},
      {kEngine, "listen = \":1\"", "s.toml:3: workers.a.listen: belongs at the top of the file"},
      {kEngine, "ready = \"tcp\"", "s.toml:3: workers.a.ready: is for workers that have a `command`"},
      {kEngine, "command = [\"p\"]", "s.toml:2: workers.a.model: a worker has a `model` or a `command`, not both"},
      {kCommand, "threads = 2", "s.toml:3: workers.a.threads: is for workers that have a `model`"},
      {kCommand, "devices = [0]\ngpus = 2", "s.toml:4: workers.a.gpus: must be 1"},
      {kCommand, "devices = [0]\ndevice = \"cpu\"", "s.toml:3: workers.a.devices: give `device` or `devices`"},
      {kCommand, "canary = {path = \"/\", pointer = \"a\"}",
       "s.toml:3: workers.a.canary.pointer: must be a JSON pointer"},
      {kCommand, "warmup = [{pth = \"/\"}]", R"(s.toml:3: workers.a.warmup[0].pth: unknown key; did you mean "path"?)"},
      {kCommand, "warmup = [{path = \"/\", headers = {A = \"1\\r\\nB: 2\"}}]",
       "s.toml:3: workers.a.warmup[0].headers.A: must be one line"},
      {kCommand, "after_restore = [{command = [\"p\"], path = \"/\"}]",
       "s.toml:3: workers.a.after_restore[0].path: a hook is a command or a request"},
      {kCommand, "preset = \"vlm\"",
       R"(s.toml:3: workers.a.preset: "vlm" is not one of vllm, sglang, llama-server; did you mean "vllm"?)"},
      {kCommand, "models = [\"b\"]\n[workers.b]\nmodel = \"m\"",
       "s.toml:3: workers.a.models: \"b\" already selects the worker b"},
      {"[workers.a]\n", "command = \"p --flag\"", "s.toml:2: workers.a.command: must be a list"},
      {"[workers.a]\n", "replicas = 1", "s.toml:1: workers.a: needs a `model` or a `command`"},
      {"[workers.\"../a\"]\n", "model = \"m\"", "s.toml:1: workers.../a: a worker's name is"},
      {"[workers.\"a\\nb\"]\n", "model = \"m\"", "s.toml:1: workers.a\\nb: a worker's name is"},
      {"[workers.llama-3.2]\n", "model = \"m\"",
       R"(s.toml:1: workers.llama-3.2: a name with a dot needs quotes: [workers."llama-3.2"])"},
      {"[worker.a]\n", "model = \"m\"", R"(s.toml:1: worker: unknown key; did you mean "workers"?)"},
      {"[[workers]]\n", "model = \"m\"", "s.toml:1: workers: needs a table for each worker"},
      {"max_body = 1\n", kEngine, "s.toml:1: max_body: belongs under [limits]"},
      {"listen = \"host:65536\"\n", kEngine, "s.toml:1: listen: \"host:65536\" is not an address"},
      {"api_key_file = \"/no/such\"\n", kEngine, "s.toml:1: api_key_file: cannot open /no/such"},
      {"\xff\xfe", "[", "s.toml: this is UTF-16"},
      {"", "", "s.toml: needs a table for each worker"}};
  for (const auto& [start, rest, message] : cases) EXPECT_EQ(refusal(start, rest).substr(0, message.size()), message);
}

TEST(Config, ErrorsDoNotShowSecrets) {
  EXPECT_EQ(refusal("api_key = \"hunter 2\"\n", kEngine),
            "s.toml:1: api_key: the key must be one word of printable ASCII");
  EXPECT_EQ(refusal(kCommand, "env.KEY = [\"hunter2\"]"),
            "s.toml:3: workers.a.env.KEY: must be text in quotes, not a list");
}

TEST(Config, ByteOrderMarkAndLineEndsChangeNothing) {
  const std::string clean = std::string(kCommand) + "canary = {path = \"/\", body = '''a\nb'''}\n";
  std::string windows = "\xef\xbb\xbf";
  for (const std::string_view line : split(clean, '\n')) windows += formatted("{}\r\n", line);
  EXPECT_EQ(parse(windows).workers, parse(clean).workers);
}

TEST(Config, ExpandsTheHomeFolder) {
  ::setenv("HOME", "/home/me", 1);
  EXPECT_EQ(parse("[workers.a]\nmodel = \"~/m\"").workers[0].engine.model, "/home/me/m");
  const CommandConfig command = *parse("[workers.a]\ncommand = [\"~/bin/p\", \"~\"]\ncwd = \"~\"").workers[0].command;
  EXPECT_EQ(command.argv, (Argv{"/home/me/bin/p", "~"}));
  EXPECT_EQ(command.cwd, "/home/me");
  EXPECT_EQ(parse(kCommand).workers[0].command->cwd, "/etc/my café");
}

CommandConfig command_of(const std::string& keys) {
  return *parse_config("[workers.a]\n" + keys, "s.toml").workers.front().command;
}

TEST(Config, VllmIsRecognisedAndGivenWhatItLacks) {
  const CommandConfig vllm = command_of(R"(command = ["bin/vllm", "serve", "org/m", "--api_key=k"])");
  EXPECT_EQ(join(vllm.argv, " "), "bin/vllm serve org/m --api_key=k --host 127.0.0.1 --port ${PORT}");
  EXPECT_EQ(vllm.served_names, Argv{"org/m"});
  EXPECT_EQ(vllm.ready.text, "/health");
  EXPECT_EQ(vllm.canary->request.headers.front().second, "Bearer k");
  EXPECT_TRUE(vllm.slabs && vllm.after_restore.empty() && !vllm.env.contains("VLLM_SERVER_DEV_MODE"));

  const CommandConfig own =
      command_of(R"(command = ["vllm", "serve", "m", "--served-model-name", "x", "y", "--port=${PORT}"]
ready = "tcp"
slabs = false)");
  EXPECT_EQ(own.served_names, (Argv{"x", "y"}));
  EXPECT_EQ(own.argv.back(), "127.0.0.1");
  EXPECT_TRUE(own.ready.kind == Readiness::Kind::kTcp && !own.slabs);
  EXPECT_EQ(command_of(R"(command = ["vllm", "bench", "serve"])").argv.size(), 3);
}

TEST(Config, VllmsPresetUsesSleepModeOnlyWithoutSlabs) {
  const std::string keys = "command = [\"vllm\", \"serve\", \"m\"]\npreset = \"vllm\"\n";
  EXPECT_TRUE(command_of(keys).before_snapshot.empty());
  const CommandConfig vllm = command_of(keys + "slabs = false");
  EXPECT_EQ(vllm.argv.back(), "--enable-sleep-mode");
  EXPECT_EQ(std::get<HttpRequest>(vllm.after_restore.at(1)).body, R"({"method":"reload_weights"})");
  EXPECT_TRUE(is_public(vllm, "/v1/models") && !is_public(vllm, "/sleep"));
}

TEST(Config, VllmHoldsMoreThanCacheIfClientsMayLoadAdapters) {
  const std::string keys = "command = [\"vllm\", \"serve\", \"m\"]\n";
  EXPECT_TRUE(command_of(keys).holds_only_cache);
  EXPECT_FALSE(command_of(keys + "env = {VLLM_ALLOW_RUNTIME_LORA_UPDATING = \"1\"}").holds_only_cache);
}

TEST(Config, VllmGetsNoSlabsWhereItMayShareGpuMemory) {
  for (const std::string flag : {"--config=f.yaml", "--kv-transfer-config={}"})
    EXPECT_FALSE(command_of(R"(command = ["vllm", "serve", "m", ")" + flag + "\"]").slabs) << flag;
  EXPECT_TRUE(command_of(R"(command = ["vllm", "serve", "m", "-tp", "1"])").slabs);
}

TEST(Config, SglangIsRecognisedAndGivenWhatItLacks) {
  const CommandConfig sglang = command_of(R"(command = ["bin/sglang", "serve", "org/m", "--api-key", "k"])");
  EXPECT_EQ(join(sglang.argv, " "), "bin/sglang serve org/m --api-key k --host 127.0.0.1 --port ${PORT}");
  EXPECT_EQ(sglang.served_names, Argv{"org/m"});
  EXPECT_EQ(sglang.canary->request.headers.front().second, "Bearer k");
  EXPECT_TRUE(sglang.slabs && sglang.repeats_inference && sglang.ready.text == "/health");

  const CommandConfig own =
      command_of(R"(command = ["python", "-m", "sglang.launch_server", "--model-path", "m", "--tp", "2"]
env = {SGLANG_PYSPY_DUMP_BEFORE_CRASH = "1"})");
  EXPECT_TRUE(own.served_names == Argv{"m"} && own.gpus == 2);
  EXPECT_EQ(own.env.at("SGLANG_PYSPY_DUMP_BEFORE_CRASH"), "1");
  EXPECT_EQ(command_of("command = [\"start.sh\"]\npreset = \"sglang\"").engine, KnownEngine::kSglang);
}

TEST(Config, SglangHoldsMoreThanCacheOnceAClientHasChangedIt) {
  for (const char* path : {"/update_weights_from_disk", "/load_lora_adapter", "/open_session", "/v1/responses"})
    EXPECT_TRUE(leaves_state(KnownEngine::kSglang, path)) << path;
  EXPECT_FALSE(leaves_state(KnownEngine::kSglang, "/v1/chat/completions"));
}

TEST(Config, VllmsFlagsGiveItsNumberOfGpus) {
  const auto vllm = [](const std::string& flags, const std::string& keys = "") {
    const CommandConfig command = command_of(R"(command = ["vllm", "serve", "m", )" + flags + "]\n" + keys);
    return std::tuple(gpu_count(command), command.slabs, sees_only_own_gpus(command));
  };
  EXPECT_EQ(vllm(R"("-tp=2")"), std::tuple(2, true, false));
  EXPECT_EQ(vllm(R"("--tensor_parallel_size", "4", "-pp", "2")"), std::tuple(8, true, false));
  EXPECT_EQ(vllm(R"("-tp", "2")", "devices = [3, 1]"), std::tuple(2, true, false));
  EXPECT_EQ(vllm(R"("-tp", "2")", "devices = [0, 1, 2]"), std::tuple(3, true, true));
  EXPECT_EQ(vllm(R"("-tp", "2")", R"(env = {CUDA_VISIBLE_DEVICES = "2,3"})"), std::tuple(1, false, false));
  for (const char* unknown : {R"("-tp", "8", "--nnodes", "2")", R"("-tp", "8", "--distributed-executor-backend=ray")",
                              R"("-tp", "many")", R"("-tp")", R"("-tp", "200", "-pp", "200")"})
    EXPECT_EQ(vllm(unknown), std::tuple(1, false, false)) << unknown;
}

TEST(Config, SglangsFlagsGiveItsNumberOfGpus) {
  const auto sglang = [](const std::string& flags) {
    const CommandConfig command = command_of(R"(command = ["sglang", "serve", "m", )" + flags + "]");
    return std::tuple(gpu_count(command), command.slabs);
  };
  EXPECT_EQ(sglang(R"("--tp-size", "2", "--dp", "2", "--pp-size=2")"), std::tuple(8, true));
  EXPECT_EQ(sglang(R"("--tp", "4", "--dp", "2", "--enable-dp-attention")"), std::tuple(4, true));
  for (const char* no_slabs : {R"("--tp", "2", "--base-gpu-id", "4")", R"("--config", "a.yaml")",
                               R"("--enable-memory-saver")", R"("--disaggregation-mode", "decode")"})
    EXPECT_EQ(sglang(no_slabs), std::tuple(1, false)) << no_slabs;
}

TEST(Config, LlamaServerIsRecognisedAndGivenWhatItLacks) {
  const CommandConfig plain = command_of(R"(command = ["bin/llama-server", "-m", "a/b.gguf", "--api-key", "k,l"])");
  EXPECT_EQ(join(plain.argv, " "), "bin/llama-server -m a/b.gguf --api-key k,l --host 127.0.0.1 --port ${PORT}");
  EXPECT_EQ(plain.served_names, Argv{"b.gguf"});
  EXPECT_EQ(plain.canary->request.headers.front().second, "Bearer k");
  EXPECT_TRUE(plain.ready.text == "/health" && plain.liveness == "/health" && plain.repeats_inference);

  const CommandConfig own = command_of(R"(command = ["nice", "llama-server", "-a", "x, y", "--api-prefix", "/p"]
retry_safe = false)");
  EXPECT_EQ(own.served_names, (Argv{"x", "y"}));
  EXPECT_TRUE(own.ready.text == "/p/health" && own.canary->request.path == "/p/v1/completions");
  EXPECT_FALSE(own.repeats_inference);
  EXPECT_EQ(command_of(R"(command = ["llama-server", "-hf", "org/m:Q4_0"])").served_names, Argv{"org/m:Q4_0"});
}

TEST(Config, AProgramThatOnlyNamesLlamaServerKeepsItsArguments) {
  const std::string keys = R"(command = ["python", "-m", "proxy", "--backend", "bin/llama-server"])";
  EXPECT_EQ(command_of(keys).engine, KnownEngine::kNone);
  const CommandConfig preset = command_of(keys + "\npreset = \"llama-server\"");
  EXPECT_TRUE(preset.engine == KnownEngine::kLlamaServer && preset.argv.size() == 5 && preset.served_names.empty());
}

TEST(Flags, ListenAddresses) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"80", "127.0.0.1:80"}, {":0", "127.0.0.1:0"}, {"0.0.0.0", "0.0.0.0:8000"},
      {"[::]:1", "[::]:1"},   {"::1", "[::1]:8000"}, {"http://localhost:81/", "localhost:81"}};
  for (const auto& [text, address] : cases) EXPECT_EQ(to_string(parse_listen_address(text)), address);
  for (const char* text : {"", "a b:1", "host:", "host:-1", "1.2.3:4", "a:1:2", "[::1:80", "99999"}) {
    EXPECT_THROW(parse_listen_address(text), Error) << text;
  }
}

TEST(Flags, DevicesAndRoutes) {
  EXPECT_EQ(parse_device("CUDA"), "cuda:0");
  EXPECT_EQ(parse_device("cpu:01"), "cpu:1");
  EXPECT_EQ(parse_device("gpu-AB12-cd"), "GPU-ab12-cd");
  EXPECT_THROW(parse_device("cuda:-1"), Error);
  EXPECT_EQ(parse_routes("Cold, standby"), (std::vector{Route::kCold, Route::kStandby}));
  EXPECT_THROW(parse_routes(""), Error);
}

TEST(Flags, AWorkerBuiltInCodeGetsTheFilesDefaultsAndChecks) {
  WorkerConfig worker{.name = worker_name_for("~/.my model/"), .engine = {"m"}, .recovery = {Route::kParked}};
  complete_worker(worker, {}, "/");
  EXPECT_EQ(worker, parse("[workers.my-model]\nmodel = \"m\"\nrecovery = \"parked\"").workers[0]);
  EXPECT_EQ(worker.parked, 1);
  EXPECT_THROW(complete_worker(worker, {.standby = 1}, "/"), Error);
  EXPECT_THROW(complete_worker(worker, {.parked = -1}, "/"), Error);
}

}  // namespace
}  // namespace stoker

#pragma once

#include <array>
#include <csignal>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/clock.h"
#include "base/file.h"
#include "base/units.h"

namespace stoker {

// The ways back to a serving instance, in the order that is tried until they have been measured.
enum class Route : uint8_t { kStandby, kParked, kSnapshot, kCold };

std::string_view to_string(Route route);

// The keys of a worker that runs the built-in engine.
struct EngineConfig {
  std::string model;    // as written: a hub name, or a folder that is relative to Config::folder
  int max_context = 0;  // 0: the model's own, or as much as the KV cache holds
  int max_sequences = 256;
  int max_step_tokens = 0;      // 0: by the kind of device
  int threads = 0;              // 0: one for each core
  uint64_t kv_cache_bytes = 0;  // 0: by the memory that is free
  bool fp8 = false;
  bool fp8_kv = false;
  int decode_sms = 0;  // 0: prefill and decode share the whole GPU
  fs::path tuning;     // absolute; empty for the state folder's

  bool operator==(const EngineConfig&) const = default;
};

// A request that Stoker itself sends to a program.
struct HttpRequest {
  std::string method = "GET";  // in a file: POST if there is a body
  std::string path = "/";      // with its query
  std::string body;
  std::vector<std::pair<std::string, std::string>> headers;

  bool operator==(const HttpRequest&) const = default;
};

// A program and its arguments. No shell is implied, and "${PORT}" is still to be replaced.
using Argv = std::vector<std::string>;
using Hook = std::variant<HttpRequest, Argv>;

struct Readiness {
  enum class Kind : uint8_t { kTcp, kHttp, kNotify, kLog };

  Kind kind = Kind::kTcp;
  std::string text;  // the path for kHttp, a part of the line for kLog

  bool operator==(const Readiness&) const = default;
};

struct CanaryConfig {
  HttpRequest request;
  std::string pointer;          // a valid JSON pointer to the part of the answer to compare; empty for the whole body
  bool may_be_refused = false;  // then the status is its answer: a preset cannot know that the model generates text

  bool operator==(const CanaryConfig&) const = default;
};

// The inference engines whose commands Stoker recognises.
enum class KnownEngine : uint8_t { kNone, kVllm, kSglang, kLlamaServer };

// The keys of a worker that runs any program. A `preset` has already been merged in.
struct CommandConfig {
  Argv argv;
  std::map<std::string, std::string> env;  // added to the supervisor's, `env_file` included; the values may be secrets
  fs::path cwd;                            // absolute; Config::folder if not given
  Readiness ready;
  std::vector<HttpRequest> warmup;
  std::optional<CanaryConfig> canary;
  std::string liveness;  // a path; empty for no probe
  Duration liveness_interval = std::chrono::seconds(10);
  int stop_signal = SIGTERM;
  Duration stop_timeout = std::chrono::seconds(10);
  std::string path_prefix;                // empty, or "/like/this" with no slash at the end
  std::vector<std::string> public_paths;  // see is_public()
  bool retry_safe = false;
  std::vector<Hook> before_snapshot;
  std::vector<Hook> after_restore;
  std::vector<fs::path> depends_on_files;  // absolute
  std::vector<fs::path> ignore_files;      // absolute, perhaps with wildcards
  std::vector<std::string> ignore_env;     // names, perhaps with wildcards
  std::vector<int> devices;                // GPU indexes; if there are any, WorkerConfig::device is "auto"
  int gpus = 0;                            // it uses so many of the first GPUs that it sees; 0 if that is not known
  bool slabs = true;                       // its large GPU allocations outlive its processes

  // Only a preset sets these.
  KnownEngine engine = KnownEngine::kNone;
  bool repeats_inference = false;         // such requests are sent again, and their streams continued
  std::vector<std::string> served_names;  // the engine's own names for its model
  bool holds_only_cache = false;          // a copy of its snapshot is as good as a replica that has served

  bool operator==(const CommandConfig&) const = default;
};

// Whether clients may reach a path of the program: any, unless `public_paths` lists those that they may reach, each
// with what lies below it. The path is the one that the program would see, without its query.
bool is_public(const CommandConfig& command, std::string_view path);

size_t gpu_count(const CommandConfig& command);
// Whether it may use every GPU that it sees, and so is shown only its own.
bool sees_only_own_gpus(const CommandConfig& command);
// Whether it has several GPUs, or tells NCCL to put several ranks on one.
bool has_ranks(const CommandConfig& command);
// Empty unless it has ranks, and its keys rule out checkpointing them.
std::string why_no_checkpoint_of_ranks(const CommandConfig& command);

struct WorkerConfig {
  std::string name;
  EngineConfig engine;  // unused if there is a `command`
  std::optional<CommandConfig> command;
  std::string device = "auto";      // or "cpu", "cpu:N", "cuda:N", "GPU-<uuid>"
  std::string user;                 // "NAME" or "NAME:GROUP", or numbers; empty for the supervisor's own
  std::vector<std::string> models;  // names that select the worker, besides its own

  Duration park_after{};  // of idleness; 0 for never
  bool pinned = false;    // it is not parked to make room for others

  int replicas = 1;
  int standby = 0;              // if not given: 1 when `recovery` names the route, else 0
  int parked = 0;               // likewise
  std::vector<Route> recovery;  // empty: all routes, fastest first

  Duration hold_timeout = std::chrono::seconds(60);
  Duration request_timeout{};  // 0 for none
  Duration start_timeout = std::chrono::minutes(10);
  Duration stall_timeout = std::chrono::seconds(30);
  Duration driver_timeout = std::chrono::seconds(60);
  int restart_limit = 10;  // failures in a row before the worker is `failed`
  Duration restart_backoff = std::chrono::milliseconds(100);

  bool operator==(const WorkerConfig&) const = default;
};

struct Limits {
  uint64_t max_body_bytes = 16 * kMiB;
  uint64_t max_header_bytes = 64 * kKiB;
  int max_json_depth = 64;
  int max_connections = 4096;
  int max_queue = 2048;                               // requests of one worker, waiting or running
  Duration read_timeout = std::chrono::seconds(30);   // for a request's head to arrive, and again for its body
  Duration write_timeout = std::chrono::seconds(60);  // for a client that has stopped reading
  Duration idle_timeout = std::chrono::seconds(120);  // between the requests of a connection
  uint64_t max_buffered_bytes = 128 * kMiB;           // of all bodies together

  bool operator==(const Limits&) const = default;
};

struct ListenAddress {
  std::string host = "127.0.0.1";  // without brackets
  uint16_t port = 8000;            // 0: any that is free

  bool operator==(const ListenAddress&) const = default;
};

std::string to_string(const ListenAddress& address);  // "127.0.0.1:8000", "[::1]:8000"

// A range of addresses. One of IPv4 is kept as IPv6 maps it.
struct Network {
  bool holds(const std::string& numeric_address) const;

  std::array<uint8_t, 16> address{};
  int prefix_bits = 128;
};

struct Config {
  static constexpr uint64_t kHalfOfTheHost = UINT64_MAX;

  fs::path file;     // empty for `stoker serve`
  std::string text;  // the file's, as it was read
  fs::path folder;   // what relative paths are relative to
  ListenAddress listen;
  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_origins;  // in lower case, or "*"
  std::vector<Network> trusted_proxies;
  bool access_log = false;
  bool json_logs = false;
  Duration drain_timeout = std::chrono::seconds(30);
  uint64_t park_memory_bytes = kHalfOfTheHost;  // of RAM for the regions of parked workers; more go to disk
  std::vector<uint64_t> cpu_device_bytes;       // the budgets of cpu:0, cpu:1 and so on
  int keep_snapshots = 0;                       // of each worker; 0 for all
  Limits limits;
  std::vector<WorkerConfig> workers;  // in the file's order
};

// These throw a bad-input Error that names the file, line and key.
Config load_config(const fs::path& file);
Config parse_config(std::string_view text, const fs::path& file);

// For a worker that is described by flags. These throw a bad-input Error that says what would be right.
std::vector<Route> parse_routes(std::string_view text);     // "standby,snapshot"
std::string parse_device(std::string_view text);            // as WorkerConfig::device spells it
ListenAddress parse_listen_address(std::string_view text);  // "HOST:PORT", "[::1]:8000", "HOST", ":8000", "8000"
Readiness parse_readiness(std::string_view text);           // "/health", "tcp", "notify", "log:TEXT"
bool means_fp8(std::string_view quantize);                  // "fp8" or "none"

// True for a command whose routes include the snapshot.
bool may_be_snapshotted(const WorkerConfig& worker);

// The spares that were asked for in so many words.
struct SpareCounts {
  std::optional<int> standby;
  std::optional<int> parked;
};

// Does for a worker built in code what loading does for one in a file: sets `standby`, `parked` and an empty `cwd`,
// and checks the name, the ranges and how the keys combine.
void complete_worker(WorkerConfig& worker, const SpareCounts& spares, const fs::path& folder);

// A valid worker's name for a model or program: "org/SmolLM2-135M" gives "SmolLM2-135M".
std::string worker_name_for(std::string_view model_or_program);

}  // namespace stoker

#include "tools/bench/service/subject.h"

#include <algorithm>

#include "base/install.h"
#include "base/json.h"
#include "base/text.h"
#include "config/setting.h"
#include "supervisor/driver/driver.h"
#include "supervisor/http/client.h"
#include "supervisor/process/run_program.h"

namespace stoker::bench {
namespace {

using Keys = std::map<std::string, std::string>;

// TOML's strings have JSON's escapes.
std::string toml_text(const std::string& text) { return to_text(Json(text)); }

template <typename Texts>
std::string toml_list(const Texts& texts) {
  return to_text(Json(std::vector<std::string>(texts.begin(), texts.end())));
}

std::string toml_value(const Setting& value) {
  if (value.type == Setting::Type::kText) return toml_text(value.value);
  if (value.type == Setting::Type::kList) return "[" + join(value.each(toml_value), ", ") + "]";
  if (value.type != Setting::Type::kTable) return value.value;
  std::vector<std::string> members;
  members.reserve(value.children.size());
  for (const Setting& member : value.children) members.push_back(toml_text(member.name) + " = " + toml_value(member));
  return "{" + join(members, ", ") + "}";
}

// A worker's table, and what its relative paths are relative to.
struct Source {
  Keys keys;
  fs::path folder = fs::current_path();
};

const WorkerConfig& choose_worker(const Config& config, const std::string& name) {
  if (name.empty() && config.workers.size() == 1) return config.workers.front();
  std::vector<std::string> names;
  for (const WorkerConfig& worker : config.workers) {
    if (worker.name == name) return worker;
    names.push_back(worker.name);
  }
  if (name.empty()) fail_input("give --worker; {} has {}", config.file.string(), join(names, ", "));
  fail_input("{} has no worker \"{}\"; it has {}", config.file.string(), name, join(names, ", "));
}

Source from_file(const fs::path& file, const std::string& name) {
  const Config config = load_config(file);
  const WorkerConfig& worker = choose_worker(config, name);
  const Setting top = parse_toml(read_file(file), file);
  Source source{.folder = config.folder};
  for (const Setting& key : top.find("workers")->find(worker.name)->children) source.keys[key.name] = toml_value(key);
  for (const char* key :
       {"replicas", "standby", "parked", "recovery", "park_after", "pinned", "path_prefix", "public_paths"}) {
    source.keys.erase(key);
  }
  if (!worker.engine.tuning.empty()) source.keys["tuning"] = toml_text(worker.engine.tuning);
  if (worker.command) {
    source.keys["cwd"] = toml_text(worker.command->cwd);
    if (source.keys.contains("depends_on_files")) {
      source.keys["depends_on_files"] = toml_list(worker.command->depends_on_files);
    }
  }
  return source;
}

Source from_flags(const Options& options) {
  Source source;
  if (options.command.empty()) {
    source.keys["model"] = toml_text(options.model);
    return source;
  }
  source.keys["command"] = toml_list(options.command);
  source.keys["cwd"] = toml_text(source.folder);
  if (!options.ready.empty()) {
    const Readiness ready = parse_readiness(options.ready);
    const bool by_log = ready.kind == Readiness::Kind::kLog;
    source.keys["ready"] = by_log ? formatted("{{log = {}}}", toml_text(ready.text)) : toml_text(options.ready);
  }
  if (!options.request_path.empty()) {
    const std::string body = options.request_body.empty() ? "" : ", body = " + toml_text(options.request_body);
    source.keys["warmup"] = formatted("[{{path = {}{}}}]", toml_text(options.request_path), body);
  }
  return source;
}

void add_engine_flags(const Options& options, Keys& keys) {
  Keys given;
  if (!options.quantize.empty()) given["quantize"] = toml_text(options.quantize);
  if (!options.quantize_kv.empty()) given["quantize_kv"] = toml_text(options.quantize_kv);
  if (!options.tuning.empty()) given["tuning"] = toml_text(expand_path(options.tuning, fs::current_path()));
  if (options.decode_sms) given["decode_sms"] = std::to_string(*options.decode_sms);
  if (options.max_step_tokens) given["max_step_tokens"] = std::to_string(*options.max_step_tokens);
  if (!given.empty() && keys.contains("command")) {
    fail_input("--quantize, --quantize-kv, --tuning, --decode-sms and --max-step-tokens are for the built-in engine");
  }
  for (const auto& [key, value] : given) keys[key] = value;
}

Source choose_source(const Options& options, const std::string& worker_name) {
  const int given = !options.model.empty() + !options.config_file.empty() + !options.command.empty();
  if (given != 1) fail_input("give one of: a model, a config file with -c, or a command after `--`");
  if (!options.request_path.empty() && !options.request_path.starts_with('/')) {
    fail_input("--request must be a path, like /v1/completions");
  }
  Source source = options.config_file.empty() ? from_flags(options) : from_file(options.config_file, worker_name);
  if (!options.device.empty()) {
    source.keys["device"] = toml_text(parse_device(options.device));
    source.keys.erase("devices");
  }
  add_engine_flags(options, source.keys);
  const std::string timeout = formatted(R"("{:.0f}ms")", to_ms(options.timeout));
  source.keys["start_timeout"] = source.keys["hold_timeout"] = timeout;
  source.keys["restart_limit"] = "1000";
  // A request that is sent at the kill can still reach the dying program's socket.
  if (source.keys.contains("command")) source.keys["retry_safe"] = "true";
  return source;
}

CanaryConfig choose_question(const Options& options, const CommandConfig& command) {
  CanaryConfig question;
  if (!options.request_path.empty()) {
    question.request = {options.request_body.empty() ? "GET" : "POST", options.request_path, options.request_body};
  } else if (command.canary) {
    question = *command.canary;
  } else {
    fail_input("give --request, or a `canary` in the config, so that there is an answer to time and compare");
  }
  if (!options.pointer.empty()) question.pointer = options.pointer;
  if (!question.pointer.empty() && !question.pointer.starts_with('/')) {
    fail_input("--pointer must be a JSON pointer, like /choices/0/text");
  }
  return question;
}

Task<Model> find_model(std::string name, fs::path base) {
  const std::vector<std::string> argv{own_program("stoker-model"), name, base};
  const RunOptions show_progress{.inherit_errors = true};
  const ProgramResult result = co_await run_program(argv, kNever, show_progress);
  const Json answer = parse_json(result.output, "the answer of stoker-model");
  if (answer.contains("error")) {
    throw Error(answer["error"], answer.value("bad_input", false) ? Error::Kind::kBadInput : Error::Kind::kFailed);
  }
  co_return read_model(answer.at("folder").get<std::string>());
}

// The driver's helpers end with this call: while any process has the GPU open, others start sooner.
Task<std::optional<Gpu>> find_gpu(const WorkerConfig& worker) {
  const bool lacks_cuda = !worker.command && !fs::exists(own_program("stoker-cuda.so"));
  if (worker.device.starts_with("cpu") || (worker.device == "auto" && lacks_cuda)) co_return std::nullopt;
  const bool by_index = worker.command && !worker.command->devices.empty();
  const std::string device = by_index ? formatted("cuda:{}", worker.command->devices.front()) : worker.device;
  Driver driver;
  const std::vector<Gpu> gpus = co_await driver.gpus();
  for (const Gpu& gpu : gpus) {
    if (device == "auto" || device == formatted("cuda:{}", gpu.index) || to_lower(device) == to_lower(gpu.uuid)) {
      co_return gpu;
    }
  }
  if (device == "auto") co_return std::nullopt;
  fail_input("there is no device {}{}", device, gpus.empty() ? ": " + driver.why_no_gpus() : "");
}

// An OpenAI-style response has an id and a time that differ each time, so by default only its choices count.
std::string comparable_part(const std::string& body, const std::string& pointer) {
  const Json answer = Json::parse(body, nullptr, false);
  const Json::json_pointer place(pointer.empty() ? "/choices" : pointer);
  if (answer.contains(place)) return to_text(answer.at(place));
  if (!pointer.empty()) fail("the answer has nothing at {}: {:.200}", pointer, body);
  return body;
}

}  // namespace

std::string Subject::config_text(Route route, const Arrangement& arrangement) const {
  Keys all = arrangement.keys;
  all.insert(keys.begin(), keys.end());
  const bool by_spare = route == Route::kStandby || route == Route::kParked;  // which is made from the snapshot
  all["recovery"] = formatted(R"(["{}"{}])", to_string(route), by_spare ? R"(, "snapshot")" : "");
  std::string table;
  for (const auto& [key, value] : all) table += formatted("{} = {}\n", key, value);

  std::string text = arrangement.settings;
  text += "listen = \"127.0.0.1:0\"\n[limits]\nmax_connections = 1000000\nmax_queue = 1000000\n";
  if (!arrangement.twin) return text + formatted("[workers.{}]\n{}", kWorkerName, table);
  for (const char* twin : {kWorkerName, kTwinName}) {
    text += formatted("[workers.{}]\n{}", twin, table);
    if (worker.command) text += formatted("path_prefix = \"/{}\"\n", twin);
  }
  return text;
}

Task<Subject> find_subject(const Options& options, std::string worker_name) {
  const Source source = choose_source(options, worker_name);
  Subject subject{.keys = source.keys};
  subject.worker = parse_config(subject.config_text(Route::kCold), source.folder / "the flags").workers.front();
  if (subject.worker.command) {
    subject.name = join(subject.worker.command->argv, " ");
    subject.question = choose_question(options, *subject.worker.command);
  } else {
    if (!options.ready.empty() || !options.request_path.empty() || !options.pointer.empty()) {
      fail_input("--ready, --request and --pointer are for a command, not for the built-in engine");
    }
    subject.name = subject.worker.engine.model;
    subject.model = co_await find_model(subject.name, source.folder);
    subject.model->architecture.fp8 = subject.worker.engine.fp8;
    subject.model->architecture.fp8_kv = subject.worker.engine.fp8_kv;
    subject.keys["model"] = toml_text(subject.model->folder);
  }
  subject.gpu = co_await find_gpu(subject.worker);
  co_return subject;
}

int max_context(const Subject& subject) {
  if (!subject.model) return std::numeric_limits<int>::max();
  const int configured = subject.worker.engine.max_context;
  return configured != 0 ? configured : subject.model->architecture.max_positions;
}

// Shorter than a page, so that the prefix cache never answers it.
Ask probe_of(const Model& model) {
  constexpr int kPromptTokens = 16;
  constexpr int kAnswerTokens = 4;
  static_assert(kPromptTokens + kAnswerTokens < KvLayout::kPageTokens);
  return {random_prompt(kPromptTokens, model.architecture.vocab, 0), kAnswerTokens};
}

Reply reply_of(const Answer& answer) { return {answer.arrivals.at(0), to_text(Json(answer.tokens))}; }

Task<Reply> probe(const Subject& subject, uint16_t port, Instant deadline, const char* worker) {
  if (subject.model) {
    Ask ask = probe_of(*subject.model);
    if (worker != nullptr) ask.model = worker;
    const Answer answer = co_await complete(port, ask, deadline);
    co_return reply_of(answer);
  }
  HttpRequest request = subject.question.request;
  if (worker != nullptr) request.path.insert(0, formatted("/{}", worker));
  const HttpResponse response = co_await send_request(port, request, deadline);
  Reply reply{.arrived = Clock::now()};
  if (response.status / 100 != 2) {
    fail("{} {} got the status {}: {:.300}", request.method, request.path, response.status, response.body);
  }
  reply.text = comparable_part(response.body, subject.question.pointer);
  co_return reply;
}

void require_same(const Reply& reply, const Reply& before) {
  if (reply.text != before.text) fail("the answer is {:.200}, and was {:.200} before", reply.text, before.text);
}

}  // namespace stoker::bench

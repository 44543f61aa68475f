#include "cli/serve_flags.h"

#include "config/engines.h"

namespace stoker {
namespace {

void describe_command(const ServeFlags& flags, WorkerConfig& worker) {
  if (!flags.model.empty()) fail_input("give a model or a command after `--`, not both");
  for (const auto& [flag, given] : {std::pair{"--max-context", flags.max_context != 0},
                                    {"--kv-cache", !flags.kv_cache.empty()},
                                    {"--quantize", !flags.quantize.empty()},
                                    {"--quantize-kv", !flags.quantize_kv.empty()},
                                    {"--tuning", !flags.tuning.empty()},
                                    {"--decode-sms", flags.decode_sms != 0}}) {
    if (given) fail_input("{} is for the built-in engine, not for a command", flag);
  }
  worker.command.emplace().argv = flags.command;
  if (!flags.ready.empty()) worker.command->ready = parse_flag("--ready", flags.ready, parse_readiness);
}

void describe_engine(const ServeFlags& flags, WorkerConfig& worker) {
  if (flags.model.empty()) fail_input("give a model (a hub name or a folder), or a command after `--`");
  if (!flags.ready.empty())
    fail_input("--ready is for a command after `--`; the built-in engine says when it is ready");
  worker.engine.model = flags.model;
  worker.engine.max_context = flags.max_context;
  if (!flags.kv_cache.empty()) worker.engine.kv_cache_bytes = parse_flag("--kv-cache", flags.kv_cache, parse_bytes);
  if (!flags.quantize.empty()) worker.engine.fp8 = parse_flag("--quantize", flags.quantize, means_fp8);
  if (!flags.quantize_kv.empty()) worker.engine.fp8_kv = parse_flag("--quantize-kv", flags.quantize_kv, means_fp8);
  if (!flags.tuning.empty()) worker.engine.tuning = expand_path(flags.tuning, fs::current_path());
  worker.engine.decode_sms = flags.decode_sms;
}

}  // namespace

Config config_from(const ServeFlags& flags) {
  Config config;
  config.folder = fs::current_path();
  config.listen = {flags.host, flags.port};
  if (!flags.api_key.empty()) config.api_keys = {flags.api_key};

  WorkerConfig& worker = config.workers.emplace_back();
  if (flags.command.empty()) {
    describe_engine(flags, worker);
  } else {
    describe_command(flags, worker);
  }
  worker.name = flags.name.empty() ? worker_name_for(worker.command ? flags.command.front() : flags.model) : flags.name;
  worker.device = parse_flag("--device", flags.device, parse_device);
  if (!flags.recovery.empty()) worker.recovery = parse_flag("--recovery", flags.recovery, parse_routes);
  if (!flags.park_after.empty()) worker.park_after = parse_flag("--park-after", flags.park_after, parse_duration);
  worker.user = flags.user;
  worker.replicas = flags.replicas;
  apply_preset(engine_of(flags.command), worker, {.ready = !flags.ready.empty()});
  complete_worker(worker, flags.spares, config.folder);
  return config;
}

}  // namespace stoker

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "config/config.h"
#include "supervisor/async/task.h"
#include "supervisor/driver/gpu.h"
#include "tools/bench/service/completions.h"
#include "tools/bench/service/options.h"
#include "worker/model/model.h"

namespace stoker::bench {

// The names of the workers in a config that is written here.
inline constexpr const char* kWorkerName = "bench";
inline constexpr const char* kTwinName = "twin";

// What a row changes in the config. Values are TOML.
struct Arrangement {
  std::string settings;                     // lines for the top level
  std::map<std::string, std::string> keys;  // in place of the worker's own
  bool twin = false;                        // there is a second worker like it
};

// The worker that is measured.
struct Subject {
  // A whole config, in which the worker comes back by `route`.
  std::string config_text(Route route, const Arrangement& arrangement = {}) const;

  KnownEngine engine() const { return worker.command ? worker.command->engine : KnownEngine::kNone; }
  bool streams() const { return model || engine() != KnownEngine::kNone; }  // completions, in OpenAI's way
  bool has_slabs() const { return gpu && worker.command && worker.command->slabs; }

  std::string name;                         // the model or command, for people
  std::map<std::string, std::string> keys;  // of its table; the values are TOML, and no path in them is relative
  WorkerConfig worker;                      // as a supervisor reads those keys
  std::optional<Gpu> gpu;                   // none on the CPU
  std::optional<Model> model;               // none for a command
  CanaryConfig question;                    // what a command is asked
};

// From the flags or, with a config file, from the worker of that name in it. Downloads a model if need be. Throws a
// bad-input Error.
Task<Subject> find_subject(const Options& options, std::string worker_name);

// The tokens in a prompt and its answer. A command's limit is not known.
int max_context(const Subject& subject);

// The answer to a fixed, short request that is the same every time.
struct Reply {
  Instant arrived;  // the engine's first token, or the whole of a command's response
  std::string text;
};

Ask probe_of(const Model& model);
Reply reply_of(const Answer& answer);
// `worker` chooses among twins.
Task<Reply> probe(const Subject& subject, uint16_t port, Instant deadline, const char* worker = nullptr);
// Throws an Error that quotes both.
void require_same(const Reply& reply, const Reply& before);

}  // namespace stoker::bench

#pragma once

#include "config/config.h"

// The inference engines whose commands Stoker recognises, and what it supplies for them.

namespace stoker {

KnownEngine engine_of(const Argv& argv);
// Throws a bad-input Error.
KnownEngine parse_preset(std::string_view name);

// What the user has said in so many words, where the value alone does not show it.
struct GivenKeys {
  bool ready = false;
  bool slabs = false;
  bool preset = false;
  bool public_paths = false;
  bool retry_safe = false;
};

// Fills in what has not been given.
void apply_preset(KnownEngine engine, WorkerConfig& worker, const GivenKeys& given);

// Whether a request to a recognised engine only asks for something to be computed, so that repeating it does no harm.
bool is_inference(std::string_view method, std::string_view path);
// Whether an engine that `holds_only_cache` has more than that after this request, such as other weights.
bool leaves_state(KnownEngine engine, std::string_view path);

}  // namespace stoker

#pragma once

#include "config/config.h"

// The inference engines whose commands Stoker recognises, and what it supplies for them.

namespace stoker {

bool runs_vllm(const Argv& argv);

// What the user has said in so many words, where the value alone does not show it.
struct GivenKeys {
  bool ready = false;
  bool slabs = false;
  bool preset = false;
  bool public_paths = false;
};

// Fills in what has not been given.
void apply_vllm_preset(WorkerConfig& worker, const GivenKeys& given);

}  // namespace stoker

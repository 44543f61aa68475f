#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"

namespace stoker::bench {

// Streams that are all sent at once.
struct Load {
  int streams = 0;
  int prompt_tokens = 0;
  int output_tokens = 0;
};

// The command line. Empty text means that a flag was not given.
struct Options {
  std::string state_dir;
  std::string snapshot_dir;
  bool json = false;
  std::vector<std::string> only;  // "ROW" or "ROW=RUNS"
  int runs = 0;                   // 0: each row's own default
  Duration timeout = std::chrono::minutes(2);

  // What is measured: one of `model`, `config_file` and `command`.
  std::string model;
  std::string config_file;
  std::string worker;
  std::string plain_worker;
  std::vector<std::string> command;
  std::string device;
  std::string quantize;
  std::string quantize_kv;
  std::string tuning;
  std::optional<int> decode_sms;
  std::optional<int> max_step_tokens;
  std::string ready;
  std::string request_path;
  std::string request_body;
  std::string pointer;
  std::vector<Load> loads{{1, 1024, 256}, {128, 128, 256}};  // of the row `alone`

  // Of `recovery`.
  std::vector<int> contexts{1024};
  std::string migrate_to;
  std::string svg_file;
  std::string saved_report;

  // Of `serve`.
  int streams = 128;
  int prompt_tokens = 128;
  int output_tokens = 256;
  int prefix_tokens = 8192;
  int open_streams = 1000;
  int long_prompt_tokens = 16384;
};

}  // namespace stoker::bench

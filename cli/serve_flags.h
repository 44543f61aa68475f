#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "config/config.h"

namespace stoker {

// parse(text), with the flag named in its Error.
template <typename Parse>
auto parse_flag(std::string_view flag, const std::string& text, Parse parse) {
  try {
    return parse(text);
  } catch (const Error& error) {
    fail_input("{}: {}", flag, error.what());
  }
}

// One worker, described by flags in place of a config file. Empty text means that the flag was not given.
struct ServeFlags {
  std::string model;
  std::vector<std::string> command;  // what follows "--"
  std::string name;
  std::string host = ListenAddress().host;
  uint16_t port = ListenAddress().port;
  std::string device = "auto";
  std::string recovery;
  int replicas = 1;
  SpareCounts spares;
  int max_context = 0;
  std::string kv_cache;
  std::string quantize;
  std::string quantize_kv;
  std::string tuning;
  int decode_sms = 0;
  std::string park_after;
  std::string user;
  std::string ready;
  std::string api_key;
};

// Throws a bad-input Error that names the flag.
Config config_from(const ServeFlags& flags);

}  // namespace stoker

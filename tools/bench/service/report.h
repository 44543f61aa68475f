#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace stoker::bench {

struct Unit {
  const char* name;
  bool more_is_better = false;
};

inline constexpr Unit kMilliseconds{"ms"};
inline constexpr Unit kMegabytes{"MB"};
inline constexpr Unit kTokensPerSecond{"tokens/s", true};
inline constexpr Unit kGigabytesPerSecond{"GB/s", true};
inline constexpr Unit kShare{"%", true};  // of what the hardware can do

// The figure that a row's phases divide.
inline constexpr const char* kFirstToken = "first token";

inline double to_megabytes(uint64_t bytes) { return static_cast<double>(bytes) / 1e6; }

// These throw an Error if there are no values.
double median(std::vector<double> values);
double largest(const std::vector<double>& values);

// One quantity, with a sample from each run.
struct Figure {
  std::string name;
  Unit unit;
  std::vector<double> samples;
};

// What one measurement has given. The samples taken before a failure are kept.
struct Row {
  // Also writes a line of progress.
  void add(const std::string& figure, Unit unit, double sample);
  void add_phases(const std::vector<std::pair<std::string, double>>& phases_ms);
  // The first reason stands.
  void mark_failed(const std::string& reason);

  std::string name;
  std::string title;
  int runs = 0;
  std::vector<Figure> figures;
  std::vector<Figure> phases;
  std::string failure;
};

struct Report {
  std::string command;  // that made it, quoted for a shell
  std::string subject;  // the model or command
  std::string device;   // the card's name, or the processor's
  std::string driver;   // its version; empty on the CPU
  std::vector<Row> rows;
};

// "MODEL on CARD, driver VERSION"
std::string describe_setting(const std::string& subject, const std::string& device, const std::string& driver);

std::string as_table(const Report& report);
std::string as_json(const Report& report);

}  // namespace stoker::bench

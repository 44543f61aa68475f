#include "tools/bench/kernels/report.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/error.h"
#include "base/json.h"

namespace stoker::bench {
namespace {

double tflops(const Result& result) { return 1e-6 * result.flops / result.timing.median_us; }
double gb_per_s(const Result& result) { return 1e-3 * result.bytes / result.timing.median_us; }

bool is_step(const Result& result) { return result.kind == "step"; }

std::string speed(const Result& result, const cuda::Timing& timing) {
  return is_step(result) ? formatted("{:.0f} tokens/s", 1e6 / timing.median_us)
                         : formatted("{:.1f} us", timing.median_us);
}

// Our speed over that of the fastest peer.
std::optional<double> speedup(const Result& result) {
  if (result.peers.empty()) return std::nullopt;
  double fastest_us = INFINITY;
  for (const auto& [name, timing] : result.peers) fastest_us = std::min(fastest_us, timing.median_us);
  return fastest_us / result.timing.median_us;
}

struct Summary {
  double geometric_mean;
  double lowest;
};

// Of the speedups, for each kind that has peers.
std::map<std::string, Summary> summarize(const KernelReport& report) {
  std::map<std::string, std::vector<double>> speedups;
  for (const Result& result : report.results) {
    if (const auto ratio = speedup(result)) speedups[result.kind].push_back(*ratio);
  }
  std::map<std::string, Summary> summaries;
  for (const auto& [kind, ratios] : speedups) {
    double log_sum = 0;
    for (const double ratio : ratios) log_sum += std::log(ratio);
    summaries[kind] = {std::exp(log_sum / ratios.size()), std::ranges::min(ratios)};
  }
  return summaries;
}

std::string table_row(const Result& result, double copy_gb_per_s) {
  const cuda::Timing& timing = result.timing;
  std::string row =
      formatted("{:<36} {:>9.2f} {:>6.1f}% {:>8.1f} {:>6.0f} {:>7.0f}% {:>7}", result.name, timing.median_us,
                100 * (timing.max_us - timing.min_us) / timing.median_us, tflops(result), gb_per_s(result),
                100 * gb_per_s(result) / copy_gb_per_s, result.error ? formatted("{:.4f}", *result.error) : "-");
  if (is_step(result)) row += "  " + speed(result, timing);
  for (const auto& [name, peer] : result.peers) {
    row += formatted("  {:.2f}x {} ({})", peer.median_us / timing.median_us, name, speed(result, peer));
  }
  return row + "\n";
}

Json timing_json(const cuda::Timing& timing) {
  return {{"median_us", timing.median_us}, {"min_us", timing.min_us}, {"max_us", timing.max_us}};
}

Json result_json(const Result& result, double copy_gb_per_s) {
  Json json = {{"kind", result.kind},
               {"name", result.name},
               {"shape", result.shape},
               {"copies", result.copies},
               {"error", result.error ? Json(*result.error) : Json()},
               {"timing", timing_json(result.timing)},
               {"tflops", tflops(result)},
               {"gb_per_s", gb_per_s(result)},
               {"share_of_copy", gb_per_s(result) / copy_gb_per_s}};
  for (const auto& [name, timing] : result.peers) json["peers"][name] = timing_json(timing);
  if (is_step(result)) json["tokens_per_s"] = 1e6 / result.timing.median_us;
  if (const auto ratio = speedup(result)) json["speedup"] = *ratio;
  return json;
}

}  // namespace

std::string as_table(const KernelReport& report) {
  std::string text = formatted(
      "{}: copy {:.0f} GB/s, from the host {:.0f} GB/s. Times are medians; the spread is from fastest to slowest.\n",
      report.gpu, report.copy_gb_per_s, report.pinned_gb_per_s);
  std::string kind;
  for (const Result& result : report.results) {
    if (std::exchange(kind, result.kind) != result.kind) {
      text += formatted("\n{:<36} {:>9} {:>7} {:>8} {:>6} {:>8} {:>7}\n", kind, "us", "spread", "TFLOP/s", "GB/s",
                        "of copy", "error");
    }
    text += table_row(result, report.copy_gb_per_s);
  }
  const auto summaries = summarize(report);
  if (!summaries.empty()) text += "\n";
  for (const auto& [name, summary] : summaries) {
    text += formatted("{}: {:.2f}x the fastest peer (geometric mean), lowest {:.2f}x\n", name, summary.geometric_mean,
                      summary.lowest);
  }
  return text;
}

std::string as_json(const KernelReport& report) {
  Json json = {{"gpu", report.gpu},
               {"copy_gb_per_s", report.copy_gb_per_s},
               {"pinned_gb_per_s", report.pinned_gb_per_s},
               {"runs", kRuns}};
  for (const Result& result : report.results) json["results"].push_back(result_json(result, report.copy_gb_per_s));
  for (const auto& [kind, summary] : summarize(report)) {
    json["speedups"][kind] = {{"geometric_mean", summary.geometric_mean}, {"lowest", summary.lowest}};
  }
  return to_text(json) + "\n";
}

void add_peers(KernelReport& report, const std::string& peers_output) {
  const Json peers = parse_json(peers_output, "the output of peers.py");
  if (peers.size() != report.results.size()) {
    fail("cannot compare with the peers: they measured {} cases of {}", peers.size(), report.results.size());
  }
  for (size_t i = 0; i < peers.size(); ++i) {
    for (const auto& [name, timing] : peers[i].items()) {
      report.results[i].peers[name] = {timing.at("median_us"), timing.at("min_us"), timing.at("max_us")};
    }
  }
}

}  // namespace stoker::bench

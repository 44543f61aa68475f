// stoker-bench-kernels, which `stoker bench kernels` runs.

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/install.h"
#include "base/log.h"
#include "base/units.h"
#include "supervisor/async/loop.h"
#include "supervisor/process/run_program.h"
#include "tools/bench/kernels/cases.h"
#include "tools/bench/kernels/report.h"
#include "tools/gpu_command/command.h"

namespace stoker::bench {
namespace {

// Beyond their budget, for the case that they have begun: compiling a model takes minutes.
constexpr auto kPeersGrace = std::chrono::minutes(10);

struct Kind {
  const char* name;
  bool by_default;
  std::vector<Result> (*measure)(const cuda::Stream&);
};
constexpr Kind kKinds[] = {
    {"copy", true, [](const cuda::Stream&) { return std::vector<Result>(); }},  // every report has the bandwidths
    {"prefill", true, measure_prefill},
    {"chunk", true, measure_chunks},
    {"decode", true, measure_decode},
    {"gemm", true, measure_gemm},
    {"step-1b", false, [](const cuda::Stream&) { return measure_step("llama-3.2-1b"); }},
    {"step-8b", false, [](const cuda::Stream&) { return measure_step("llama-3.1-8b"); }}};

struct Options {
  std::vector<std::string> kinds;
  bool json = false;
  bool peers = false;
  std::string python = "python3";
  std::string peers_budget = "30s";
};

std::string run_peers(const KernelReport& report, const std::string& python, Duration budget) {
  EventLoop loop;
  const std::vector<std::string> argv{python, own_program("peers.py"), as_json(report),
                                      std::to_string(to_ms(budget) / 1000)};
  const ProgramResult peers = loop.run(run_program(argv, after(budget + kPeersGrace), {.inherit_errors = true}));
  if (!peers.status.ok()) fail("cannot measure the peers: {} {}", python, peers.status.describe());
  return peers.output;
}

void run(const Options& options) {
  const Duration peers_budget = parse_duration(options.peers_budget);
  require_gpu("benchmark the kernels");
  KernelReport report{.gpu = cuda::current_gpu().name};
  const cuda::Stream stream;
  report.copy_gb_per_s = cuda::measure_copy_gb_per_s(stream);
  report.pinned_gb_per_s = cuda::measure_pinned_gb_per_s(stream);
  const auto print = [&] { std::fputs((options.json ? as_json(report) : as_table(report)).c_str(), stdout); };
  try {
    for (const Kind& kind : kKinds) {
      if (options.kinds.empty() ? !kind.by_default : std::ranges::count(options.kinds, kind.name) == 0) continue;
      const Instant start = Clock::now();
      const std::vector<Result> results = kind.measure(stream);
      report.results.insert(report.results.end(), results.begin(), results.end());
      if (!results.empty()) log_info("measured {} in {}", kind.name, format_duration(Clock::now() - start));
    }
    if (options.peers) add_peers(report, run_peers(report, options.python, peers_budget));
  } catch (const Error&) {
    print();  // the figures so far still stand
    throw;
  }
  print();
}

}  // namespace
}  // namespace stoker::bench

int main(int argc, char** argv) {
  stoker::set_log_style(stoker::LogStyle::kBare);
  stoker::bench::Options options;
  std::vector<std::string> kinds;
  for (const auto& kind : stoker::bench::kKinds) kinds.emplace_back(kind.name);

  CLI::App app("Check the GPU kernels against their references, and time them", "stoker bench kernels");
  app.add_option("kinds", options.kinds, "What to measure; by default all but the steps")->check(CLI::IsMember(kinds));
  app.add_flag("--json", options.json, "Report as JSON");
  CLI::Option* peers = app.add_flag("--peers", options.peers, "Also time PyTorch on the same shapes");
  app.add_option("--python", options.python, "An interpreter that has PyTorch")->needs(peers)->capture_default_str();
  app.add_option("--peers-budget", options.peers_budget, "After this long, the peers begin no further kernel case")
      ->needs(peers)
      ->capture_default_str();
  return stoker::run_command(app, argc, argv, [&] { stoker::bench::run(options); });
}

// stoker-bench-decode: the speed of whole steps of the CUDA back end, without HTTP.

#include <algorithm>
#include <cstdio>

#include "base/file.h"
#include "base/format.h"
#include "base/units.h"
#include "kernels/cuda/support/timing.h"
#include "tools/bench/decode/workload.h"
#include "tools/gpu_command/command.h"
#include "worker/backends/cuda/cuda_device.h"

namespace stoker::bench {
namespace {

struct Options {
  WorkloadSetup setup;
  std::vector<int> batches{1, 8, 128};
  std::vector<int> chunks{256, 512, 1024, 2048};
  SamplingParams sampling;
  std::string tuning_file;
};

void print(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

void warm_up(Workload& workload, Device& device, const std::string& tuning_file) {
  const std::string saved = fs::exists(tuning_file) ? read_file(tuning_file) : "";
  const uint64_t free_before = device.free_bytes();
  const Instant start = Clock::now();
  const std::string tuning = workload.warm_up(saved);
  print(formatted("warm-up {} tuning: {}, and {} of GPU memory", tuning == saved ? "with saved" : "and",
                  format_duration(Clock::now() - start), format_bytes(free_before - device.free_bytes())));
  if (!tuning_file.empty() && tuning != saved) write_file_atomically(tuning_file, tuning, 0644);
}

void print_token_gaps(Workload& workload, const Options& options) {
  print(formatted("while prompts of {} tokens arrive:", options.setup.long_prompt));
  print("streams   chunk   median gap, ms   worst gap, ms   prompt tokens/s");
  for (const int streams : options.batches) {
    for (const int chunk : options.chunks) {
      if (streams >= std::min(chunk, Workload::kMaxSequences)) continue;  // no room in a step for the prompt
      const TokenGaps gaps = workload.token_gaps(streams, chunk);
      print(formatted("{:7} {:7} {:16.2f} {:15.2f} {:17.0f}", streams, chunk, gaps.median_ms, gaps.worst_ms,
                      gaps.prompt_tokens_per_s));
    }
  }
}

void run(Options options) {
  require_gpu("time steps");
  WorkloadSetup& setup = options.setup;
  setup.sequences = std::ranges::max(options.batches);
  const std::unique_ptr<Device> device = cuda::open_gpu(0);
  const double copy_gb_per_s = cuda::measure_copy_gb_per_s(cuda::Stream());
  print(formatted("{}, copy {:.0f} GB/s; {} in {}, context {} in {}", cuda::current_gpu().name, copy_gb_per_s,
                  setup.shape, setup.fp8 ? "FP8" : "bf16", setup.context, setup.fp8_kv ? "FP8" : "bf16"));
  Workload workload(*device, setup);
  warm_up(workload, *device, options.tuning_file);

  print("batch   ms/step   tokens/s   weights/copy   (weights+KV)/copy");
  for (const int batch : options.batches) {
    const double ms = workload.time_decode(batch, options.sampling).median_us / 1000;
    const auto percent = [&](uint64_t bytes) { return 1e-4 * static_cast<double>(bytes) / ms / copy_gb_per_s; };
    print(formatted("{:5} {:9.3f} {:10.0f} {:13.1f}% {:18.1f}%", batch, ms, 1000 * batch / ms,
                    percent(workload.weight_bytes(batch)),
                    percent(workload.weight_bytes(batch) + workload.kv_bytes(batch))));
  }
  const int prompt = std::min(setup.context, Workload::kStepTokens);
  const int prompts = Workload::kStepTokens / prompt;
  const double ms = workload.time_prefill(prompt).median_us / 1000;
  print(formatted("prefill of {} x {} tokens: {:.2f} ms, {:.0f} tokens/s", prompts, prompt, ms,
                  1000 * prompts * prompt / ms));
  if (setup.long_prompt != 0) print_token_gaps(workload, options);
}

}  // namespace
}  // namespace stoker::bench

int main(int argc, char** argv) {
  using stoker::bench::Workload;
  stoker::bench::Options options;
  CLI::App app("Time decode and prefill steps on random weights", "stoker-bench-decode");
  app.option_defaults()->always_capture_default();
  app.add_option("--shape", options.setup.shape, "The model's shape")
      ->check(CLI::IsMember(stoker::bench::shape_names()));
  app.add_option("--batch", options.batches, "Sequences in a decode step")
      ->delimiter(',')
      ->check(CLI::Range(1, Workload::kMaxSequences));
  app.add_option("--context", options.setup.context, "Tokens in each sequence")->check(CLI::Range(16, 1 << 20));
  app.add_option("--temperature", options.sampling.temperature, "0 is greedy")->check(CLI::NonNegativeNumber);
  app.add_option("--top-k", options.sampling.top_k, "0 keeps all tokens")->check(CLI::NonNegativeNumber);
  app.add_option("--top-p", options.sampling.top_p, "1 keeps all tokens")->check(CLI::Range(0.0, 1.0));
  app.add_flag("--fp8", options.setup.fp8, "As with quantize = \"fp8\"");
  app.add_flag("--fp8-kv", options.setup.fp8_kv, "As with quantize_kv = \"fp8\"");
  app.add_option("--decode-sms", options.setup.decode_sms, "As the worker's key")->check(CLI::NonNegativeNumber);
  CLI::Option* long_prompt = app.add_option("--long-prompt", options.setup.long_prompt,
                                            "Also time the token gaps while prompts this long arrive")
                                 ->check(CLI::Range(2, 1 << 20));
  app.add_option("--chunk", options.chunks, "The max_step_tokens to try for those")
      ->delimiter(',')
      ->check(CLI::Range(2, Workload::kStepTokens))
      ->needs(long_prompt);
  app.add_option("--tuning", options.tuning_file, "A tuning file to use, and to write if it is missing or stale");
  return stoker::run_command(app, argc, argv, [&] { stoker::bench::run(options); });
}

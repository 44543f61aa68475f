#include "tools/bench/decode/workload.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "base/units.h"
#include "kernels/cuda/support/probes.h"
#include "worker/model/forward_pass.h"

namespace stoker::bench {
namespace {

constexpr int kLongPrompts = 3;
constexpr int kMostGenerated = 8192;  // by a stream while they arrive

int pages_for(int tokens) { return static_cast<int>(divide_up(tokens, KvLayout::kPageTokens)); }

std::set<int> layers_but_every(int period, int layers) {
  std::set<int> chosen;
  for (int layer = 0; layer < layers; ++layer) {
    if ((layer + 1) % period != 0) chosen.insert(layer);
  }
  return chosen;
}

const std::map<std::string, Architecture>& shapes() {
  static const std::map<std::string, Architecture> known{
      {"smollm2-135m",
       {.vocab = 49152,
        .hidden = 576,
        .intermediate = 1536,
        .layers = 30,
        .heads = 9,
        .kv_heads = 3,
        .head_dim = 64,
        .tied_embeddings = true}},
      {"llama-3.2-1b",
       {.vocab = 128256,
        .hidden = 2048,
        .intermediate = 8192,
        .layers = 16,
        .heads = 32,
        .kv_heads = 8,
        .head_dim = 64,
        .tied_embeddings = true}},
      {"llama-3.1-8b",
       {.vocab = 128256,
        .hidden = 4096,
        .intermediate = 14336,
        .layers = 32,
        .heads = 32,
        .kv_heads = 8,
        .head_dim = 128}},
      {"gemma-3-4b",
       {.vocab = 262208,
        .hidden = 2560,
        .intermediate = 10240,
        .layers = 34,
        .heads = 8,
        .kv_heads = 4,
        .head_dim = 256,
        .qk_norm = true,
        .tied_embeddings = true,
        .window = 1024,
        .sliding_layers = layers_but_every(6, 34),
        .activation = Activation::kGeluTanh,
        .output_norms = true}},
      {"qwen3-30b-a3b",
       {.vocab = 151936,
        .hidden = 2048,
        .layers = 48,
        .heads = 32,
        .kv_heads = 4,
        .head_dim = 128,
        .qk_norm = true,
        .experts = {.count = 128,
                    .per_token = 8,
                    .intermediate = 768,
                    .normalized = true,
                    .layers = layers_but_every(49, 48)}}},
  };
  return known;
}

Architecture architecture_of(const WorkloadSetup& setup) {
  Architecture model = shapes().at(setup.shape);
  model.fp8 = setup.fp8;
  model.fp8_kv = setup.fp8_kv;
  model.norm_epsilon = 1e-5F;
  Rope& rope = model.ropes.emplace_back();
  for (int i = 0; i < model.head_dim / 2; ++i) {
    rope.frequencies.push_back(std::pow(5e5F, -2.0F * i / model.head_dim));
  }
  return model;
}

// Norms get weights near 1 in size, so that activations and logits have the size that they have in a trained model.
void fill_weights(const Architecture& model, std::byte* weights, cudaStream_t stream) {
  const auto fill = [&](uint64_t offset, size_t count, float deviation) {
    cuda::fill_random(reinterpret_cast<Bf16*>(weights + offset), count, deviation, stream);
  };
  const WeightLayout layout(model);
  fill(0, layout.total_bytes / sizeof(Bf16), 1 / std::sqrt(model.hidden));
  // A large embedding keeps the tokens' states apart, so that they spread over the experts as real ones do.
  if (model.experts.count > 0) fill(layout.tensors.front().offset, layout.tensors.front().bytes / sizeof(Bf16), 8);
  uint64_t most_values = 1;
  for (const WeightTensor& tensor : layout.tensors) {
    if (tensor.is_norm) fill(tensor.offset, tensor.shape[0], 1);
    if (tensor.scales) most_values = std::max(most_values, tensor.bytes);
  }

  const cuda::DeviceBuffer<Bf16> numbers(most_values);
  cuda::fill_random(numbers.data(), numbers.size(), 1 / std::sqrt(model.hidden), stream);
  for (const WeightTensor& tensor : layout.tensors) {
    if (!tensor.scales) continue;
    cuda::quantize({.input = numbers.data(),
                    .rows = static_cast<int>(tensor.shape[0]),
                    .width = static_cast<int>(tensor.shape[1]),
                    .output = {reinterpret_cast<Fp8*>(weights + tensor.offset),
                               reinterpret_cast<float*>(weights + *tensor.scales)}},
                   stream);
  }
  cuda::check(cudaStreamSynchronize(stream), "make random weights");
}

void fill_pages(const KvLayout& layout, int64_t pages, std::byte* kv, cudaStream_t stream) {
  if (layout.fp8) {
    cuda::fill_random(reinterpret_cast<Fp8*>(kv), pages * layout.page_elements(), 1, stream);
  } else {
    cuda::fill_random(reinterpret_cast<Bf16*>(kv), pages * layout.page_elements(), 1, stream);
  }
  cuda::check(cudaStreamSynchronize(stream), "make a random KV cache");
}

cuda::Timing time_steps(Backend& backend, std::span<const BatchEntry> first, std::span<const BatchEntry> repeated,
                        int steps) {
  std::vector<double> times_us(steps);
  backend.submit(first);
  Instant last = Clock::now();
  for (double& us : times_us) {
    backend.submit(repeated);
    backend.collect();
    us = 1000 * ms_since(std::exchange(last, Clock::now()));
  }
  backend.collect();
  std::ranges::sort(times_us);
  return {.median_us = times_us[times_us.size() / 2], .min_us = times_us.front(), .max_us = times_us.back()};
}

}  // namespace

std::vector<std::string> shape_names() {
  std::vector<std::string> names;
  for (const auto& [name, architecture] : shapes()) names.push_back(name);
  return names;
}

Workload::Workload(Device& device, const WorkloadSetup& setup)
    : setup_(setup),
      architecture_(architecture_of(setup)),
      limits_{kMaxSequences, kStepTokens,
              setup.long_prompt == 0 ? setup.context : std::max(setup.long_prompt, setup.context + kMostGenerated)},
      sequence_pages_(pages_for(setup.context)),
      pages_(std::max(setup.sequences, kStepTokens / setup.context) * sequence_pages_ + pages_for(setup.long_prompt)),
      tokens_(kStepTokens),
      weights_(WeightLayout(architecture_).total_bytes),
      kv_(pages_.size() * architecture_.kv_layout().page_bytes()),
      lanes_(device.make_lanes(architecture_, limits_, setup.decode_sms)) {
  std::iota(pages_.begin(), pages_.end(), 0);
  std::iota(tokens_.begin(), tokens_.end(), 0);
  const cuda::Stream stream;
  fill_weights(architecture_, weights_.data(), stream);
  fill_pages(architecture_.kv_layout(), std::ssize(pages_), kv_.data(), stream);
}

std::string Workload::warm_up(const std::string& tuning) {
  return lanes_.warm_up({weights_.data(), kv_.data(), static_cast<int32_t>(pages_.size())}, 0, tuning);
}

cuda::Timing Workload::time_decode(int sequences, const SamplingParams& sampling) {
  std::vector<BatchEntry> first;
  std::vector<BatchEntry> repeated;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    BatchEntry entry{.position = setup_.context - 1, .count = 1, .pages = pages(sequence), .sampling = sampling};
    entry.sampling->seed = sequence;
    repeated.push_back(entry);
    repeated.back().fed_from = sequence;
    first.push_back(entry);
    first.back().tokens = std::span(tokens_).subspan(sequence, 1);
  }
  return time_steps(*lanes_.main, first, repeated, 40);
}

cuda::Timing Workload::time_prefill(int prompt_tokens) {
  std::vector<BatchEntry> batch;
  batch.reserve(kStepTokens / prompt_tokens);
  for (int sequence = 0; sequence < kStepTokens / prompt_tokens; ++sequence) {
    batch.push_back({.count = prompt_tokens,
                     .tokens = std::span(tokens_).subspan(sequence * prompt_tokens, prompt_tokens),
                     .pages = pages(sequence),
                     .sampling = SamplingParams{}});
  }
  return time_steps(lanes_.prefill ? *lanes_.prefill : *lanes_.main, batch, batch, 8);
}

TokenGaps Workload::token_gaps(int streams, int chunk) {
  GapLoad load{.stream_context = setup_.context,
               .prompt_pages = {pages_.end() - pages_for(setup_.long_prompt), pages_.end()},
               .prompt_tokens = setup_.long_prompt,
               .prompts = kLongPrompts};
  for (int stream = 0; stream < streams; ++stream) {
    // A stream that outgrows its pages goes round them again, which costs as much as new ones would.
    std::vector<int32_t>& table = load.stream_pages.emplace_back(pages_for(setup_.context + kMostGenerated) - 1);
    for (size_t page = 0; page < table.size(); ++page) table[page] = pages(stream)[page % sequence_pages_];
  }
  Scheduler scheduler(*lanes_.main, {limits_.max_sequences, chunk, limits_.max_context}, Backend::kMaxStepsInFlight,
                      lanes_.prefill.get());
  return measure_token_gaps(scheduler, load);
}

uint64_t Workload::weight_bytes(int sequences) const { return decode_weight_bytes(architecture_, sequences); }

uint64_t Workload::kv_bytes(int sequences) const {
  const uint64_t sliding = architecture_.sliding_layers.size();
  const uint64_t tokens =
      (architecture_.layers - sliding) * setup_.context + sliding * std::min(setup_.context, architecture_.window);
  return tokens * 2 * architecture_.kv_size() * architecture_.kv_layout().element_bytes() * sequences;
}

std::span<const int32_t> Workload::pages(int sequence) const {
  return std::span(pages_).subspan(sequence * sequence_pages_, sequence_pages_);
}

}  // namespace stoker::bench

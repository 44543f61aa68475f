#include "worker/backends/cuda/cuda_backend.h"

#include <malloc.h>

#include <array>
#include <bit>
#include <map>
#include <optional>

#include "base/error.h"
#include "kernels/cuda/support/probes.h"
#include "worker/backends/check_step.h"
#include "worker/backends/cuda/decoder.h"
#include "worker/backends/cuda/scratch.h"

namespace stoker::cuda {
namespace {

// Pinning is slow and freeing waits for the GPU, so a buffer grows in large steps.
template <typename T>
void grow(PinnedBuffer<T>& buffer, size_t count, size_t least) {
  if (count > buffer.size()) buffer = PinnedBuffer<T>(std::bit_ceil(std::max(count, least)));
}

// What belongs to one step from submit() to collect(). Kernels read the adjustments and write the samples in place.
struct Flight {
  PinnedBuffer<std::byte> block;
  PinnedBuffer<AdjustmentSlot> adjustments;
  PinnedBuffer<uint32_t> masks;
  PinnedBuffer<Sample> samples;  // and then the scores
  int result_count = 0;
  Event done;

  void make_room_for(std::span<const BatchEntry> batch, int vocab) {
    size_t slots = 0;
    size_t words = 0;
    result_count = count_samples(batch);
    for (const BatchEntry& entry : batch) {
      slots += entry.adjustments.size();
      if (entry.mask) words += mask_words(vocab);
      result_count += static_cast<int>(entry.scored.size());
    }
    grow(adjustments, slots, 16384);
    grow(masks, words, 65536);
    grow(samples, result_count, 1024);
  }
};

StepShape largest_shape(const BackendLimits& limits) {
  const int sequences = max_padded_sequences(limits);
  return {
      .rows = max_padded_rows(limits), .prefills = sequences, .samples = sequences, .scores = limits.max_step_tokens};
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Architecture& architecture, const BackendLimits& limits)
      : architecture_(architecture),
        limits_(limits),
        scratch_(Activations(nullptr, architecture, limits).bytes),
        activations_(scratch_.data(), architecture, limits),
        block_(StepArrays(nullptr, largest_shape(limits), limits.max_context).bytes),
        sampled_(max_padded_sequences(limits)),
        sampler_(architecture.vocab, max_padded_sequences(limits)) {
    for (Flight& flight : flights_) {
      flight.block = PinnedBuffer<std::byte>(block_.size());
      flight.samples = PinnedBuffer<Sample>(sampled_.size());
    }
  }

  ~CudaBackend() override { cudaStreamSynchronize(stream_); }

  std::string warm_up(const BackendMemory& memory, int32_t scratch_page, std::string_view tuning) override {
    memory_ = memory;
    scratch_.acquire();
    decoder_.emplace(architecture_, memory, activations_);
    std::string used = decoder_->tune(tuning, limits_, upload_padding(), stream_);
    graphs_.clear();
    for (int rows = 1; rows <= max_padded_sequences(limits_); rows = row_bucket(rows + 1)) {
      graphs_.emplace(rows, Graph(stream_, [&] {
                        const StepShape shape = StepShape::decoding(rows);
                        decoder_->forward(shape, device_arrays(shape), sampled_.data(), stream_);
                        decoder_->project_logits(nullptr, rows, stream_);
                      }));
    }
    rehearse(scratch_page);
    synchronize();
    malloc_trim(0);  // the heap's free pages would be part of every snapshot
    return used;
  }

  void submit(std::span<const BatchEntry> batch) override {
    if (!decoder_ || submitted_ - collected_ == kMaxStepsInFlight) fail("the back end is not ready for another step");
    check_step(batch, architecture_, limits_, memory_.max_pages, last_sample_count_);
    scratch_.acquire();
    Flight& flight = flights_[submitted_ % kMaxStepsInFlight];
    flight.make_room_for(batch, architecture_.vocab);
    if (!batch.empty()) enqueue(batch, flight);
    flight.done.record(stream_);
    last_sample_count_ = count_samples(batch);
    has_logits_ = true;
    ++submitted_;
  }

  // An error counts, so that collect() reports it.
  bool ready() override { return cudaEventQuery(flights_[collected_ % kMaxStepsInFlight].done) != cudaErrorNotReady; }

  std::span<const Sample> collect() override {
    if (collected_ == submitted_) fail("there is no step to collect");
    const Flight& flight = flights_[collected_++ % kMaxStepsInFlight];
    flight.done.wait();
    return {flight.samples.data(), static_cast<size_t>(flight.result_count)};
  }

  void copy_page(int32_t from, int32_t to) override {
    const int64_t bytes = architecture_.kv_layout().page_bytes();
    check(cudaMemcpyAsync(memory_.kv + to * bytes, memory_.kv + from * bytes, bytes, cudaMemcpyDeviceToDevice, stream_),
          "copy a KV page");
  }

  void synchronize() override {
    stream_.wait();
    if (collected_ != submitted_) return;
    scratch_.release();
    has_logits_ = false;
    for (Flight& flight : flights_) {
      flight.adjustments = {};
      flight.masks = {};
    }
  }

  std::vector<float> logits(int sample) override {
    if (!has_logits_ || sample < 0 || sample >= last_sample_count_) fail("the last step has no sample {}", sample);
    return to_host(activations_.logits + int64_t{sample} * activations_.logits_stride, architecture_.vocab);
  }

 private:
  StepArrays device_arrays(const StepShape& shape) const { return {block_.data(), shape, limits_.max_context}; }

  void enqueue(std::span<const BatchEntry> batch, const Flight& flight) {
    const StepShape shape = StepShape::of(batch);
    const StepArrays arrays = device_arrays(shape);
    copy_step(batch, shape, flight);

    const auto sample = [&](int first, int count, int32_t* tokens) {
      sampler_.sample({.rows = count,
                       .logits = activations_.logits,
                       .stride = activations_.logits_stride,
                       .requests = arrays.requests + first,
                       .adjustments = flight.adjustments.data(),
                       .samples = flight.samples.data() + first,
                       .tokens = tokens,
                       .masks = activations_.masks},
                      stream_);
    };
    if (shape.only_decodes()) {
      graphs_.at(shape.rows).launch(stream_);
      copy_masks(batch, flight);
      return sample(0, flight.result_count, sampled_.data());
    }
    decoder_->forward(shape, arrays, sampled_.data(), stream_);
    // The scores come first, so that the logits of the samples remain.
    const int room = max_padded_sequences(limits_);
    for (int first = shape.samples; first < flight.result_count; first += room) {
      const int count = std::min(room, flight.result_count - first);
      decoder_->project_logits(arrays.sample_rows + first, count, stream_);
      sample(first, count, nullptr);
    }
    if (shape.samples == 0) return;
    decoder_->project_logits(shape.keeps_only_samples() ? nullptr : arrays.sample_rows, shape.samples, stream_);
    copy_masks(batch, flight);
    sample(0, shape.samples, sampled_.data());
  }

  // The page table has room for the longest context in each row, which would be megabytes to copy.
  void copy_step(std::span<const BatchEntry> batch, const StepShape& shape, const Flight& flight) const {
    const StepArrays host(flight.block.data(), shape, limits_.max_context);
    const size_t width = sizeof(int32_t) * write_step(batch, shape, host, flight.adjustments.data());
    const size_t table = reinterpret_cast<std::byte*>(host.page_table) - flight.block.data();
    copy_to_device(block_.data(), flight.block.data(), table + width);
    if (batch.size() == 1) return;
    const size_t pitch = sizeof(int32_t) * host.page_table_stride;
    check(cudaMemcpy2DAsync(block_.data() + table + pitch, pitch, flight.block.data() + table + pitch, pitch, width,
                            batch.size() - 1, cudaMemcpyHostToDevice, stream_),
          "start a step");
  }

  void copy_masks(std::span<const BatchEntry> batch, const Flight& flight) const {
    uint32_t* end = flight.masks.data();
    for (const BatchEntry& entry : batch) end = std::ranges::copy(checked_mask(entry, architecture_.vocab), end).out;
    const std::span<const uint32_t> masks(flight.masks.data(), end);
    if (!masks.empty()) copy_to_device(activations_.masks, masks.data(), masks.size_bytes());
  }

  void copy_to_device(void* to, const void* from, size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_), "start a step");
  }

  // Rows that write no KV, for the tuner to run on.
  StepArrays upload_padding() {
    const StepArrays arrays = device_arrays(largest_shape(limits_));
    const std::vector<int32_t> slots(max_padded_rows(limits_), kNoSlot);
    copy_and_wait(arrays.slots, slots.data(), std::span(slots).size_bytes());
    return arrays;
  }

  // Loads the kernels that tuning and capture have not: those of prefill and of the sampler.
  void rehearse(int32_t scratch_page) {
    const std::array<int32_t, 2> tokens{};
    const int32_t count = std::min({2, limits_.max_step_tokens, limits_.max_context});
    const BatchEntry entry{.count = count,
                           .tokens = std::span(tokens).first(count),
                           .pages = {&scratch_page, 1},
                           .sampling = SamplingParams{}};
    submit({&entry, 1});
    collect();
  }

  Architecture architecture_;
  BackendLimits limits_;
  BackendMemory memory_;
  Stream stream_;
  Scratch scratch_;
  Activations activations_;
  DeviceBuffer<std::byte> block_;  // the running step's StepArrays
  DeviceBuffer<int32_t> sampled_;  // the tokens that the last step chose
  Sampler sampler_;
  std::optional<Decoder> decoder_;
  std::map<int, Graph> graphs_;  // by rows
  std::array<Flight, kMaxStepsInFlight> flights_;
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
  int last_sample_count_ = 0;
  bool has_logits_ = false;
};

// No other generation has cuBLASLt kernels with a scale for each row and each column, and the code that the others run
// has no instruction to widen FP8.
void require_fp8(std::string_view key) {
  if (const int generation = current_gpu().compute_capability; generation != 90) {
    fail_input("cannot run FP8 on the {}: it has compute capability {}.{}, and FP8 needs 9.0 (H100, H200); remove `{}`",
               current_gpu().name, generation / 10, generation % 10, key);
  }
  if (loaded_generation() < 90) {
    fail_input("cannot run FP8: this Stoker was built without code for the {}; remove `{}`", current_gpu().name, key);
  }
}

}  // namespace

void check_architecture(const Architecture& architecture) {
  if (architecture.head_dim != 64 && architecture.head_dim != 128 && architecture.head_dim != 256) {
    fail_input("cannot run heads of size {} on a GPU, only 64, 128 and 256; use the device cpu", architecture.head_dim);
  }
  const auto require_multiples_of = [&](int unit, std::string_view where, std::string_view remedy) {
    for (const int intermediate :
         {architecture.has_dense_mlp() ? architecture.intermediate : architecture.experts.intermediate,
          architecture.experts.intermediate}) {
      if (architecture.hidden % unit == 0 && intermediate % unit == 0) continue;
      fail_input("cannot run hidden size {} with intermediate size {} {}, only multiples of {}; {}",
                 architecture.hidden, intermediate, where, unit, remedy);
    }
  };
  require_multiples_of(8, "on a GPU", "use the device cpu");
  if (architecture.fp8_kv) require_fp8("quantize_kv");
  if (!architecture.fp8) return;
  require_fp8("quantize");
  require_multiples_of(16, "in FP8 on a GPU", "remove `quantize`");
}

std::unique_ptr<Backend> make_cuda_backend(const Architecture& architecture, const BackendLimits& limits) {
  check_architecture(architecture);
  return std::make_unique<CudaBackend>(architecture, limits);
}

}  // namespace stoker::cuda

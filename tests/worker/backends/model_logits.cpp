// model_logits FOLDER DEVICE bf16|fp8|fp8-kv
//
// Loads a model once, and makes one run for each line of standard input:
//
//   CHUNK COPIES PROMPT_LENGTH ZEROED TOKEN...
//
// The prompt goes through the model in chunks and the other tokens one at a time. The copies of the sequence start one
// step apart, so that steps mix prefill and decode. ZEROED is "nothing", a tensor's name, or "page" for the first KV
// page, once the prompt is in it. Standard output receives the logits after the prompt and after each later token, as
// float [copy][position][vocab].

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <iterator>
#include <numeric>
#include <random>
#include <sstream>

#include "base/error.h"
#include "ipc/region.h"
#include "worker/backends/device.h"
#include "worker/model/weights.h"

namespace stoker {
namespace {

constexpr BackendLimits kLimits{.max_sequences = 4, .max_step_tokens = 512, .max_context = 2048};
constexpr int kSequencePages = kLimits.max_context / KvLayout::kPageTokens;
constexpr int kPages = kLimits.max_sequences * kSequencePages;

struct Run {
  int chunk = 0;
  int copies = 0;
  int prompt_length = 0;
  std::string zeroed;
  std::vector<int32_t> tokens;
};

struct Copy {
  std::span<const int32_t> pages;
  int position = 0;
  std::vector<float> logits;
};

Run parse_run(const std::string& line) {
  Run run;
  std::istringstream words(line);
  words >> run.chunk >> run.copies >> run.prompt_length >> run.zeroed;
  run.tokens.assign(std::istream_iterator<int32_t>(words), {});
  if (run.tokens.empty() || run.copies > kLimits.max_sequences || std::ssize(run.tokens) > kLimits.max_context) {
    fail_input("cannot make the run {}", line);
  }
  return run;
}

class LoadedModel {
 public:
  LoadedModel(const Model& model, const std::string& device)
      : architecture_(model.architecture),
        page_bytes_(architecture_.kv_layout().page_bytes()),
        fill_(open_weights(model)),
        device_(open_device(device)),
        weights_(
            Region::create({.name = "weights", .device = device, .bytes = WeightLayout(architecture_).total_bytes})),
        kv_(Region::create({.name = "kv", .device = device, .bytes = kPages * page_bytes_, .writable = true})),
        backend_(device_->make_backend(architecture_, kLimits)),
        pages_(kPages) {
    device_->upload(weights_.data(), weights_.size(), fill_);
    backend_->warm_up({weights_.data(), kv_.data(), kPages}, 0, "");
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  std::vector<Copy> logits(const Run& run) {
    if (run.zeroed == "nothing" || run.zeroed == "page") return run_steps(run);
    const std::vector<WeightTensor> tensors = WeightLayout(architecture_).tensors;
    const auto tensor = std::ranges::find(tensors, run.zeroed, &WeightTensor::name);
    if (tensor == tensors.end()) fail_input("the model has no tensor {}", run.zeroed);
    device_->clear(weights_.data() + tensor->offset, tensor->bytes);
    std::vector<Copy> copies = run_steps(run);
    device_->upload(weights_.data() + tensor->offset, tensor->bytes,
                    [&](uint64_t offset, std::span<std::byte> into) { fill_(tensor->offset + offset, into); });
    return copies;
  }

 private:
  std::vector<Copy> run_steps(const Run& run) {
    // Pages in no order, whose unwritten slots hold NaN.
    std::ranges::shuffle(pages_, random_);
    device_->upload(kv_.data(), kv_.size(),
                    [](uint64_t, std::span<std::byte> into) { std::memset(into.data(), 0xff, into.size()); });
    std::vector<Copy> copies;
    do {
      if (std::ssize(copies) < run.copies) {
        copies.push_back({std::span(pages_).subspan(copies.size() * kSequencePages, kSequencePages)});
      }
    } while (step(run, copies));
    return copies;
  }

  bool step(const Run& run, std::vector<Copy>& copies) {
    std::vector<BatchEntry> batch;
    std::vector<Copy*> sampled;
    for (Copy& copy : copies) {
      if (copy.position == std::ssize(run.tokens)) continue;
      if (copy.position == run.prompt_length && run.zeroed == "page") {
        device_->clear(kv_.data() + copy.pages.front() * page_bytes_, page_bytes_);
      }
      const int count = std::clamp(run.prompt_length - copy.position, 1, run.chunk);
      batch.push_back({.position = copy.position,
                       .count = count,
                       .tokens = std::span(run.tokens).subspan(copy.position, count),
                       .pages = copy.pages});
      copy.position += count;
      if (copy.position < run.prompt_length) continue;
      batch.back().sampling = SamplingParams{};
      sampled.push_back(&copy);
    }
    if (batch.empty()) return false;

    backend_->submit(batch);
    const std::span<const Sample> collected = backend_->collect();
    const std::vector<Sample> samples(collected.begin(), collected.end());
    for (int i = 0; i < std::ssize(sampled); ++i) {
      const std::vector<float> logits = backend_->logits(i);
      if (logits.at(samples.at(i).chosen.token) < std::ranges::max(logits))
        fail("a greedy sample is not the largest logit");
      sampled[i]->logits.insert(sampled[i]->logits.end(), logits.begin(), logits.end());
    }
    return true;
  }

  Architecture architecture_;
  uint64_t page_bytes_;
  FillFunction fill_;
  std::unique_ptr<Device> device_;
  Region weights_;
  Region kv_;
  std::unique_ptr<Backend> backend_;
  std::vector<int32_t> pages_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat
};

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) {
  using namespace stoker;
  try {
    if (argc != 4) fail_input("usage: model_logits FOLDER DEVICE bf16|fp8|fp8-kv");
    const std::string_view precision = argv[3];
    LoadedModel model(read_model(argv[1], precision == "fp8", precision == "fp8-kv"), argv[2]);
    for (std::string line; std::getline(std::cin, line);) {
      for (const Copy& copy : model.logits(parse_run(line))) {
        write_all(STDOUT_FILENO,
                  {reinterpret_cast<const char*>(copy.logits.data()), copy.logits.size() * sizeof(float)},
                  "the logits");
      }
    }
    return 0;
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

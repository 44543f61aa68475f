#include <algorithm>
#include <vector>

#include "base/hash.h"
#include "base/units.h"
#include "cli/probe.h"
#include "ipc/channel.h"
#include "ipc/cuda_driver.h"
#include "supervisor/process/launch.h"

namespace stoker::probe {
namespace {

using Words = std::vector<uint64_t>;

constexpr size_t kWords = 1024;
constexpr size_t kBytes = kWords * sizeof(uint64_t);
constexpr cu::Call<void*, const void*, size_t> copy{"cuMemcpy"};

// This process's own memory and no region, so that the driver must save it. It lasts as long as the process.
void* allocate_on_gpu(int index) {
  cu::Device device = 0;
  cu::Context context = nullptr;
  cu::init(0);
  cu::device_at(&device, index);
  cu::retain_primary_context(&context, device);
  cu::push_context(context);

  const cu::AllocationProperties properties{.location = {.id = index}};
  const cu::Access access{.location = properties.location, .flags = cu::kReadWrite};
  size_t granularity = 0;
  cu::granularity(&granularity, &properties, cu::kMinimumGranularity);
  const size_t bytes = round_up(kBytes, granularity);
  cu::Address address = 0;
  cu::Allocation allocation = 0;
  cu::reserve_addresses(&address, bytes, 0, 0, 0);
  cu::allocate(&allocation, bytes, &properties, 0);
  cu::map(address, bytes, 0, allocation, 0);
  cu::set_access(address, bytes, &access, 1);
  return reinterpret_cast<void*>(address);
}

void serve(Channel& channel, const char* gpu) {
  Words words(kWords);
  std::ranges::generate(words, random_u64);
  void* on_gpu = gpu != nullptr ? allocate_on_gpu(std::stoi(gpu)) : nullptr;
  if (on_gpu != nullptr) copy(on_gpu, words.data(), kBytes);
  while (channel.receive()) {
    if (on_gpu != nullptr) copy(words.data(), on_gpu, kBytes);
    channel.send({kDigest, hash_bytes(std::as_bytes(std::span(words))).hex()});
  }
}

}  // namespace
}  // namespace stoker::probe

int main(int argc, char** argv) {
  using namespace stoker;
  Channel channel{UniqueFd(kFirstChannelFd)};
  try {
    probe::serve(channel, argc > 1 ? argv[1] : nullptr);
    return 0;
  } catch (const std::exception& error) {
    channel.send({probe::kFailure, error.what()});
    return 1;
  }
}

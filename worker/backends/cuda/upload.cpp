#include "worker/backends/cuda/upload.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/mapping.h"
#include "base/parallel.h"
#include "base/units.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {
namespace {

constexpr int kMaxThreads = 12;
constexpr uint64_t kPieceBytes = 2 * kMiB;  // one huge page

// Pinned memory for the threads to fill. Registering huge pages is many times faster than cudaMallocHost().
class Staging {
 public:
  explicit Staging(size_t pieces) : mapping_(Mapping::anonymous((pieces + 1) * kPieceBytes)) {
    auto* start = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(mapping_.data()), kPieceBytes));
    ::madvise(start, pieces * kPieceBytes, MADV_HUGEPAGE);  // without huge pages it is only slower
    check(cudaHostRegister(start, pieces * kPieceBytes, cudaHostRegisterDefault), "pin host memory");
    pinned_.reset(start);
  }

  std::byte* piece(size_t index) const { return pinned_.get() + index * kPieceBytes; }

 private:
  Mapping mapping_;
  Owned<std::byte*, cudaHostUnregister> pinned_;
};

// A thread fills one piece while its other is being copied.
struct UploadLane {
  std::array<Event, 2> copied;
  size_t turn = 0;
};

}  // namespace

void upload(std::byte* to, uint64_t bytes, const FillFunction& fill) {
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  std::vector<UploadLane> lanes(std::min(usable_cores(), kMaxThreads));
  const Staging staging(2 * lanes.size());
  const Stream stream;
  const auto copy_piece = [&](size_t index, int thread) {
    check(cudaSetDevice(device), "open the GPU");
    const size_t side = lanes[thread].turn++ % 2;
    const Event& copied = lanes[thread].copied[side];
    const uint64_t offset = index * kPieceBytes;
    const std::span piece(staging.piece(2 * thread + side), std::min(kPieceBytes, bytes - offset));
    copied.wait();
    fill(offset, piece);
    check(cudaMemcpyAsync(to + offset, piece.data(), piece.size(), cudaMemcpyHostToDevice, stream), "copy to the GPU");
    copied.record(stream);
  };
  try {
    parallel_for(divide_up(bytes, kPieceBytes), static_cast<int>(lanes.size()), copy_piece);
  } catch (...) {
    cudaStreamSynchronize(stream);  // copies still read the staging memory
    throw;
  }
  stream.wait();
}

}  // namespace stoker::cuda

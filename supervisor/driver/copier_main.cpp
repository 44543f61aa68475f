// stoker-copier [GPU-UUID]: moves regions' bytes for the supervisor. It owns none of them, so its death loses nothing.

#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/background.h"
#include "base/log.h"
#include "base/mapping.h"
#include "base/overloaded.h"
#include "base/parallel.h"
#include "base/units.h"
#include "ipc/channel.h"
#include "ipc/cuda_context.h"
#include "ipc/region.h"
#include "supervisor/driver/copier_protocol.h"
#include "supervisor/driver/gpu_mover.h"
#include "supervisor/driver/parent.h"
#include "supervisor/driver/slab_work.h"

namespace stoker::copier_call {
namespace {

constexpr uint64_t kHostPieceBytes = 16 * kMiB;
// Below this, reclaiming saves a wake less than a millisecond.
constexpr uint64_t kLeastReclaimedBytes = 2 * kGiB;

// Calls `work` on pieces of the spans, on every core: a page's first touch costs more than copying it.
void for_pieces(const std::vector<Span>& spans, const std::function<void(const Span&)>& work) {
  const std::vector<Span> pieces = pieces_of(spans, kHostPieceBytes);
  parallel_for(pieces.size(), usable_cores(), [&](size_t index, int /*thread*/) { work(pieces[index]); });
}

// Host memory that the GPU reaches at the bus's full rate.
class PinnedMemory {
 public:
  PinnedMemory(int fd, const GpuMover& gpu) : gpu_(gpu), mapping_(Mapping::shared(fd, size_of(fd), true)) {}
  PinnedMemory(PinnedMemory&&) = delete;
  ~PinnedMemory() {
    const CurrentContext current(gpu_.context());
    if (pinned_) cu::unpin.attempt(mapping_.data());
  }

  // The first caller pins it, and the others wait for that.
  std::byte* data() {
    std::call_once(pinning_, [this] { pin(); });
    return mapping_.data();
  }

  bool is_pinned() const { return pinned_; }  // after data()

 private:
  void pin() {
    for_pieces({{.bytes = mapping_.size()}},
               [this](const Span& piece) { ::madvise(mapping_.data() + piece.to, piece.bytes, MADV_POPULATE_WRITE); });
    const CurrentContext current(gpu_.context());
    const cu::Result result = cu::pin.attempt(mapping_.data(), mapping_.size(), 0);
    pinned_ = result == cu::kSuccess;
    if (pinned_) return;
    log_warning("cannot pin {}, so it will be copied more slowly: {}", format_bytes(mapping_.size()),
                cu::describe(result));
  }

  const GpuMover& gpu_;
  Mapping mapping_;
  std::once_flag pinning_;
  bool pinned_ = false;
};

// One end of a copy, in this process's addresses.
struct End {
  std::byte* data() const { return region ? region->data() : pinned ? pinned->data() : mapping.data(); }

  std::shared_ptr<PinnedMemory> pinned;
  Mapping mapping;
  std::optional<Region> region;
};

class Server {
 public:
  explicit Server(std::string gpu_uuid) : channel_(socket_to_parent()), gpu_uuid_(std::move(gpu_uuid)) {}

  [[noreturn]] void run() {
    const Overloaded handle{[this](Pin& call) { pin(std::move(call.fd)); },
                            [this](const Unpin& call) { unpin(call.fd.get()); },
                            [this](const Freed& call) { note_freed(call.bytes); },
                            [this](SlabWork& call) { begin(std::make_shared<SlabWork>(std::move(call))); },
                            [this](Copy& call) { begin(std::make_shared<Copy>(std::move(call))); }};
    while (std::optional<Frame> frame = channel_.receive()) {
      auto request = decode<Request>(std::move(*frame));
      std::visit(handle, request);
    }
    std::_Exit(0);  // copies may still be running
  }

 private:
  using FileId = std::pair<dev_t, ino_t>;

  static FileId id_of(int fd) {
    struct stat status{};
    ::fstat(fd, &status);
    return {status.st_dev, status.st_ino};
  }

  // A GPU that has no room for a context now may have it at the next call. Until then nothing is pinned or copied.
  void open_gpu() {
    try {
      if (!gpu_ && !gpu_uuid_.empty()) gpu_.emplace(gpu_uuid_);
    } catch (const Error& error) {
      why_no_gpu_ = error.what();
    }
    while (gpu_ && !to_pin_.empty()) {
      const auto entry = to_pin_.extract(to_pin_.begin());
      const auto memory = pinned_[entry.key()] = std::make_shared<PinnedMemory>(entry.mapped().get(), *gpu_);
      run_in_background([memory] { memory->data(); });
    }
  }

  void pin(UniqueFd fd) {
    const FileId id = id_of(fd.get());
    to_pin_[id] = std::move(fd);
    open_gpu();
  }

  void unpin(int fd) {
    to_pin_.erase(id_of(fd));
    auto entry = pinned_.extract(id_of(fd));
    if (entry) run_in_background([memory = std::move(entry.mapped())]() mutable { memory.reset(); });
  }

  void note_freed(uint64_t bytes) {
    if (!gpu_) return;
    const Instant zeroed_at = gpu_->note_freed(bytes);
    if (bytes < kLeastReclaimedBytes) return;
    run_in_background([this, zeroed_at] {
      std::this_thread::sleep_for((zeroed_at - Clock::now()) * 3 / 2);
      gpu_->reclaim();
    });
  }

  std::shared_ptr<PinnedMemory> pinned(const RegionHandle& memory) const {
    const auto found = memory.fd && memory.device == "cpu" ? pinned_.find(id_of(memory.fd.get())) : pinned_.end();
    return found == pinned_.end() ? nullptr : found->second;
  }

  void begin(std::shared_ptr<Copy> call) {
    open_gpu();
    if (!gpu_ && !gpu_uuid_.empty()) return send(Copied{call->call, why_no_gpu_});
    run_in_background([this, from = pinned(call->from), to = pinned(call->to), call]() mutable {
      Copied answer{.call = call->call};
      try {
        answer.created = copy(*call, std::move(from), std::move(to));
      } catch (const std::exception& error) {
        answer.error = error.what();
      }
      call.reset();  // once the supervisor has its answer, it alone keeps that memory alive
      send(std::move(answer));
    });
  }

  void begin(std::shared_ptr<SlabWork> call) {
    open_gpu();
    try {
      if (!gpu_) throw Error(why_no_gpu_);
      if (!kernels_) kernels_.emplace(*gpu_);
    } catch (const Error& error) {
      return send(Copied{call->call, error.what()});
    }
    run_in_background([this, in_ram = pinned(call->store), call]() mutable {
      Copied answer{.call = call->call};
      try {
        MappedSlabs slabs(*kernels_, *gpu_, *call, answer);
        const End store = call->store.fd ? open(call->store, in_ram, call->kind == SlabWork::Kind::kSave) : End{};
        std::byte* const stored = store.data();
        send(Moving{call->call});
        slabs.carry_out(stored, in_ram && in_ram->is_pinned());
        // A recovery need not wait for the unmapping, but a park must find the memory free.
        if (call->kind == SlabWork::Kind::kRepair) return send(std::move(answer));
      } catch (const std::exception& error) {
        answer = {call->call, error.what()};
      }
      call.reset();
      send(std::move(answer));
    });
  }

  void send(const Reply& answer) {
    const std::scoped_lock lock(sending_);
    channel_.send(encode(answer));
  }

  End open(const RegionHandle& memory, std::shared_ptr<PinnedMemory> pinned, bool writing) const {
    const bool on_host = memory.device == "cpu";
    if (!on_host && !gpu_) fail("this copier has no GPU");
    RegionSpec spec{memory.name, on_host ? "cpu" : formatted("cuda:{}", gpu_->index()), memory.bytes};
    spec.writable = writing && memory.writable;
    if (!memory.fd) return {.region = Region::create(spec)};
    if (!on_host) return {.region = Region::open(spec, memory)};
    if (size_of(memory.fd.get()) < memory.bytes) fail("its copy on the host has been cut short");
    if (pinned) return {.pinned = std::move(pinned)};
    return {.mapping = Mapping::shared(memory.fd.get(), memory.bytes, writing)};
  }

  UniqueFd copy(const Copy& call, std::shared_ptr<PinnedMemory> from_pinned, std::shared_ptr<PinnedMemory> to_pinned) {
    for (const Span& span : call.spans) {
      if (span.from + span.bytes > call.from.bytes || span.to + span.bytes > call.to.bytes)
        fail("a span is out of bounds");
    }
    const End source = call.spans.empty() ? End{} : open(call.from, std::move(from_pinned), false);
    End target = open(call.to, std::move(to_pinned), true);
    const std::byte* from = source.data();
    std::byte* to = target.data();
    if (call.from.device == "cpu" && call.to.device == "cpu") {
      for_pieces(call.spans, [=](const Span& piece) { std::memcpy(to + piece.to, from + piece.from, piece.bytes); });
    } else {
      send(Moving{call.call});
      gpu_->move(from, to, call.spans, source.pinned && source.pinned->is_pinned());
    }
    return call.to.fd ? UniqueFd() : target.region->commit().fd;
  }

  Channel channel_;
  std::mutex sending_;
  std::string gpu_uuid_;
  std::optional<GpuMover> gpu_;  // set before any thread uses it, as is the next
  std::optional<ChunkKernels> kernels_;

  // Of the main thread.
  std::string why_no_gpu_;
  std::map<FileId, UniqueFd> to_pin_;
  std::map<FileId, std::shared_ptr<PinnedMemory>> pinned_;
};

}  // namespace
}  // namespace stoker::copier_call

int main(int argc, char** argv) {
  try {
    stoker::copier_call::Server(argc > 1 ? argv[1] : "").run();
  } catch (const std::exception& error) {
    stoker::log_error("{}", error.what());
    return 1;
  }
}

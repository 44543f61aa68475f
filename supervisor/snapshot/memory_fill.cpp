#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/parallel.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/memory.h"

namespace stoker {
namespace {

class Target {
 public:
  explicit Target(pid_t pid) : pid_(pid), pidfd_(open_pidfd(pid)) {}

  void write(std::span<const std::byte> bytes, const std::vector<iovec>& places) const {
    // A cancelled restore's threads run on, and the pid of a dead process could become another's.
    pollfd death{pidfd_.get(), POLLIN};
    if (::poll(&death, 1, 0) > 0) fail("process {} died while its memory was put back", pid_);
    const iovec source{const_cast<std::byte*>(bytes.data()), bytes.size()};
    const ssize_t written = ::process_vm_writev(pid_, &source, 1, places.data(), places.size(), 0);
    if (written < 0) fail_errno("cannot put back the memory of process {}", pid_);
    if (std::cmp_less(written, bytes.size())) fail("cannot put back all the memory of process {}", pid_);
  }

  // The kernel gathers shared memory into a huge page only on request, and only where a page is there already. If it
  // cannot, the pages stay small.
  void make_huge(uint64_t address, uint64_t bytes) const {
    constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1
    for (uint64_t page = address; page < address + bytes; page += kHugePageBytes) {
      char byte = 0;
      const iovec here{&byte, 1};
      const iovec there{reinterpret_cast<void*>(page), 1};
      ::process_vm_readv(pid_, &here, 1, &there, 1, 0);
    }
    const iovec range{reinterpret_cast<void*>(address), bytes};
    ::syscall(SYS_process_madvise, pidfd_.get(), &range, 1, kCollapse, 0);
  }

 private:
  pid_t pid_;
  UniqueFd pidfd_;
};

std::vector<PageRun> read_runs(const fs::path& file) {
  const UniqueFd fd = open_file(file, O_RDONLY);
  std::vector<PageRun> runs(size_of(fd.get()) / sizeof(PageRun));
  read_exactly_at(fd.get(), std::as_writable_bytes(std::span(runs)), 0, file.native());
  return runs;
}

class Filler {
 public:
  Filler(const fs::path& extents_file, const std::vector<pid_t>& pids) : extents_(read_runs(extents_file)) {
    for (const PageRun& extent : extents_) {
      offsets_.push_back(offsets_.back() + extent.bytes);
      if (!targets_.contains(extent.pid)) targets_.emplace(extent.pid, with_inner_pid(pids, extent.pid));
    }
  }

  uint64_t bytes() const { return offsets_.back(); }

  // One system call for each process that has a share in the block.
  void place(uint64_t offset, std::span<const std::byte> block) const {
    size_t index = std::ranges::upper_bound(offsets_, offset) - offsets_.begin() - 1;
    while (!block.empty()) {
      const uint64_t pid = extents_[index].pid;
      std::vector<iovec> places;
      size_t share = 0;
      for (; share < block.size() && extents_[index].pid == pid; ++index) {
        const uint64_t skipped = offset + share - offsets_[index];
        const size_t length = std::min(extents_[index].bytes - skipped, block.size() - share);
        places.push_back({reinterpret_cast<void*>(extents_[index].address + skipped), length});
        share += length;
      }
      targets_.at(pid).write(block.first(share), places);
      block = block.subspan(share);
      offset += share;
    }
  }

 private:
  std::vector<PageRun> extents_;
  std::vector<uint64_t> offsets_{0};  // where each extent starts in the memory part, and where the last ends
  std::map<uint64_t, Target> targets_;
};

}  // namespace

void fill_memory(const fs::path& image, const Part& memory, const std::vector<pid_t>& pids) {
  const std::vector<PageRun> huge =
      fs::exists(image / kHugePart) ? read_runs(image / kHugePart) : std::vector<PageRun>();
  parallel_for(huge.size(), usable_cores(), [&](size_t index, int /*thread*/) {
    Target(with_inner_pid(pids, huge[index].pid)).make_huge(huge[index].address, huge[index].bytes);
  });
  const Filler filler(image / kExtentsPart, pids);
  if (filler.bytes() != memory.bytes) throw CorruptImage(formatted("{} does not fit {}", kExtentsPart, kMemoryPart));
  verify_parts(image, {memory},
               [&](uint64_t offset, std::span<const std::byte> block) { filler.place(offset, block); });
}

}  // namespace stoker

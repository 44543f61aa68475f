#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <set>

#include "base/error.h"
#include "base/units.h"
#include "supervisor/snapshot/criu_image.h"
#include "supervisor/snapshot/memory.h"

namespace stoker {
namespace {

// Field numbers and flags of CRIU's messages.
constexpr int kTreePid = 1, kTreeThreads = 5;
constexpr int kCoreThread = 5, kThreadRseq = 15, kRseqAddress = 1;
constexpr int kMmAreas = 14, kAreaStart = 1, kAreaEnd = 2, kAreaOffset = 3, kAreaFile = 4, kAreaProtection = 5,
              kAreaFlags = 6, kAreaStatus = 7, kAreaAdvice = 9;
constexpr int kEntryId = 2, kEntryMemfd = 20, kMemfdInode = 5, kInodePages = 5, kInodeId = 7, kInodeHugetlb = 8;
constexpr int kPagesId = 1, kRunAddress = 1, kRunOldPages = 2, kRunFlags = 4, kRunPages = 5;
constexpr uint64_t kStatusAnonymousPrivate = 1 << 9;
constexpr uint64_t kStatusMemfd = 1 << 14;                      // which shared anonymous memory is too
constexpr uint64_t kStatusOrdinary = 1 << 0 | 1 << 1 | 1 << 5;  // regular, stack, heap
constexpr uint64_t kRunPresent = 1 << 2;

const uint64_t page_bytes = ::sysconf(_SC_PAGESIZE);

// Anonymous private memory: the only kind in which a page that the image lacks reads as zero.
struct Area {
  uint64_t start = 0;
  uint64_t end = 0;
  bool fillable = false;
};

struct Process {
  uint64_t pid = 0;
  std::vector<Area> areas;
  std::vector<Message> shared_areas;  // of memfds; those that are writable, and large enough to matter
  std::set<uint64_t> kernel_pages;    // the kernel keeps each thread's CPU number there, from before the fill
};

Process read_process(const fs::path& image, const Message& node) {
  Process process{node.number(kTreePid)};
  const fs::path mm = image / formatted("mm-{}.img", process.pid);
  if (!fs::exists(mm)) return process;  // a zombie
  for (const Message& area : CriuImage::read(mm).entries.at(0).messages(kMmAreas)) {
    const uint64_t flags = area.number(kAreaFlags);
    const bool writable = (area.number(kAreaProtection) & PROT_WRITE) != 0;
    if ((area.number(kAreaStatus) & kStatusMemfd) != 0 && (flags & MAP_SHARED) != 0 && writable &&
        area.number(kAreaEnd) - area.number(kAreaStart) >= kHugePageBytes)
      process.shared_areas.push_back(area);
    if ((area.number(kAreaStatus) & ~kStatusOrdinary) != kStatusAnonymousPrivate || (flags & MAP_HUGETLB) != 0)
      continue;
    const bool fillable = writable && (flags & MAP_GROWSDOWN) == 0;
    process.areas.push_back({area.number(kAreaStart), area.number(kAreaEnd), fillable});
  }
  for (const uint64_t thread : node.numbers(kTreeThreads)) {
    const Message core = CriuImage::read(image / formatted("core-{}.img", thread)).entries.at(0);
    process.kernel_pages.insert(core.message(kCoreThread).message(kThreadRseq).number(kRseqAddress) / page_bytes);
  }
  return process;
}

// CRIU lets forked processes share equal pages again, which a fill would not.
void leave_inherited_areas(std::vector<Process>& processes) {
  std::map<std::pair<uint64_t, uint64_t>, int> owners;
  for (const Process& process : processes) {
    for (const Area& area : process.areas) ++owners[{area.start, area.end}];
  }
  for (Process& process : processes) {
    for (Area& area : process.areas) area.fillable = area.fillable && owners[{area.start, area.end}] == 1;
  }
}

enum class Fate : uint8_t { kStays, kDropped, kExtracted };

bool is_zero(std::string_view page) {
  return page.front() == 0 && std::memcmp(page.data(), page.data() + 1, page.size() - 1) == 0;
}

Fate fate_of(const Process& process, uint64_t address, std::string_view page) {
  const auto area = std::ranges::upper_bound(process.areas, address, {}, &Area::end);
  if (area == process.areas.end() || address < area->start) return Fate::kStays;
  if (is_zero(page)) return Fate::kDropped;
  return area->fillable && !process.kernel_pages.contains(address / page_bytes) ? Fate::kExtracted : Fate::kStays;
}

// A file of pages, and where they belong.
class PageWriter {
 public:
  explicit PageWriter(const fs::path& path) : path_(path), fd_(open_file(path, O_WRONLY | O_CREAT | O_EXCL)) {}

  // `joins` lets it extend the last extent if it follows that.
  void add(uint64_t pid, uint64_t address, std::string_view page, bool joins) {
    if (!joins || extents_.empty() || extents_.back().pid != pid ||
        extents_.back().address + extents_.back().bytes != address) {
      extents_.push_back({pid, address, 0});
    }
    extents_.back().bytes += page.size();
    pending_ += page;
    if (pending_.size() >= kMiB) flush();
  }

  const std::vector<PageRun>& extents() const { return extents_; }

  void flush() {
    write_all(fd_.get(), pending_, path_.native());
    pending_.clear();
  }

 private:
  fs::path path_;
  UniqueFd fd_;
  std::string pending_;
  std::vector<PageRun> extents_;
};

// Reads a file of pages from start to end, and takes its name away.
class PageReader {
 public:
  explicit PageReader(const fs::path& path) : path_(path), fd_(open_file(path, O_RDONLY)), bytes_(size_of(fd_.get())) {
    fs::remove(path);
  }

  std::string_view next() {
    if (used_ == block_.size()) {
      block_.resize(std::clamp(bytes_ - offset_, page_bytes, kMiB));
      read_exactly_at(fd_.get(), std::as_writable_bytes(std::span(block_)), offset_, path_.native());
      offset_ += block_.size();
      used_ = 0;
    }
    return std::string_view(block_).substr(std::exchange(used_, used_ + page_bytes), page_bytes);
  }

  bool at_end() const { return offset_ == bytes_ && used_ == block_.size(); }

 private:
  fs::path path_;
  UniqueFd fd_;
  uint64_t bytes_;
  uint64_t offset_ = 0;
  std::string block_;
  size_t used_ = 0;
};

Message narrowed(Message run, const PageRun& extent) {
  run.set_number(kRunAddress, extent.address);
  run.set_number(run.has(kRunPages) ? kRunPages : kRunOldPages, extent.bytes / page_bytes);
  return run;
}

// A pagemap is a header and then runs of pages, whose contents follow each other in the pages file. This keeps only the
// pages for which `stays` gives true.
void filter_pages(const fs::path& pagemap_file,
                  const std::function<bool(uint64_t address, std::string_view page)>& stays) {
  const fs::path image = pagemap_file.parent_path();
  const CriuImage pagemap = CriuImage::read(pagemap_file);
  const fs::path pages_file = image / formatted("pages-{}.img", pagemap.entries.at(0).number(kPagesId));
  PageReader pages(pages_file);
  PageWriter staying(pages_file);
  CriuImage rewritten{pagemap.magic, {pagemap.entries.front()}};

  for (const Message& run : std::span(pagemap.entries).subspan(1)) {
    if ((run.number(kRunFlags) & kRunPresent) == 0) fail("CRIU left pages out of {}", pages_file.string());
    const size_t first = staying.extents().size();
    const uint64_t start = run.number(kRunAddress);
    const uint64_t end = start + run.number(run.has(kRunPages) ? kRunPages : kRunOldPages) * page_bytes;
    for (uint64_t address = start; address < end; address += page_bytes) {
      const std::string_view page = pages.next();
      if (stays(address, page)) staying.add(0, address, page, address != start);
    }
    for (const PageRun& part : std::span(staying.extents()).subspan(first))
      rewritten.entries.push_back(narrowed(run, part));
  }
  if (!pages.at_end()) fail("{} is not laid out as this Stoker expects", pages_file.string());
  staying.flush();
  rewritten.write(pagemap_file);
}

// The advice stays with the area, as if the program had given it. It is given where a third of the huge pages' bytes
// will be used.
void advise_huge_pages(const fs::path& mm_file, std::span<const PageRun> extracted) {
  CriuImage mm = CriuImage::read(mm_file);
  std::vector<Message> areas = mm.entries.at(0).messages(kMmAreas);
  mm.entries.front().erase(kMmAreas);
  for (Message& area : areas) {
    const uint64_t start = area.number(kAreaStart);
    const uint64_t end = area.number(kAreaEnd);
    uint64_t bytes = 0;
    std::set<uint64_t> huge_pages;
    const auto run_end = [](const PageRun& run) { return run.address + run.bytes; };
    for (auto run = std::ranges::upper_bound(extracted, start, {}, run_end);
         run != extracted.end() && run->address < end; ++run) {
      const uint64_t from = std::max(start, run->address);
      const uint64_t to = std::min(end, run_end(*run));
      bytes += to - from;
      for (uint64_t page = from / kHugePageBytes; page * kHugePageBytes < to; ++page) huge_pages.insert(page);
    }
    const uint64_t advice = area.number(kAreaAdvice);
    if (bytes >= kHugePageBytes && 3 * bytes >= huge_pages.size() * kHugePageBytes &&
        (advice & 1 << MADV_NOHUGEPAGE) == 0)
      area.set_number(kAreaAdvice, advice | 1 << MADV_HUGEPAGE);
    mm.entries.front().add_bytes(kMmAreas, area.encode());
  }
  mm.write(mm_file);
}

void extract_private(const fs::path& image, const Process& process, PageWriter& extracted) {
  const size_t first = extracted.extents().size();
  filter_pages(image / formatted("pagemap-{}.img", process.pid), [&](uint64_t address, std::string_view page) {
    const Fate fate = fate_of(process, address, page);
    if (fate == Fate::kExtracted) extracted.add(process.pid, address, page, true);
    return fate == Fate::kStays;
  });
  advise_huge_pages(image / formatted("mm-{}.img", process.pid), std::span(extracted.extents()).subspan(first));
}

// By the id of a memfd in CRIU's table of files.
std::map<uint64_t, fs::path> pagemaps_of_memfds(const fs::path& image) {
  std::map<uint64_t, fs::path> pagemaps;
  if (!fs::exists(image / "memfd.img")) return pagemaps;
  const CriuImage inodes = CriuImage::read(image / "memfd.img");
  for (const Message& file : CriuImage::read(image / "files.img").entries) {
    for (const Message& inode : file.has(kEntryMemfd) ? std::span(inodes.entries) : std::span<const Message>()) {
      if (inode.number(kInodeId) == file.message(kEntryMemfd).number(kMemfdInode) && inode.number(kInodeHugetlb) == 0)
        pagemaps[file.number(kEntryId)] = image / formatted("pagemap-shmem-{}.img", inode.number(kInodePages));
    }
  }
  return pagemaps;
}

// Shared memory, such as what a GPU's driver has pinned, is put back through one mapping of it. Its pagemap has
// offsets.
void extract_shared(const fs::path& pagemap_file, uint64_t pid, const Message& area, PageWriter& extracted,
                    std::vector<PageRun>& huge) {
  constexpr uint64_t kBytesForOneThread = 16 * kHugePageBytes;
  const uint64_t start = area.number(kAreaStart);
  uint64_t present_from = 0;
  uint64_t present_to = 0;
  filter_pages(pagemap_file, [&](uint64_t offset, std::string_view page) {
    const uint64_t address = start + offset - area.number(kAreaOffset);
    if (offset < area.number(kAreaOffset) || address >= area.number(kAreaEnd)) return true;
    if (!is_zero(page)) extracted.add(pid, address, page, true);
    if (std::exchange(present_to, address + page_bytes) != address) present_from = address;
    if (present_to % kHugePageBytes != 0 || present_to - present_from < kHugePageBytes) return false;
    const uint64_t whole = present_to - kHugePageBytes;
    if (whole == start || huge.empty() || huge.back().pid != pid || huge.back().address + huge.back().bytes != whole ||
        huge.back().bytes == kBytesForOneThread)
      huge.push_back({pid, whole, 0});
    huge.back().bytes += kHugePageBytes;
    return false;
  });
}

void write_runs(const fs::path& file, std::span<const PageRun> runs) {
  write_all(open_file(file, O_WRONLY | O_CREAT | O_EXCL).get(),
            {reinterpret_cast<const char*>(runs.data()), runs.size_bytes()}, file.native());
}

}  // namespace

void extract_memory(const fs::path& image) {
  std::vector<Process> processes;
  for (const Message& node : CriuImage::read(image / "pstree.img").entries)
    processes.push_back(read_process(image, node));
  leave_inherited_areas(processes);

  PageWriter extracted(image / kMemoryPart);
  for (const Process& process : processes) {
    if (!process.areas.empty()) extract_private(image, process, extracted);
  }
  std::vector<PageRun> huge;
  const std::map<uint64_t, fs::path> pagemaps = pagemaps_of_memfds(image);
  std::set<fs::path> done;
  for (const Process& process : processes) {
    for (const Message& area : process.shared_areas) {
      const auto pagemap = pagemaps.find(area.number(kAreaFile));
      if (pagemap != pagemaps.end() && done.insert(pagemap->second).second)
        extract_shared(pagemap->second, process.pid, area, extracted, huge);
    }
  }
  extracted.flush();
  write_runs(image / kExtentsPart, extracted.extents());
  write_runs(image / kHugePart, huge);
}

}  // namespace stoker

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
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
constexpr int kMmAreas = 14, kAreaStart = 1, kAreaEnd = 2, kAreaProtection = 5, kAreaFlags = 6, kAreaStatus = 7;
constexpr int kPagesId = 1, kRunAddress = 1, kRunOldPages = 2, kRunFlags = 4, kRunPages = 5;
constexpr uint64_t kStatusAnonymousPrivate = 1 << 9;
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
  std::set<uint64_t> kernel_pages;  // the kernel keeps each thread's CPU number there, from before the fill
};

Process read_process(const fs::path& image, const Message& node) {
  Process process{node.number(kTreePid)};
  const fs::path mm = image / formatted("mm-{}.img", process.pid);
  if (!fs::exists(mm)) return process;  // a zombie
  for (const Message& area : CriuImage::read(mm).entries.at(0).messages(kMmAreas)) {
    const uint64_t flags = area.number(kAreaFlags);
    if ((area.number(kAreaStatus) & ~kStatusOrdinary) != kStatusAnonymousPrivate || (flags & MAP_HUGETLB) != 0)
      continue;
    const bool fillable = (area.number(kAreaProtection) & PROT_WRITE) != 0 && (flags & MAP_GROWSDOWN) == 0;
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

Fate fate_of(const Process& process, uint64_t address, std::string_view page) {
  const auto area = std::ranges::upper_bound(process.areas, address, {}, &Area::end);
  if (area == process.areas.end() || address < area->start) return Fate::kStays;
  if (page.front() == 0 && std::memcmp(page.data(), page.data() + 1, page.size() - 1) == 0) return Fate::kDropped;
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

// A pagemap is a header and then runs of pages, whose contents follow each other in the pages file.
void extract_from(const fs::path& image, const Process& process, PageWriter& extracted) {
  const fs::path pagemap_file = image / formatted("pagemap-{}.img", process.pid);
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
      const Fate fate = fate_of(process, address, page);
      if (fate == Fate::kStays) staying.add(process.pid, address, page, address != start);
      if (fate == Fate::kExtracted) extracted.add(process.pid, address, page, true);
    }
    for (const PageRun& part : std::span(staying.extents()).subspan(first))
      rewritten.entries.push_back(narrowed(run, part));
  }
  if (!pages.at_end()) fail("{} is not laid out as this Stoker expects", pages_file.string());
  staying.flush();
  rewritten.write(pagemap_file);
}

}  // namespace

void extract_memory(const fs::path& image) {
  std::vector<Process> processes;
  for (const Message& node : CriuImage::read(image / "pstree.img").entries)
    processes.push_back(read_process(image, node));
  leave_inherited_areas(processes);

  PageWriter extracted(image / kMemoryPart);
  for (const Process& process : processes) {
    if (!process.areas.empty()) extract_from(image, process, extracted);
  }
  extracted.flush();
  const std::span extents(extracted.extents());
  write_all(open_file(image / kExtentsPart, O_WRONLY | O_CREAT | O_EXCL).get(),
            {reinterpret_cast<const char*>(extents.data()), extents.size_bytes()}, kExtentsPart);
}

}  // namespace stoker

#pragma once

#include <memory>
#include <vector>

#include "supervisor/memory/park_store.h"
#include "supervisor/memory/place.h"

// Slabs are the large GPU allocations of a program that knows nothing of Stoker. See docs/reference/slabs.md.

namespace stoker {

// One rank has mapped another's slab. Each knows it by an address of its own.
struct Loan {
  int32_t borrower = 0;
  uint64_t borrowed_as = 0;
  int32_t owner = 0;
  uint64_t address = 0;
  static auto fields(auto& m) { return std::tie(m.borrower, m.borrowed_as, m.owner, m.address); }
};

// What the slabs of a suspended instance held. Every copy of that instance expects exactly this.
struct Baseline {
  struct SlabRecord {
    int32_t process = 0;
    uint64_t address = 0;
    uint64_t bytes = 0;
    uint32_t device = 0;
    static auto fields(auto& m) { return std::tie(m.process, m.address, m.bytes, m.device); }
  };

  DeviceBytes slab_bytes() const;

  uint64_t secret = 0;  // the hash's key
  std::vector<SlabRecord> slabs;
  std::vector<ChunkDigest> digests;  // of all the slabs' chunks, in order
  std::vector<Loan> loans;
  static auto fields(auto& m) { return std::tie(m.secret, m.slabs, m.digests, m.loans); }

  std::vector<int64_t> slots;  // see store_slots()
  // The chunks that are not zero, then the `fields`, and then the length of those.
  std::shared_ptr<HostCopy> store;
};

// Nothing may be writing the slabs. Those of one device must stand together.
Task<std::shared_ptr<Baseline>> take_baseline(ParkStore& parking, Devices devices, const std::vector<Slab>& slabs,
                                              std::vector<Loan> loans, Duration timeout);
// From a store that take_baseline() has filled. It blocks, and throws a bad-input Error if the store is damaged.
std::shared_ptr<Baseline> read_baseline(int store);
// Gives a baseline that is on disk a pinned copy in RAM, if there is room.
Task<> keep_in_ram(ParkStore& parking, Devices devices, std::shared_ptr<Baseline> baseline, Duration timeout);

struct Repair {
  std::vector<Slab> slabs;
  uint64_t bytes = 0;  // that differed
};

// The baseline's slabs. Each gets the descriptor of one of `used` that has its size and device, if there is one.
std::vector<Slab> match_slabs(const Baseline& baseline, std::vector<Slab>& used);

// Makes those slabs hold the baseline, and creates the ones without a descriptor. It maps them at once, but reads and
// writes nothing until `unused` has ended. Throws a bad-input Error if the baseline is corrupt.
Task<Repair> repair_slabs(ParkStore& parking, Devices devices, std::shared_ptr<Baseline> baseline,
                          std::vector<Slab> slabs, Task<> unused, std::function<void()> on_mapped, Duration timeout);

DeviceBytes bytes_of(const std::vector<Slab>& slabs);
// Closing the descriptors of a whole card's memory would stall the loop.
Task<> free_slabs(std::vector<Slab> slabs);

// The slabs of instances that have died, which the next instance may take. They are freed if none does.
class FreeSlabs {
 public:
  // Those of one instance.
  struct Set {
    std::vector<Slab> slabs;
    std::weak_ptr<void> user;  // expires when no process can write to them any more
  };

  void put(Set set);
  Set take();
  Task<> free_all();
  void clear() { sets_.clear(); }
  uint64_t bytes(size_t device) const;  // without those that their instance still has

 private:
  Task<> expire();

  std::vector<Set> sets_;
  Job expiring_;
};

}  // namespace stoker

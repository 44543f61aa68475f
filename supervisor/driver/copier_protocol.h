#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "ipc/slab_protocol.h"
#include "ipc/worker_protocol.h"
#include "supervisor/driver/chunk_hash.h"

// What the supervisor and a stoker-copier say to each other. Copies run side by side, and each is answered once.
//
// A RegionHandle here is any memory. With the device "cpu" its descriptor is a memfd or a file. With any other it is
// GPU memory: of the copier's own GPU or, as a source, of one that this GPU can reach.

namespace stoker {

struct Span {
  uint64_t from = 0;
  uint64_t to = 0;
  uint64_t bytes = 0;
  bool operator==(const Span&) const = default;
  static auto fields(auto& m) { return std::tie(m.from, m.to, m.bytes); }
};

namespace copier_call {

// Keep this memfd mapped and pinned, until Unpin.
struct Pin {
  UniqueFd fd;
  static auto fields(auto& m) { return std::tie(m.fd); }
};

struct Unpin {
  UniqueFd fd;
  static auto fields(auto& m) { return std::tie(m.fd); }
};

// If `to` has no descriptor, it is created as a region, and committed after the copy.
struct Copy {
  uint64_t call = 0;
  RegionHandle from;
  RegionHandle to;
  std::vector<Span> spans;
  static auto fields(auto& m) { return std::tie(m.call, m.from, m.to, m.spans); }
};

// Work on the chunks of some slabs, taken in order. Slabs without a descriptor are created first.
struct SlabWork {
  enum class Kind : uint8_t {
    kHash,
    kSave,    // copy those that have a slot to the store
    kRepair,  // copy from the store, or zero, those that differ from their digests
  };

  uint64_t call = 0;
  Kind kind = Kind::kHash;
  uint64_t secret = 0;
  std::vector<Slab> slabs;
  std::vector<ChunkDigest> digests;
  std::vector<int64_t> slots;
  RegionHandle store;
  UniqueFd
      start;  // a pipe, or none: the slabs are only mapped until it holds a byte, and the work fails if it never does
  static auto fields(auto& m) {
    return std::tie(m.call, m.kind, m.secret, m.slabs, m.digests, m.slots, m.store, m.start);
  }
};

// That much of the GPU's memory is being given back to the driver.
struct Freed {
  uint64_t bytes = 0;
  static auto fields(auto& m) { return std::tie(m.bytes); }
};

// A SlabWork, or a Copy to or from a GPU, has made and mapped its memory, and has only bytes left to move.
struct Moving {
  uint64_t call = 0;
  static auto fields(auto& m) { return std::tie(m.call); }
};

struct Copied {
  uint64_t call = 0;
  std::string error;  // empty if it worked
  UniqueFd created;
  // The rest answers a SlabWork.
  std::vector<UniqueFd> created_slabs;
  std::vector<ChunkDigest> digests;
  uint64_t repaired_bytes = 0;
  bool corrupt = false;  // a chunk from the store differs from its digest
  static auto fields(auto& m) {
    return std::tie(m.call, m.error, m.created, m.created_slabs, m.digests, m.repaired_bytes, m.corrupt);
  }
};

using Request = std::variant<Pin, Unpin, Copy, Freed, SlabWork>;
using Reply = std::variant<Copied, Moving>;

}  // namespace copier_call
}  // namespace stoker

#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>

#include "base/fd.h"

// What the supervisor and the library in worker/preload/gpu say to each other.
//
// A snapshot can hold no connection, so the library has none until it is asked for one. The main process, and each that
// has slabs, has a thread named kSlabThread. A SlabCall sends that thread a signal with a number, and the thread
// connects to the abstract socket of that number.
//
//   <- ShareSlabs   Slab... ->   SlabsDetached ->        or, with `keep_mapped`, SlabsAttached
//   <- Slab...  <- AttachSlabs   SlabsAttached ->
//   SlabFreed ->   <- SlabFreed                          while attached

namespace stoker {

inline constexpr const char* kSlabThread = "stoker-slabs";

// Set if the worker has several ranks: the UUIDs of its GPUs, with commas between them.
inline constexpr const char* kRanksVariable = "STOKER_GPUS";

// A thread that makes a call which slabs cannot serve takes the name kUnfitThread, writes kUnfitLine and the call's
// name to standard error, and waits to be killed. The name proves that the line is not a client's text.
inline constexpr const char* kUnfitThread = "stoker-unfit";
inline constexpr std::string_view kUnfitLine = "stoker: the program needs `slabs = false`, as it calls ";

// The memory behind one large allocation of a program. It lives while any process holds the descriptor.
// The driver cannot export what it has imported, so a slab that came from the supervisor goes back without one.
struct Slab {
  int32_t process = 0;   // the pid that its process knows itself by
  uint64_t address = 0;  // or a small number, for memory that the program has mapped itself
  uint64_t bytes = 0;
  UniqueFd fd;
  uint32_t device = 0;    // its index among the worker's GPUs
  bool borrowed = false;  // it is another rank's slab, and only its descriptor tells which
  static auto fields(auto& m) { return std::tie(m.process, m.address, m.bytes, m.fd, m.device, m.borrowed); }
};

inline Slab duplicate(const Slab& slab) {
  return {slab.process, slab.address, slab.bytes, slab.fd ? duplicate(slab.fd.get()) : UniqueFd(),
          slab.device,  slab.borrowed};
}

struct ShareSlabs {
  bool keep_mapped = false;
  static auto fields(auto& m) { return std::tie(m.keep_mapped); }
};

struct AttachSlabs {};

struct SlabsDetached {};

struct SlabsAttached {
  UniqueFd lifeline;
  bool shares_memory = false;  // with other ranks
  std::string obstacle;        // to a checkpoint; only in answer to ShareSlabs
  static auto fields(auto& m) { return std::tie(m.lifeline, m.shares_memory, m.obstacle); }
};

// The program has freed it. The same message comes back once the supervisor has let go of the memory too.
struct SlabFreed {
  uint64_t address = 0;
  static auto fields(auto& m) { return std::tie(m.address); }
};

struct SlabFailure {
  std::string reason;
  static auto fields(auto& m) { return std::tie(m.reason); }
};

using SlabMessage = std::variant<Slab, ShareSlabs, AttachSlabs, SlabsDetached, SlabsAttached, SlabFreed, SlabFailure>;

}  // namespace stoker

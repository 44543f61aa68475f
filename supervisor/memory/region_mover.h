#pragma once

#include <memory>
#include <vector>

#include "supervisor/memory/park_store.h"
#include "supervisor/memory/place.h"

namespace stoker {

// Copies regions from one device to another, or within one. Between two GPUs it copies peer to peer, or through the
// host if the driver refuses that. Host memory on either side is a memfd or a file.
class RegionMover {
 public:
  RegionMover(ParkStore& store, const Place& from, const Place& to, Duration timeout);

  // A new region with the same name and bytes.
  Task<RegionHandle> clone(RegionHandle region);
  Task<> copy(RegionHandle from, RegionHandle to, std::vector<Span> spans);

 private:
  Task<UniqueFd> transfer(RegionHandle from, RegionHandle to, std::vector<Span> spans);
  Task<UniqueFd> relay(RegionHandle from, RegionHandle to, std::vector<Span> spans);

  ParkStore& store_;
  Place from_;
  Place to_;
  Duration timeout_;
  std::shared_ptr<Copier> copier_;
  std::shared_ptr<Copier> source_copier_;
  bool through_host_ = false;
};

}  // namespace stoker

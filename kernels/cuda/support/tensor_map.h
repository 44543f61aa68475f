#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace stoker::cuda {

struct MapDimension {
  int64_t size;
  int64_t stride;  // in elements
  int copied;
};

// How much L2 asks of memory on a miss.
enum class L2Fetch : uint8_t { k128Bytes, k256Bytes };

// Describes an array of 1- or 2-byte elements to Hopper's copy engine, innermost dimension first. A copy must bring 128
// bytes of that one. They arrive in the swizzle that wgmma reads, and what lies out of bounds arrives as zeros.
CUtensorMap map_tensor(const char* what, const void* base, int element_bytes,
                       std::initializer_list<MapDimension> dimensions, L2Fetch fetch = L2Fetch::k128Bytes);

}  // namespace stoker::cuda

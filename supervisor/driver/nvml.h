#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What the CUDA driver cannot tell without a context, from libnvidia-ml.so.1 through dlopen. Not for the
// supervisor's own process. Calls throw an Error if the library is missing.

namespace stoker::nvml {

// The other calls do this themselves if need be.
void initialise();

std::string driver_version();
// Of every GPU that the kernel lets this process open, whatever CUDA_VISIBLE_DEVICES says.
std::vector<std::string> gpu_uuids();
uint64_t free_bytes(const std::string& gpu_uuid);
// What those processes hold. 0 if the driver knows none of them, as it may not inside a container.
uint64_t process_bytes(const std::string& gpu_uuid, const std::vector<int32_t>& pids);
// What the card has used since the driver was loaded.
double energy_joules(const std::string& gpu_uuid);

}  // namespace stoker::nvml

#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/mapping.h"
#include "ipc/cuda_driver.h"

// A stand-in for libcuda.so.1 and libnvidia-ml.so.1, found through LD_LIBRARY_PATH. GPU memory is memfds, and the
// rules that NVIDIA documents, or that the real driver was seen to have, are enforced.
//
//   FAKE_CUDA_GPUS     how many GPUs there are (1), each of 1 GiB. A process sees those in CUDA_VISIBLE_DEVICES.
//   FAKE_CUDA_HOST     a number that goes into their UUIDs, to stand for another host
//   FAKE_CUDA_DRIVER   the driver's version (580). An older one takes no pairs of UUIDs.
//   FAKE_CUDA_MIG      1 if each GPU is one MIG instance, which has a UUID of its own kind and no checkpoints
//   FAKE_CUDA_PEERS    0 if one GPU cannot reach another's memory
//   FAKE_CUDA_FAULTS   a folder. While it has a file named after a call, that call does what the file says: "hang"
//                      (until the file goes), "crash" or "fail CODE", each followed by a pid if only the checkpoint
//                      calls about that process are meant. The caller first writes its own pid to CALL.reached.
//                      A file "once" holds "CALL GPU PROGRAM" and then "crash" or "fail CODE". That befalls the next
//                      such call about the GPU of that index, by a process whose name begins so. The file is then
//                      renamed "once.reached".
//                      A file "taken" holds, for each GPU, the MiB that other programs have of it.
//                      A file "lost" holds the index of a GPU that has disappeared. The processes that have the same
//                      folder share the GPUs' memory. Those in a PID namespace learn of the others from a /proc that is
//                      mounted there as "proc".

#define FAKE_API extern "C" __attribute__((visibility("default")))

namespace stoker::fake {

inline constexpr cu::Result kNoDevice = 100;
inline constexpr cu::Result kInvalidDevice = 101;
inline constexpr cu::Result kInvalidContext = 201;
inline constexpr cu::Result kIllegalState = 401;
inline constexpr cu::Result kNotSupported = 801;

inline constexpr uint64_t kGpuBytes = uint64_t{1} << 30;
inline constexpr uint64_t kFreeBytes = kGpuBytes / 4 * 3;

enum State : int { kRunning, kLocked, kCheckpointed, kFailed };

// A real GPU, whatever a process calls it: the last two bytes of its UUID.
using GpuId = uint16_t;

cu::Uuid uuid_of(GpuId gpu);
GpuId id_of(const cu::Uuid& uuid);
std::vector<GpuId> host_gpus();
std::vector<GpuId> visible_gpus();
bool has_peer_access();
bool is_mig();
int driver_version();

// Lives in a memfd of the process that it describes, where others reach it through /proc. So, like the real state, it
// travels in a CRIU image and ends with the process.
struct Process {
  std::atomic<State> state;
  std::atomic<int> imports;                            // handles and mappings of imported memory
  std::atomic<unsigned> contexts;                      // a bit for each of `gpus` on which it has one
  std::array<std::atomic<uint64_t>, 8> private_bytes;  // from cuMemAlloc, on each of `gpus`
  int gpu_count;
  int exposed_count;
  std::array<GpuId, 8> gpus;  // those that it can see, and then the others that the kernel exposes
};

// Memfds are named so that what is in use can be counted from /proc.
std::string process_name();
// The Process behind a link in /proc/PID/fd. Empty if that process has ended, or is still making it.
Mapping map_process(const fs::path& descriptor);
std::string memory_name(GpuId gpu, uint64_t bytes);
GpuId gpu_of_memory(int fd);
uint64_t free_bytes(GpuId gpu, std::map<pid_t, uint64_t>* private_bytes = nullptr);

// Null before cuInit.
Process* this_process();
void initialise_this_process();

// The device of this thread's context, or -1.
cu::Device current_device();

// What the fault files ask of `call`. It is about the process `target`, if there is one.
cu::Result injected(const char* call, pid_t target = 0, const Process* its_state = nullptr);

// The start of every call but the checkpoint ones: waits while the process is locked, then injects.
cu::Result enter(const char* call);
cu::Result enter_with_context(const char* call);

}  // namespace stoker::fake

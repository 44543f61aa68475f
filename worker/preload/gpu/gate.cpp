#include "worker/preload/gpu/gate.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

namespace stoker {
namespace {

// A busy program must not be able to keep the gate from closing.
pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

// The driver has about 300 such functions, counting each version and the variants for a thread's own stream.
constexpr size_t kMostGated = 512;
std::array<std::atomic<void*>, kMostGated> gated_functions;

// No gated function has more arguments. On x86-64, passing on more than the caller gave does no harm.
constexpr size_t kMostArguments = 16;

template <size_t>
using Word = uint64_t;

template <typename Indices>
struct Forwarder;

template <size_t... kArgument>
struct Forwarder<std::index_sequence<kArgument...>> {
  template <size_t kSlot>
  [[gnu::no_sanitize_address]] static int call(Word<kArgument>... words) {
    const GatePass pass;
    return reinterpret_cast<int (*)(Word<kArgument>...)>(gated_functions[kSlot].load())(words...);
  }
};

template <size_t... kSlot>
constexpr auto make_forwarders(std::index_sequence<kSlot...> /*slots*/) {
  return std::array{&Forwarder<std::make_index_sequence<kMostArguments>>::call<kSlot>...};
}

constexpr auto kForwarders = make_forwarders(std::make_index_sequence<kMostGated>());

}  // namespace

GatePass::GatePass() { ::pthread_rwlock_rdlock(&gate); }
GatePass::~GatePass() { ::pthread_rwlock_unlock(&gate); }

void close_gate() { ::pthread_rwlock_wrlock(&gate); }
void open_gate() { ::pthread_rwlock_unlock(&gate); }

bool needs_gate(std::string_view name) {
  constexpr std::array kPrefixes{
      "cuLaunchKernel",    "cuLaunchCooperative",   "cuGraphLaunch",        "cuMemcpy",     "cuMemset",
      "cuTensorMapEncode", "cuPointerGetAttribute", "cuMemGetAddressRange", "cuMemGetInfo", "cuStream",
      "cuEvent",           "cuCtxSynchronize",      "cuCtxSetCurrent"};
  return std::ranges::any_of(kPrefixes, [name](std::string_view prefix) { return name.starts_with(prefix); });
}

void* behind_gate(void* function) {
  for (size_t slot = 0; function != nullptr && slot < kMostGated; ++slot) {
    void* held = nullptr;
    if (gated_functions[slot].compare_exchange_strong(held, function) || held == function)
      return reinterpret_cast<void*>(kForwarders[slot]);
  }
  return function;
}

}  // namespace stoker

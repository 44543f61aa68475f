#include "worker/sdk/c/stoker.h"

#include <array>
#include <cstdio>

#include "base/error.h"
#include "worker/sdk/c/session.h"

struct stoker_worker : stoker::Session {};

namespace {

using stoker::Fault;
using stoker::Region;

static_assert(STOKER_FAULT_FAILED == static_cast<int>(Fault::Kind::kFailed));
static_assert(STOKER_FAULT_BAD_INPUT == static_cast<int>(Fault::Kind::kBadInput));
static_assert(STOKER_FAULT_BAD_MEMORY == static_cast<int>(Fault::Kind::kBadMemory));

thread_local std::array<char, 1024> last_error{};  // fixed, so that reporting a lack of memory needs none

stoker_status remember(const char* message, stoker_status status) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <typename Call>
stoker_status guarded(Call call) {
  try {
    call();
    return STOKER_OK;
  } catch (const stoker::Error& error) {
    return remember(error.what(), error.kind() == stoker::Error::Kind::kBadInput ? STOKER_BAD_INPUT : STOKER_FAILED);
  } catch (const std::exception& error) {
    return remember(error.what(), STOKER_FAILED);
  }
}

template <typename T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) stoker::fail_input("the argument `{}` is NULL", name);
  return pointer;
}

const Region& unwrap(const stoker_region* region) { return *reinterpret_cast<const Region*>(region); }

}  // namespace

const char* stoker_last_error() { return last_error.data(); }

stoker_status stoker_connect(stoker_worker** worker) {
  return guarded([&] {
    *given(worker, "worker") = nullptr;
    *worker = new stoker_worker;
  });
}

void stoker_disconnect(stoker_worker* worker) { delete worker; }

bool stoker_supervised(const stoker_worker* worker) { return worker->supervised(); }

stoker_status stoker_region_open(stoker_worker* worker, const stoker_region_options* options, stoker_region** region) {
  return guarded([&] {
    *given(region, "region") = nullptr;
    const uint32_t flags = given(options, "options")->flags;
    if ((flags & ~uint32_t{STOKER_REGION_CREATE | STOKER_REGION_WRITABLE}) != 0) {
      stoker::fail_input("this version of the library does not know the region flags {:#x}", flags);
    }
    const char* name = given(options->name, "name");
    const char* device = given(options->device, "device");
    const stoker::RegionSpec spec{name, device, options->bytes, options->reserve_bytes,
                                  (flags & STOKER_REGION_WRITABLE) != 0};
    Region& opened = given(worker, "worker")->open(spec, (flags & STOKER_REGION_CREATE) != 0);
    *region = reinterpret_cast<stoker_region*>(&opened);
  });
}

bool stoker_region_must_fill(const stoker_region* region) { return !unwrap(region).committed(); }

void* stoker_region_data(const stoker_region* region) { return unwrap(region).data(); }

uint64_t stoker_region_size(const stoker_region* region) { return unwrap(region).size(); }

stoker_status stoker_region_commit(stoker_worker* worker, stoker_region* region) {
  return guarded([&] { given(worker, "worker")->commit(*reinterpret_cast<Region*>(given(region, "region"))); });
}

stoker_status stoker_warm(stoker_worker* worker) {
  return guarded([&] { given(worker, "worker")->warm(); });
}

int stoker_fd(const stoker_worker* worker) { return worker->fd(); }

stoker_status stoker_poll(stoker_worker* worker, stoker_event* event) {
  return guarded([&] {
    *given(event, "event") = STOKER_EVENT_NONE;
    *event = given(worker, "worker")->poll();
  });
}

stoker_status stoker_suspend(stoker_worker* worker) {
  return guarded([&] { given(worker, "worker")->suspend(); });
}

stoker_status stoker_fault(stoker_worker* worker, stoker_fault_kind kind, const char* message) {
  return guarded([&] { given(worker, "worker")->report({static_cast<Fault::Kind>(kind), given(message, "message")}); });
}

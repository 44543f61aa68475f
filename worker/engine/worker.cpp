#include "worker/engine/worker.h"

#include <cstdlib>

#include "base/error.h"
#include "base/log.h"

namespace stoker {
namespace {

void check(stoker_status status) {
  if (status == STOKER_OK) return;
  throw Error(stoker_last_error(), status == STOKER_BAD_INPUT ? Error::Kind::kBadInput : Error::Kind::kFailed);
}

stoker_worker* connect() {
  stoker_worker* worker = nullptr;
  check(stoker_connect(&worker));
  return worker;
}

}  // namespace

WorkerLibrary::WorkerLibrary() : worker_(connect(), stoker_disconnect) {}

WorkerRegion WorkerLibrary::open(const stoker_region_options& options) {
  stoker_region* region = nullptr;
  check(stoker_region_open(worker_.get(), &options, &region));
  return WorkerRegion(region);
}

void WorkerLibrary::commit(const WorkerRegion& region) { check(stoker_region_commit(worker_.get(), region.get())); }
void WorkerLibrary::warm() { check(stoker_warm(worker_.get())); }
void WorkerLibrary::suspend() { check(stoker_suspend(worker_.get())); }

stoker_event WorkerLibrary::poll() {
  stoker_event event = STOKER_EVENT_NONE;
  check(stoker_poll(worker_.get(), &event));
  return event;
}

void WorkerLibrary::exit_with_fault(stoker_fault_kind kind, const std::exception& error) {
  log_error("{}", error.what());
  stoker_fault(worker_.get(), kind, error.what());  // if this fails too, the log has the cause
  std::_Exit(kind == STOKER_FAULT_BAD_INPUT ? 2 : 1);
}

}  // namespace stoker

#pragma once

#include <memory>

#include "ipc/engine_protocol.h"
#include "supervisor/journal/page_ledger.h"
#include "supervisor/memory/site.h"

namespace stoker {

// What the built-in engine's instances on one site have in common.
struct EngineSite {
  bool loaded() const {
    return site->regions.regions().contains(kWeightsRegion) && site->regions.regions().contains(kKvRegion);
  }

  std::shared_ptr<Site> site;
  EngineSetup setup;                   // but for the device and the budget, which may change
  std::shared_ptr<PageLedger> ledger;  // of the KV region, once that has been loaded
};

}  // namespace stoker

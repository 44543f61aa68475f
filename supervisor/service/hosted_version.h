#pragma once

#include "supervisor/service/device_memory.h"

namespace stoker {

// A version with real processes and memory.
struct HostedVersion : Version {
  HostedVersion(Host& host, const WorkerConfig& initial, Gate& gate, std::shared_ptr<LogFile> log);
  ~HostedVersion() override { instances.clear(); }

  Routes& routes() override { return launcher; }
  Memory& memory() override { return device_memory; }
  Router& router() override { return *request_router; }
  std::string device() const override { return context.device(); }

  WorkerContext context;
  std::unique_ptr<Router> request_router;
  std::unique_ptr<Program> program;
  Launcher launcher;
  DeviceMemory device_memory;
};

inline HostedVersion& hosted(Version& version) { return static_cast<HostedVersion&>(version); }

}  // namespace stoker

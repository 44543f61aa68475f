// What a command worker leaves to the next supervisor.

#include "base/json.h"
#include "supervisor/runtimes/command/command_instance.h"

namespace stoker {

Json CommandRuntime::bequeath() const { return {{"files", files_}, {"gpu_bytes", gpu_bytes_}}; }

void CommandRuntime::inherit(const Json& saved) {
  saved.at("files").get_to(files_);
  gpu_bytes_ = saved.at("gpu_bytes");
}

std::shared_ptr<Instance> CommandRuntime::inherit_instance(const Json& saved, const TakeFd& take) {
  const auto instance = std::make_shared<CommandInstance>(context_, saved.at("role"), *this,
                                                          Port(saved.at("port"), take(saved.at("port_claim"))));
  instance->inherit(saved, take);
  return instance;
}

Json CommandInstance::bequeath(const KeepFd& keep) const {
  Json saved = Instance::bequeath(keep);
  saved["port"] = port_.number();
  saved["port_claim"] = keep(port_.claim());
  return saved;
}

void CommandInstance::inherit(const Json& saved, const TakeFd& take) {
  Instance::inherit(saved, take);
  begin_probing();
}

}  // namespace stoker

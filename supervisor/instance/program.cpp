#include "supervisor/instance/program.h"

#include "supervisor/instance/devices.h"

namespace stoker {

Task<> Program::choose_device(bool prefer_gpu) {
  Host& host = context_.host;
  const bool left_open =
      context_.config.device == "auto" && (!context_.config.command || context_.config.command->devices.empty());
  const auto has_gone = [&host](const std::string& key) {
    return key.starts_with("GPU") && std::ranges::count(host.driver.known_gpus(), key, &Gpu::uuid) == 0;
  };
  if (left_open && std::ranges::any_of(context_.moved_to, has_gone)) context_.moved_to.clear();
  const std::function<size_t(const Place&)> claims_on = [this](const Place& place) {
    return context_.host.budget.claims_on(place, *context_.placement);
  };
  Task<Devices> choosing = context_.moved_to.empty()
                               ? choose_devices(host.driver, host.config, context_.config, prefer_gpu, claims_on)
                               : find_devices(host.driver, host.config, context_.moved_to);
  Devices devices = co_await choosing;
  context_.placement->devices = std::move(devices);
  // A later version stays there, though the earlier one has made those GPUs look full.
  if (left_open && context_.gpu()) context_.moved_to = keys_of(context_.devices());
}

Task<Reservation> Program::make_room(DeviceBytes bytes) {
  context_.reservation = {};  // or it would wait for itself
  const auto keep_waiting = [deadline = after(context_.config.start_timeout)](const std::string& /*holdup*/) {
    return Clock::now() < deadline;
  };
  return context_.host.budget.make_room(
      {context_.placement.get(), context_.devices(), std::move(bytes), true, keep_waiting});
}

Task<bool> Program::has_room() {
  for (size_t device = 0; device < context_.devices().size(); ++device) {
    const uint64_t needed = footprint_on(device).instance;
    if (needed == 0) continue;
    const std::optional<uint64_t> free = co_await context_.host.budget.free_bytes(context_.devices()[device]);
    if (free.value_or(needed) < needed) co_return false;
  }
  co_return true;
}

Identity Program::common_identity() const {
  Identity identity = identity_of(context_.devices());
  if (!context_.config.user.empty()) identity["user"] = context_.config.user;
  return identity;
}

}  // namespace stoker

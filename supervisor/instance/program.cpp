#include "supervisor/instance/program.h"

#include "supervisor/instance/devices.h"

namespace stoker {

Task<> Program::choose_device(bool prefer_gpu) {
  Host& host = context_.host;
  const Place place =
      co_await choose_place(host.driver, host.config, context_.config.name, context_.wanted_device(), prefer_gpu);
  context_.placement->devices = {place};
}

Task<Reservation> Program::make_room(uint64_t bytes) {
  context_.reservation = {};  // or it would wait for itself
  const auto keep_waiting = [deadline = after(context_.config.start_timeout)](const std::string& /*holdup*/) {
    return Clock::now() < deadline;
  };
  return context_.host.budget.make_room({context_.placement.get(), context_.place(), bytes, true, keep_waiting});
}

Task<bool> Program::has_room() {
  const uint64_t needed = footprint(context_.place()).instance;
  if (needed == 0) co_return true;
  const std::optional<uint64_t> free = co_await context_.host.budget.free_bytes(context_.place());
  co_return free.value_or(needed) >= needed;
}

Identity Program::common_identity() const {
  Identity identity = identity_of(context_.place());
  if (!context_.config.user.empty()) identity["user"] = context_.config.user;
  return identity;
}

}  // namespace stoker

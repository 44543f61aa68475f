#include "supervisor/driver/driver.h"

#include <algorithm>
#include <deque>

#include "base/units.h"
#include "supervisor/driver/helper.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;
using driver_call::Reply;
using driver_call::Request;

constexpr Duration kSurveyTimeout = 60s;  // without persistence mode, the first cuInit takes seconds for each GPU
constexpr Duration kQueryTimeout = 10s;
constexpr size_t kMaxIdleHelpers = 2;           // the one that a call takes, and the spare
constexpr size_t kTries = kMaxIdleHelpers + 2;  // all the idle ones may have died

}  // namespace

struct Driver::State {
  // The longest ready comes first. A spare is started only where there are GPUs for it to serve.
  std::unique_ptr<Helper> take_helper() {
    while (idle.size() < (inventory.gpus.empty() ? 1 : 2)) idle.push_back(std::make_unique<Helper>());
    std::unique_ptr<Helper> helper = std::move(idle.front());
    idle.pop_front();
    return helper;
  }

  void fill_pool() {
    while (idle.size() < kMaxIdleHelpers) idle.push_back(std::make_unique<Helper>());
  }

  void give_back(std::unique_ptr<Helper> helper) {
    idle.push_front(std::move(helper));
    if (idle.size() > kMaxIdleHelpers) idle.pop_back();
  }

  // The task owns its helper, so that a helper whose call did not end is killed, whatever the cause.
  Task<Reply> exchange(const Request& request, Duration timeout) {
    const Instant deadline = after(timeout);
    for (size_t tries = 1;; ++tries) {
      std::unique_ptr<Helper> helper = take_helper();
      helper->send(request);
      std::optional<Reply> reply = co_await helper->receive(deadline);
      const bool begun = reply.has_value();
      if (begun) reply = co_await helper->receive(deadline);
      if (reply) {
        give_back(std::move(helper));
        co_return std::move(*reply);
      }
      if (!helper->dead()) fail("the NVIDIA driver did not answer within {}", format_duration(timeout));
      if (begun) fail("the driver helper died during the call");
      if (tries == kTries) fail("the driver helper dies as it starts");
    }
  }

  template <typename Call>
  Task<typename Call::Answer> call(const Call& call, Duration timeout) {
    const Request request = call;
    Reply reply = co_await exchange(request, timeout);
    if (const auto* refusal = std::get_if<driver_call::Refusal>(&reply)) {
      if (refusal->undone) throw DriverRefused(refusal->reason);
      throw Error(refusal->reason);
    }
    co_return std::get<typename Call::Answer>(std::move(reply));
  }

  Task<> survey() {
    try {
      const driver_call::Survey survey;
      inventory = co_await call(survey, kSurveyTimeout);
      why_no_gpus.clear();
      surveyed = true;
      fill_pool();
    } catch (const Error& error) {
      if (!inventory.gpus.empty()) throw;
      why_no_gpus = inventory.why_no_checkpoint = error.what();
      idle.clear();
      surveyed = dynamic_cast<const DriverRefused*>(&error) != nullptr;
    }
  }

  std::deque<std::unique_ptr<Helper>> idle;
  bool surveyed = false;
  GpuInventory inventory;
  std::string why_no_gpus;
};

Driver::Driver() : state_(std::make_unique<State>()) {}
Driver::~Driver() = default;

Task<std::vector<Gpu>> Driver::gpus() {
  if (!state_->surveyed) co_await state_->survey();
  co_return state_->inventory.gpus;
}

void Driver::inherit(GpuInventory inventory) {
  if (inventory.gpus.empty()) return;
  state_->inventory = std::move(inventory);
  state_->surveyed = true;
  state_->fill_pool();
}

Task<std::vector<Gpu>> Driver::gpus_now() {
  state_->idle.clear();  // a process counts the GPUs once
  co_await state_->survey();
  co_return state_->inventory.gpus;
}

const GpuInventory& Driver::inventory() const { return state_->inventory; }
const std::string& Driver::why_no_gpus() const { return state_->why_no_gpus; }

Task<uint64_t> Driver::free_bytes(std::string gpu_uuid) {
  const driver_call::FreeBytes call{std::move(gpu_uuid)};
  const driver_call::Bytes answer = co_await state_->call(call, kQueryTimeout);
  co_return answer.bytes;
}

Task<uint64_t> Driver::process_bytes(std::string gpu_uuid, std::vector<pid_t> pids) {
  const driver_call::ProcessBytes call{std::move(gpu_uuid), std::move(pids)};
  try {
    const driver_call::Bytes answer = co_await state_->call(call, kQueryTimeout);
    co_return answer.bytes;
  } catch (const Error&) {
    co_return 0;
  }
}

Task<std::vector<pid_t>> Driver::cuda_processes(std::vector<pid_t> pids, Duration timeout) {
  const std::vector<Gpu> present = co_await gpus();
  if (present.empty()) co_return std::vector<pid_t>();
  const driver_call::FindCuda call{std::move(pids)};
  driver_call::Pids answer = co_await state_->call(call, timeout);
  co_return std::move(answer.pids);
}

Task<> Driver::checkpoint(std::vector<pid_t> pids, Duration timeout) {
  if (pids.empty()) co_return;
  // Locking is the one call that the driver can give up itself. Given half the time, it does so while the helper
  // lives to unlock the others.
  const auto lock_timeout_ms = static_cast<uint32_t>(std::clamp(to_ms(timeout) / 2 / pids.size(), 1.0, 1e9));
  const driver_call::Checkpoint call{std::move(pids), lock_timeout_ms};
  co_await state_->call(call, timeout);
}

Task<> Driver::restore(std::vector<pid_t> pids, Duration timeout, std::vector<GpuPair> remap) {
  if (pids.empty()) co_return;
  const driver_call::Restore call{std::move(pids), std::move(remap)};
  co_await state_->call(call, timeout);
}

}  // namespace stoker

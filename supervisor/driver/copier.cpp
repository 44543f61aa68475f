#include "supervisor/driver/copier.h"

#include "base/finally.h"
#include "base/units.h"

namespace stoker {
namespace {

using copier_call::Copied;

constexpr uint64_t kSlowestBytesPerSecond = 50 * kMiB;
constexpr Duration kRestartPause = std::chrono::milliseconds(500);

}  // namespace

Copier::Process::Process(Copier& owner, FdPair sockets)
    : program("stoker-copier", {owner.gpu_uuid_}, sockets.second.get()),
      link(
          std::move(sockets.first),
          [&owner](Frame frame) { owner.receive(decode<copier_call::Reply>(std::move(frame))); },
          [&owner](const std::string& /*reason*/) { owner.give_up_on_process("the copier died"); }) {}

Copier::Process& Copier::process() {
  if (!process_ || process_->dead) {
    process_ = std::make_unique<Process>(*this, make_socket_pair());
    for (const int fd : pinned_) process_->link.send(encode<copier_call::Request>(copier_call::Pin{duplicate(fd)}));
  }
  return *process_;
}

void Copier::receive(copier_call::Reply reply) {
  const auto call = calls_.find(std::visit([](const auto& each) { return each.call; }, reply));
  if (call == calls_.end() || call->second.answer) return;
  if (auto* answer = std::get_if<Copied>(&reply)) {
    call->second.answer = std::move(*answer);
    answered_.notify_all();
  } else if (call->second.on_moving) {
    call->second.on_moving();
  }
}

void Copier::give_up_on_process(const std::string& reason) {
  process_->dead = true;
  for (auto& [number, call] : calls_) {
    if (!call.answer) call.answer = Copied{.error = reason};
  }
  answered_.notify_all();
  replacing_ = Job(replace_process());
}

// Pinning takes seconds, which the next wake should not have to wait for.
Task<> Copier::replace_process() {
  if (process_ && process_->dead) process_.reset();
  co_await sleep_for(kRestartPause);
  if (!pinned_.empty()) process();
}

Task<UniqueFd> Copier::copy(RegionHandle from, RegionHandle to, std::vector<Span> spans, Duration timeout,
                            std::function<void()> on_moving) {
  uint64_t bytes = 0;
  for (const Span& span : spans) bytes += span.bytes;
  const uint64_t call = next_call_++;
  process().link.send(
      encode<copier_call::Request>(copier_call::Copy{call, std::move(from), std::move(to), std::move(spans)}));
  Copied answer = co_await await_answer(call, bytes, timeout, std::move(on_moving));
  co_return std::move(answer.created);
}

Task<Copied> Copier::work_on_slabs(copier_call::SlabWork work, Duration timeout, std::function<void()> on_moving) {
  const uint64_t call = work.call = next_call_++;
  const uint64_t bytes = work.store.bytes;
  process().link.send(encode<copier_call::Request>(std::move(work)));
  co_return co_await await_answer(call, bytes, timeout, std::move(on_moving));
}

Task<Copied> Copier::await_answer(uint64_t call, uint64_t bytes, Duration timeout, std::function<void()> on_moving) {
  timeout += std::chrono::seconds(bytes / kSlowestBytesPerSecond);
  calls_[call].on_moving = std::move(on_moving);
  std::optional<Copied>& answer = calls_[call].answer;
  const Finally forget([this, call] { calls_.erase(call); });
  const auto answered = [&answer] { return answer.has_value(); };
  const bool in_time = co_await answered_.until(answered, after(timeout));
  if (!in_time) give_up_on_process(formatted("the copier did not answer within {}", format_duration(timeout)));
  if (!answer->error.empty()) throw Error(answer->error);
  co_return std::move(*answer);
}

void Copier::pin(int fd) {
  if (gpu_uuid_.empty()) return;
  process().link.send(encode<copier_call::Request>(copier_call::Pin{duplicate(fd)}));
  pinned_.insert(fd);
}

void Copier::unpin(int fd) {
  if (pinned_.erase(fd) > 0 && process_)
    process_->link.send(encode<copier_call::Request>(copier_call::Unpin{duplicate(fd)}));
}

void Copier::note_freed(uint64_t bytes) {
  if (process_) process_->link.send(encode<copier_call::Request>(copier_call::Freed{bytes}));
}

std::shared_ptr<Copier> Copiers::of(const std::string& gpu_uuid) {
  std::shared_ptr<Copier> copier = copiers_[gpu_uuid].lock();
  if (!copier) copiers_[gpu_uuid] = copier = std::make_shared<Copier>(gpu_uuid);
  return copier;
}

}  // namespace stoker

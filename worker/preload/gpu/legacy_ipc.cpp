#include "worker/preload/gpu/legacy_ipc.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/file.h"
#include "base/text.h"
#include "ipc/channel.h"
#include "ipc/slab_call.h"
#include "worker/preload/gpu/slab_heap.h"

namespace stoker {
namespace {

constexpr const char* kLenderThread = "stoker-lender";
constexpr uint64_t kMark = 0x3163'7069'6b74'7373;
constexpr int kPatienceMs = 60'000;
constexpr cu::Result kInvalidHandle = 400;

// A restore keeps the ids of processes and threads, so a handle stays valid.
struct Claim {
  uint64_t mark = kMark;
  uint64_t ticket = 0;
  pid_t process = 0;
  pid_t thread = 0;
  std::array<char, 40> unused{};
};

// As with the driver, a handle that is opened again gives the same address, and must be closed as often.
struct Opened {
  uint64_t ticket = 0;
  cu::Context context = nullptr;
  int times = 0;
};

struct Openings {
  std::mutex mutex;
  std::map<cu::Address, Opened> by_address;
};

Openings& openings() {
  static Openings& all = *new Openings;  // never destroyed, as the program's destructors may close handles
  return all;
}

// The question is a Slab whose address is the ticket.
void lend(UniqueFd socket) {
  Channel channel(std::move(socket));
  try {
    std::optional<Frame> frame = channel.receive();
    const SlabMessage question = frame ? decode<SlabMessage>(std::move(*frame)) : SlabFailure{};
    if (const auto* wanted = std::get_if<Slab>(&question))
      channel.send(encode<SlabMessage>(SlabHeap::of_this_process().lend(wanted->address)));
  } catch (const Error& error) {
    channel.send(encode<SlabMessage>(SlabFailure{error.what()}));
  }
}

Slab borrow(const Claim& claim) {
  // The signal would end any other thread's process.
  const fs::path name = formatted("/proc/{}/task/{}/comm", claim.process, claim.thread);
  const SlabCall call;
  if (::access(name.c_str(), R_OK) != 0 || trim(read_file(name)) != kLenderThread ||
      !call.ring(claim.process, claim.thread))
    fail("the process that made it has ended, or is not of this instance");
  SlabCall::Answer answer;
  while (answer.process != claim.process) {
    pollfd called{call.fd(), POLLIN};
    if (TEMP_FAILURE_RETRY(::poll(&called, 1, kPatienceMs)) <= 0) fail("the process that made it does not answer");
    answer = call.accept();
  }
  Channel channel(std::move(answer.socket));
  channel.send(encode<SlabMessage>(Slab{.address = claim.ticket}));
  std::optional<Frame> frame = channel.receive();
  SlabMessage reply =
      frame ? decode<SlabMessage>(std::move(*frame)) : SlabFailure{"the process that made it has ended"};
  if (const auto* failure = std::get_if<SlabFailure>(&reply)) throw Error(failure->reason);
  return std::get<Slab>(std::move(reply));
}

}  // namespace

std::optional<cu::Result> make_ipc_handle(IpcHandle* handle, cu::Address address) {
  const std::optional<uint64_t> ticket = SlabHeap::of_this_process().ticket_for(address);
  if (!ticket || handle == nullptr) return std::nullopt;
  static const pid_t lender = start_answering(kLenderThread, lend);  // a forked child cannot use the GPU
  *handle = std::bit_cast<IpcHandle>(Claim{.ticket = *ticket, .process = ::getpid(), .thread = lender});
  return cu::kSuccess;
}

std::optional<cu::Result> open_ipc_handle(cu::Address* address, const IpcHandle& handle) {
  const auto claim = std::bit_cast<Claim>(handle);
  if (claim.mark != kMark || address == nullptr) return std::nullopt;
  const std::scoped_lock lock(openings().mutex);
  try {
    cu::Context context = nullptr;
    cu::current_context(&context);
    const auto is_it = [&](const auto& entry) {
      return entry.second.ticket == claim.ticket && entry.second.context == context;
    };
    auto& opened = openings().by_address;
    const auto found = std::ranges::find_if(opened, is_it);
    *address = found != opened.end() ? found->first : SlabHeap::of_this_process().map_borrowed(borrow(claim));
    ++opened.try_emplace(*address, claim.ticket, context).first->second.times;
    return cu::kSuccess;
  } catch (const Error& error) {
    const std::string line = formatted("stoker: cannot open a CUDA IPC handle: {}\n", error.what());
    std::ignore = ::write(STDERR_FILENO, line.data(), line.size());
    return kInvalidHandle;
  }
}

std::optional<cu::Result> close_ipc_handle(cu::Address address) {
  const std::scoped_lock lock(openings().mutex);
  const auto found = openings().by_address.find(address);
  if (found == openings().by_address.end()) return std::nullopt;
  if (--found->second.times > 0) return cu::kSuccess;
  openings().by_address.erase(found);
  SlabHeap::of_this_process().free(address);
  return cu::kSuccess;
}

}  // namespace stoker

#include "worker/engine/serve.h"

#include <malloc.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <mutex>

#include "base/units.h"
#include "worker/backends/device.h"
#include "worker/engine/canary.h"
#include "worker/engine/engine.h"
#include "worker/engine/kv_size.h"
#include "worker/engine/parser_thread.h"
#include "worker/engine/setup.h"
#include "worker/model/weights.h"

namespace stoker {
namespace {

constexpr size_t kLargeBodyBytes = 64 * kKiB;

// The weights and the KV cache.
struct Memory {
  BackendMemory addresses;
  std::function<uint64_t()> kv_bytes;
};

Memory open_regions(WorkerLibrary& worker, const EngineSetup& setup, Device& device, uint64_t page_bytes) {
  // After a restore the KV region may be larger, though not larger than the device.
  const uint64_t reserve_bytes = device.total_bytes();
  const WorkerRegion weights = worker.open({.name = kWeightsRegion, .device = setup.device.c_str()});
  const WorkerRegion kv = worker.open({.name = kKvRegion,
                                       .device = setup.device.c_str(),
                                       .reserve_bytes = reserve_bytes,
                                       .flags = STOKER_REGION_WRITABLE});
  const auto max_pages = static_cast<int32_t>(std::max(reserve_bytes, kv.bytes()) / page_bytes);
  return {{weights.data(), kv.data(), max_pages}, [kv] { return kv.bytes(); }};
}

// As an engine without regions holds them, which is what benchmarks compare with.
Memory load_privately(const Model& model, const EngineSetup& setup, Device& device, uint64_t page_bytes) {
  const uint64_t weights_bytes = WeightLayout(model.architecture).total_bytes;
  std::byte* weights = device.allocate(weights_bytes);
  device.upload(weights, weights_bytes, open_weights(model));
  const uint64_t kv_bytes = kv_region_bytes(setup, page_bytes, /*room_bytes=*/0);
  std::byte* kv = device.allocate(kv_bytes);
  device.clear(kv, kv_bytes);
  return {{weights, kv, static_cast<int32_t>(kv_bytes / page_bytes)}, [kv_bytes] { return kv_bytes; }};
}

// Back ends that have warmed up on their memory.
struct WarmBackend {
  std::unique_ptr<Device> device;
  Lanes lanes;
  Memory memory;
  uint64_t page_bytes = 0;
  std::string tuning;
};

WarmBackend warm_up(WorkerLibrary& worker, const EngineSetup& setup, const Model& model) {
  std::unique_ptr<Device> device = open_device(setup.device, setup.threads);
  Lanes lanes = device->make_lanes(model.architecture, backend_limits(setup), setup.decode_sms);
  const auto page_bytes = static_cast<uint64_t>(model.architecture.kv_layout().page_bytes());
  Memory memory = worker.supervised() ? open_regions(worker, setup, *device, page_bytes)
                                      : load_privately(model, setup, *device, page_bytes);
  std::string tuning = lanes.warm_up(memory.addresses, kWarmUpPage, setup.tuning);
  return {std::move(device), std::move(lanes), std::move(memory), page_bytes, std::move(tuning)};
}

// Carries messages between the two sockets and the engine.
class Server {
 public:
  Server(WorkerLibrary& worker, Channel& channel, const EngineSetup& setup, const ServedModel& model,
         const WarmBackend& warm)
      : worker_(worker),
        channel_(channel),
        setup_(setup),
        model_(model),
        warm_(warm),
        // The CPU computes on this thread: a queued step would overlap nothing, and make new sequences wait.
        engine_(model, *warm.lanes.main, backend_limits(setup), runs_on_cpu(setup) ? 1 : Backend::kMaxStepsInFlight,
                warm.lanes.prefill.get()),
        parser_(model, [this](const FromEngine& answer) { send(answer); }),
        large_parser_(model, [this](const FromEngine& answer) { send(answer); }) {}

  void run() {
    send(Tuned{warm_.tuning});
    malloc_trim(0);  // loading leaves much behind
    worker_.warm();
    while (true) {
      work_until_idle();
      const stoker_event event = worker_.poll();
      if (event == STOKER_EVENT_GONE || channel_.peer_gone()) return;
      if (event == STOKER_EVENT_DETACH) {
        warm_.lanes.synchronize();
        malloc_trim(0);  // freed memory would go into the snapshot
        worker_.suspend();
      } else {
        wait_for_message();
      }
    }
  }

 private:
  // A step that failed may have written anywhere in the KV region.
  void work_until_idle() try {
    while (true) {
      while (auto frame = channel_.try_receive()) {
        std::visit([this](auto&& message) { handle(std::forward<decltype(message)>(message)); },
                   decode<ToEngine>(std::move(*frame)));
      }
      std::optional<Progress> progress = engine_.advance();
      if (!progress || channel_.peer_gone()) return;
      send(std::move(*progress));
    }
  } catch (const Error& error) {
    worker_.exit_with_fault(STOKER_FAULT_BAD_MEMORY, error);
  }

  void wait_for_message() const {
    std::array<pollfd, 2> sockets = {{{.fd = channel_.fd(), .events = POLLIN}, {.fd = worker_.fd(), .events = POLLIN}}};
    if (TEMP_FAILURE_RETRY(::poll(sockets.data(), sockets.size(), -1)) < 0)
      fail_errno("cannot wait for the supervisor");
  }

  void handle(const EngineSetup& /*setup*/) { fail("the engine was set up twice"); }
  void handle(Ping /*ping*/) { send(Pong{}); }
  void handle(Canary /*canary*/) {
    send(CanaryAnswer{run_canary(*warm_.lanes.main, backend_limits(setup_), model_.vocab, warm_.lanes.prefill.get())});
  }
  void handle(Parse parse) {
    const int32_t max_context = context_of_kv_region(setup_, warm_.page_bytes, warm_.memory.kv_bytes());
    ParserThread& parser = parse.body.size() > kLargeBodyBytes ? large_parser_ : parser_;
    parser.add(std::move(parse), {max_context, setup_.max_json_depth});
  }
  void handle(Close close) {
    parser_.cancel(close.request);
    large_parser_.cancel(close.request);
    engine_.handle(close);
  }
  void handle(const auto& message) { engine_.handle(message); }

  // Both threads call this.
  void send(const FromEngine& message) {
    Frame frame = encode(message);
    const std::lock_guard lock(sending_);
    channel_.send(std::move(frame));
  }

  WorkerLibrary& worker_;
  Channel& channel_;
  const EngineSetup& setup_;
  const ServedModel& model_;
  const WarmBackend& warm_;
  std::mutex sending_;
  Engine engine_;
  ParserThread parser_;
  ParserThread large_parser_;  // so that a small request never waits behind a large one
};

}  // namespace

void serve(WorkerLibrary& worker, Channel& channel, const EngineSetup& setup) {
  const Model model = read_model(setup.folder, setup.fp8, setup.fp8_kv);
  std::future<ServedModel> loading = std::async(std::launch::async, [&model] { return ServedModel(model); });
  const WarmBackend warm = warm_up(worker, setup, model);
  const ServedModel served = loading.get();
  Server(worker, channel, setup, served, warm).run();
}

}  // namespace stoker

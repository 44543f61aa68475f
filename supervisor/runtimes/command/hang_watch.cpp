#include "supervisor/runtimes/command/hang_watch.h"

#include <ctime>

#include "base/text.h"
#include "supervisor/async/wait.h"
#include "supervisor/http/client.h"

namespace stoker {
namespace {

// Nothing if no response came in time.
Task<std::optional<HttpResponse>> try_request(uint16_t port, HttpRequest request, Duration patience) {
  try {
    co_return co_await send_request(port, request, after(patience));
  } catch (const Error&) {
    co_return std::nullopt;
  }
}

// Empty if the program gives none, and then nothing is concluded.
Task<std::string> read_progress(uint16_t port, const WorkerConfig& config) {
  const HttpRequest request{.path = "/metrics"};
  const std::optional<HttpResponse> response = co_await try_request(port, request, config.stall_timeout);
  std::string samples;
  if (!response) co_return samples;
  for (const std::string_view line : split(response->body, '\n')) {
    if (line.starts_with("vllm:")) samples += line;
  }
  co_return samples;
}

// A busy vLLM moves its metrics, and one that only waits for a slow client answers a request of Stoker's own.
Task<std::string> until_vllm_hangs(const WatchedEngine& engine) {
  const WorkerConfig& config = engine.config;
  std::string before;
  while (true) {
    co_await sleep_for(config.stall_timeout);
    std::string now;
    if (engine.has_work()) now = co_await read_progress(engine.port.number(), config);
    if (now != std::exchange(before, now) || now.empty()) continue;
    const HttpRequest probe = config.command->canary.value().request;
    const std::optional<HttpResponse> answer = co_await try_request(engine.port.number(), probe, config.stall_timeout);
    if (answer) continue;
    now = co_await read_progress(engine.port.number(), config);
    if (now == before && engine.has_work())
      co_return "its metrics stood still and a probe got no answer in " + format_duration(config.stall_timeout);
  }
}

// SGLang's /health_generate succeeds as soon as its scheduler has any output, be it for the probe or for a client.
Task<std::string> until_sglang_hangs(const WatchedEngine& engine) {
  constexpr auto kItsPollInterval = std::chrono::seconds(1);
  const Duration patience = engine.config.stall_timeout;
  const HttpRequest probe{.path = "/health_generate"};
  while (true) {
    co_await sleep_for(patience);
    // SGLang gives up after 20 s, with a 503.
    for (const Instant deadline = after(patience + 2 * kItsPollInterval); engine.has_work();) {
      if (Clock::now() >= deadline) co_return "its scheduler gave no output in " + format_duration(patience);
      const std::optional<HttpResponse> answer =
          co_await try_request(engine.port.number(), probe, deadline - Clock::now());
      if (answer && answer->status != 503) break;
      co_await sleep_for(std::chrono::milliseconds(100));
    }
  }
}

Duration cpu_time(const std::vector<pid_t>& pids) {
  Duration sum{};
  for (const pid_t pid : pids) {
    clockid_t clock{};
    timespec time{};
    if (::clock_getcpuclockid(pid, &clock) == 0 && ::clock_gettime(clock, &time) == 0)
      sum += std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }
  return sum;
}

// llama-server answers /slots between two steps. One step through a long prompt can take minutes on a CPU, so a server
// that is using the processor gets as long as a start does.
Task<std::string> until_llama_server_hangs(const WatchedEngine& engine) {
  const WorkerConfig& config = engine.config;
  const HttpRequest& canary = config.command->canary.value().request;
  const HttpRequest probe{.path = canary.path.substr(0, canary.path.find("/v1/")) + "/slots",
                          .headers = canary.headers};
  for (Instant heard = Clock::now();;) {
    co_await sleep_for(config.stall_timeout);
    const Duration before = cpu_time(engine.pids());
    std::optional<HttpResponse> answer;
    if (engine.has_work()) answer = co_await try_request(engine.port.number(), probe, config.stall_timeout);
    if (answer || !engine.has_work()) {
      heard = Clock::now();
    } else if (cpu_time(engine.pids()) - before < config.stall_timeout / 100) {
      co_return "it used no processor time and finished no step in " + format_duration(config.stall_timeout);
    } else if (Clock::now() - heard > config.start_timeout) {
      co_return "it finished no step in " + format_duration(config.start_timeout);
    }
  }
}

}  // namespace

Task<std::string> until_hung(const WatchedEngine& engine) {
  const KnownEngine kind = engine.config.command.value().engine;
  if (kind == KnownEngine::kLlamaServer) return until_llama_server_hangs(engine);
  return kind == KnownEngine::kVllm ? until_vllm_hangs(engine) : until_sglang_hangs(engine);
}

}  // namespace stoker

#include "supervisor/runtimes/command/hang_watch.h"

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
    if (line.starts_with(config.command->progress_metrics)) samples += line;
  }
  co_return samples;
}

}  // namespace

Task<> until_hung(const Port& port, const WorkerConfig& config, std::function<bool()> has_work) {
  std::string before;
  while (true) {
    co_await sleep_for(config.stall_timeout);
    std::string now;
    if (has_work()) now = co_await read_progress(port.number(), config);
    if (now != std::exchange(before, now) || now.empty()) continue;
    const HttpRequest probe = config.command->canary.value().request;
    const std::optional<HttpResponse> answer = co_await try_request(port.number(), probe, config.stall_timeout);
    if (answer) continue;
    now = co_await read_progress(port.number(), config);
    if (now == before && has_work()) co_return;
  }
}

}  // namespace stoker

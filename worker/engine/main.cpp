// stoker-worker: the built-in engine, as the supervisor runs it, and `alone` as benchmarks do.

#include <string_view>

#include "base/log.h"
#include "ipc/channel.h"
#include "worker/engine/load.h"
#include "worker/engine/serve.h"

namespace stoker {
namespace {

constexpr int kUsageExit = 2;

EngineSetup receive_setup(Channel& channel) {
  std::optional<Frame> frame = channel.receive();
  if (!frame) fail("the supervisor has gone");
  ToEngine message = decode<ToEngine>(std::move(*frame));
  if (!std::holds_alternative<EngineSetup>(message)) fail("the supervisor's first message is not the engine's setup");
  return std::get<EngineSetup>(std::move(message));
}

int run(std::string_view command) {
  WorkerLibrary worker;
  const bool known = worker.supervised() ? command == "load" || command == "serve" : command == "alone";
  if (!known) {
    log_error("stoker-worker is started by the supervisor; run `stoker serve MODEL`");
    return kUsageExit;
  }
  Channel channel{UniqueFd(kEngineFd)};  // outlives the report of a fault, which must come before its end of file
  try {
    const EngineSetup setup = receive_setup(channel);
    if (command == "load") load(worker, setup);
    serve(worker, channel, setup);
  } catch (const Error& error) {
    worker.exit_with_fault(error.kind() == Error::Kind::kBadInput ? STOKER_FAULT_BAD_INPUT : STOKER_FAULT_FAILED,
                           error);
  } catch (const std::exception& error) {
    worker.exit_with_fault(STOKER_FAULT_FAILED, error);
  }
  return 0;
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) {
  stoker::set_log_style(stoker::LogStyle::kBare);
  try {
    return stoker::run(argc == 2 ? argv[1] : "");
  } catch (const stoker::Error& error) {
    stoker::log_error("{}", error.what());
    return 1;
  }
}

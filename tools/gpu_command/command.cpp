#include "tools/gpu_command/command.h"

#include <cstdio>

#include "base/error.h"
#include "base/text.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker {
namespace {

enum ExitCode : uint8_t { kDone = 0, kFailed = 1, kBadUsage = 2 };

int report(const std::exception& error, ExitCode code) {
  std::fflush(stdout);
  std::fprintf(stderr, "stoker: %s\n", one_line(error.what()).c_str());
  return code;
}

}  // namespace

int run_command(CLI::App& app, int argc, char** argv, const std::function<void()>& run) {
  for (const char* type : {"INT", "UINT"}) app.get_formatter()->label(type, "N");
  try {
    app.parse(argc, argv);
    run();
    return kDone;
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    return report(Error(formatted("{}; see `{} --help`", error.what(), app.get_name())), kBadUsage);
  } catch (const Error& error) {
    return report(error, error.kind() == Error::Kind::kBadInput ? kBadUsage : kFailed);
  } catch (const std::exception& error) {
    return report(error, kFailed);
  }
}

void require_gpu(const std::string& action) {
  int gpus = 0;
  cuda::check(cudaGetDeviceCount(&gpus), (action + " without an NVIDIA GPU and its driver").c_str());
}

}  // namespace stoker

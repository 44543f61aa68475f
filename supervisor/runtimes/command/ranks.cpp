#include "supervisor/runtimes/command/ranks.h"

#include <cstdlib>

namespace stoker {

std::vector<RankSetting> settings_for_ranks(const CommandConfig& command) {
  std::vector<RankSetting> settings{
      {"NCCL_NVLS_ENABLE", "0", "NCCL's multicast"},
      {"TORCH_SYMM_MEM_DISABLE_MULTICAST", "1", "PyTorch's multicast"},
      // It listens on a fixed port, for which a second copy would compete.
      {"NCCL_RAS_ENABLE", "0", "NCCL's RAS service"},
      // The ranks then share host memory as files in /dev/shm, which a snapshot holds.
      {"NCCL_CUMEM_HOST_ENABLE", "0"},
  };
  // All its ranks are on this host, and NCCL would open the adapters all the same.
  if (command.gpus > 0) settings.push_back({"NCCL_IB_DISABLE", "1", "InfiniBand"});
  std::erase_if(settings, [&command](const RankSetting& setting) {
    return command.env.contains(setting.variable) || std::getenv(setting.variable.c_str()) != nullptr;
  });
  return settings;
}

}  // namespace stoker

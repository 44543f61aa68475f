#include "tools/bench/service/plain.h"

#include <unistd.h>

#include <algorithm>

#include "base/host_memory.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/driver/driver.h"
#include "supervisor/driver/hazards.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/criu.h"
#include "supervisor/snapshot/forked.h"
#include "supervisor/snapshot/shared_files.h"
#include "tools/bench/service/bare.h"

namespace stoker::bench {
namespace {

// A dump, and what it takes to bring it back. Pids are as the processes know them.
struct Image {
  Criu criu;
  fs::path folder;
  Wiring wiring;
  pid_t main_pid = 0;
  std::vector<pid_t> gpu_pids;
  std::vector<SharedFile> shared_files;
};

uint64_t bytes_in(const fs::path& folder) {
  uint64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) bytes += entry.file_size();
  return bytes;
}

// CRIU gets `inherited` from kFirstChannelFd on.
Task<> run_criu(Sandbox& sandbox, const Criu& criu, std::vector<std::string> argv, std::vector<UniqueFd> inherited,
                Instant deadline) {
  const UniqueFd log = make_memfd("criu-log", 0);
  std::vector<UniqueFd> fds(kFirstChannelFd);
  fds[STDERR_FILENO] = duplicate(log.get());
  std::ranges::move(inherited, std::back_inserter(fds));
  sandbox.start_tool(std::move(argv), std::move(fds));
  const std::optional<ExitStatus> status = co_await sandbox.tool_exited(deadline);
  if (!status) fail("CRIU did not finish within --timeout");
  if (!status->ok()) throw Error(criu.explain(*status, read_file(path_of(log))));
}

Task<> checkpoint(const Lab& lab, Driver& driver, const Sandbox& sandbox, Image& image) {
  if (lab.plain_subject().worker.command) {
    const std::string hazard = co_await find_checkpoint_hazard(sandbox.pids());
    if (!hazard.empty()) throw Error(hazard);
  }
  const std::vector<pid_t> pids = co_await driver.cuda_processes(sandbox.pids(), lab.options().timeout);
  const uint64_t bytes = co_await driver.process_bytes(lab.plain_subject().gpu->uuid, pids);
  if (bytes > available_host_bytes())
    fail("a checkpoint needs {} of RAM, which this host lacks; give a smaller --plain-worker", format_bytes(bytes));
  co_await driver.checkpoint(pids, lab.options().timeout);
  disarm_forked_children(sandbox.pids(), pids);
  for (const pid_t pid : pids) image.gpu_pids.push_back(inner_pid(pid));
}

Task<> dump(const Lab& lab, Program& program, Image& image) {
  Sandbox& sandbox = program.sandbox();
  const UniqueFd shm = sandbox.shared_memory();
  image.wiring = sandbox.wiring();
  image.main_pid = inner_pid(sandbox.pid());
  std::vector<std::string> argv = image.criu.command("dump", image.folder);
  argv.insert(argv.end(),
              {formatted("--tree={}", image.main_pid), "--link-remap", "--skip-in-flight", "--ghost-limit=1G"});
  for (const uint64_t inode : image.wiring.channel_inodes) argv.push_back(formatted("--external=unix[{}]", inode));
  co_await run_criu(sandbox, image.criu, std::move(argv), std::vector<UniqueFd>(), lab.long_deadline());
  image.shared_files = save_shared_files(shm, {}, image.folder);
  co_await program.end();
}

Task<std::unique_ptr<Sandbox>> restore(const Lab& lab, const Image& image) {
  const Launch surroundings{.channels = static_cast<int>(image.wiring.channel_inodes.size()),
                            .isolated = true,
                            .private_network = image.wiring.private_network};
  std::unique_ptr<Sandbox> sandbox = co_await Sandbox::create(surroundings);
  restore_shared_files(image.shared_files, image.folder, sandbox->shared_memory());

  std::vector<std::string> argv = image.criu.command("restore", image.folder);
  argv.emplace_back("--restore-detached");
  int fd = kFirstChannelFd;
  for (const uint64_t inode : image.wiring.channel_inodes) {
    argv.push_back(formatted("--inherit-fd=fd[{}]:socket:[{}]", fd++, inode));
  }
  argv.push_back(formatted("--inherit-fd=fd[{}]:pipe:[{}]", fd, image.wiring.output_inode));
  co_await run_criu(*sandbox, image.criu, std::move(argv), sandbox->take_inner_ends(), lab.long_deadline());
  co_await sandbox->adopt(image.main_pid);
  co_return sandbox;
}

Task<> time_restore(const Lab& lab, Driver& driver, const Image& image, BareWorker& worker, const Reply& before,
                    Row& row) {
  const Instant began = Clock::now();
  std::unique_ptr<Sandbox> sandbox = co_await restore(lab, image);
  std::vector<pid_t> gpu_pids;
  gpu_pids.reserve(image.gpu_pids.size());
  for (const pid_t pid : image.gpu_pids) gpu_pids.push_back(with_inner_pid(sandbox->pids(), pid));
  worker.adopt(std::move(sandbox));
  const Instant in_memory = Clock::now();
  co_await driver.restore(gpu_pids, lab.options().timeout);
  const Instant on_device = Clock::now();
  const Reply reply = co_await worker.probe();

  require_same(reply, before);
  row.add(kFirstToken, kMilliseconds, to_ms(reply.arrived - began));
  row.add_phases({{"criu", to_ms(in_memory - began)},
                  {"driver_restore", to_ms(on_device - in_memory)},
                  {"request", to_ms(reply.arrived - on_device)}});
  co_await worker.program().end();
}

}  // namespace

Task<> measure_plain_restore(Lab& lab, Row& row) {
  co_await lab.end_server();
  Subject subject = lab.plain_subject();
  if (subject.engine() == KnownEngine::kVllm) {  // whose KV cache would otherwise fill the card, and so the image
    Argv& argv = subject.worker.command->argv;
    argv.insert(argv.end(), {"--max-model-len", "1024", "--kv-cache-memory-bytes", "1G"});
  }
  if (subject.name != lab.subject().name) row.title += ", of " + one_line(subject.name);
  Image image{.folder = lab.state().snapshots().parent_path() / "plain"};
  image.criu = co_await find_criu();
  make_private_folder(image.folder);

  std::unique_ptr<BareWorker> worker;
  if (subject.model) {
    worker = std::make_unique<BareEngine>(lab, 1, KvLayout::kPageTokens);
  } else {
    worker = std::make_unique<BareCommand>(lab, subject);
  }
  co_await worker->start(true);
  const Reply before = co_await worker->probe();

  Driver driver;
  const Instant began = Clock::now();
  if (subject.gpu) co_await checkpoint(lab, driver, worker->program().sandbox(), image);
  co_await dump(lab, worker->program(), image);
  row.add("checkpoint and dump", kMilliseconds, ms_since(began));
  row.add("image size", kMegabytes, to_megabytes(bytes_in(image.folder)));
  for (int run = 0; run < row.runs; ++run) co_await time_restore(lab, driver, image, *worker, before, row);
}

}  // namespace stoker::bench

// Sandboxes and snapshots for the Python tests. It answers each line of JSON with one, and ends with its input.
//
//   {"do": "why_not"}
//   {"do": "start", "argv": [...], "isolated": true, "private_network": false}    waits for a first line of output
//   {"do": "dump", "pid": N, "port": N, "gpu": false}
//   {"do": "restore", "id": "...", "ports": [N, ...], "gpu": false}               a copy for each port, all at once
//   {"do": "ask", "pid": N}                                                       a byte to its channel, a line back

#include <iostream>
#include <map>

#include "base/json.h"
#include "supervisor/async/job.h"
#include "supervisor/driver/driver.h"
#include "supervisor/snapshot/criu.h"
#include "supervisor/snapshot/dump.h"
#include "supervisor/snapshot/reseed.h"
#include "supervisor/snapshot/restore.h"
#include "supervisor/snapshot/staleness.h"
#include "tests/supervisor/process/support.h"

namespace stoker {
namespace {

using namespace testing_support;

class Shell {
 public:
  explicit Shell(const fs::path& store) : store_(store) {}

  Json answer(const Json& request) {
    const std::string action = request.at("do");
    if (request.value("gpu", false)) loop_.run(driver_.gpus());
    if (action == "why_not") return loop_.run(why_no_snapshots());
    if (action == "start") return start(request);
    if (action == "restore") return restore(request);
    const Instance& instance = instances_.at(request.at("pid"));
    if (action == "dump") return dump(*instance.sandbox, request);
    write_all(instance.channel.get(), "?", "a channel");
    return loop_.run(read_line(instance.channel.get()));
  }

 private:
  struct Instance {
    std::unique_ptr<Sandbox> sandbox;
    UniqueFd channel;
    UniqueFd output;
  };

  const Instance& keep(std::unique_ptr<Sandbox> sandbox) {
    Instance& instance = instances_[sandbox->pid()];
    instance.channel = sandbox->take_channel(0);
    instance.output = sandbox->take_output();
    instance.sandbox = std::move(sandbox);
    return instance;
  }

  Json start(const Json& request) {
    const Instance& instance =
        keep(loop_.run(Sandbox::start({.argv = request.at("argv"),
                                       .channels = 1,
                                       .isolated = request.value("isolated", true),
                                       .private_network = request.value("private_network", false),
                                       .watched = true,
                                       .copyable = true})));
    const std::string line = loop_.run(read_line(instance.output.get()));
    return {{"pid", instance.sandbox->pid()}, {"pids", instance.sandbox->pids()}, {"line", line}};
  }

  Json dump(Sandbox& sandbox, const Json& request) {
    DumpRequest wanted{.info = {.worker = "test", .port = request.value<uint16_t>("port", 0)}};
    if (request.value("gpu", false)) wanted.gpu_pids = {sandbox.pid()};
    wanted.inputs = find_inputs(loop_.run(sandbox.accesses()), {.temporary_folders = {"/tmp"}});
    loop_.run(driver_.checkpoint(wanted.gpu_pids, 60s));
    const Instant begun = Clock::now();
    const Snapshot snapshot = loop_.run(dump_snapshot(sandbox, store_, wanted));
    return {{"id", snapshot.id}, {"bytes", snapshot.bytes}, {"ms", ms_since(begun)}};
  }

  Task<> restore_one(Snapshot snapshot, uint16_t port, Json& report) {
    Phases phases;
    if (const std::string reason = why_stale(snapshot); !reason.empty()) throw Error(reason);
    phases.end("staleness");
    std::unique_ptr<Sandbox> sandbox = co_await restore_snapshot(store_, snapshot, phases, port);
    co_await driver_.restore(gpu_pids(snapshot, *sandbox), 60s);
    phases.end("driver");
    co_await reseed(sandbox->pids());
    phases.end("reseed");
    report["pid"] = sandbox->pid();
    report["pids"] = sandbox->pids();
    for (const auto& [name, spent] : phases.list()) report["ms"][name] = to_ms(spent);
    keep(std::move(sandbox));
  }

  Json restore(const Json& request) {
    const Snapshot snapshot = store_.find(request.at("id").get<std::string>());
    const std::vector<uint16_t> ports = request.at("ports");
    std::vector<Json> reports(ports.size());
    std::vector<Job> jobs;
    jobs.reserve(ports.size());
    for (size_t i = 0; i < ports.size(); ++i) jobs.emplace_back(restore_one(snapshot, ports[i], reports[i]));
    for (Job& job : jobs) loop_.run(job.join());
    return reports;
  }

  EventLoop loop_;
  Driver driver_;
  SnapshotStore store_;
  std::map<pid_t, Instance> instances_;
};

}  // namespace
}  // namespace stoker

int main(int /*argc*/, char** argv) {
  using namespace stoker;
  Shell shell(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply["result"] = shell.answer(parse_json(line, "a request"));
    } catch (const Error& error) {
      reply["error"] = error.what();
    }
    std::cout << to_text(reply) << '\n' << std::flush;
  }
}

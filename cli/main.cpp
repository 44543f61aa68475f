// The `stoker` command: its flags, and which function each subcommand calls.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <functional>

#include "base/error.h"
#include "base/install.h"
#include "base/text.h"
#include "cli/check.h"
#include "cli/commands.h"
#include "cli/delegate.h"
#include "cli/serve_flags.h"
#include "cli/snapshot/snapshot_cli.h"
#include "supervisor/daemon/run.h"
#include "supervisor/snapshot/stamps.h"

namespace stoker {
namespace {

enum ExitCode : uint8_t { kDone = 0, kFailed = 1, kBadUsage = 2 };

class CommandLine {
 public:
  // What follows "--" is a worker's command, and is never read as flags.
  explicit CommandLine(std::vector<std::string> after_dashes) {
    serve_.command = std::move(after_dashes);
    for (const char* type : {"INT", "UINT"}) app_.get_formatter()->label(type, "N");
    app_.set_version_flag("--version", "stoker " + std::string(version()));
    app_.add_option("--state-dir", state_dir_, "Where the control socket, logs and snapshots are");
    app_.add_option("--snapshot-dir", snapshot_dir_, "Where the snapshots are, if elsewhere; it may be shared");
    app_.add_flag("--json", json_, "Report as JSON");
    add_running();
    add_operating();
    add_watching();
    add_snapshots();
    add_delegated();
  }

  int run(std::vector<std::string> arguments) {
    try {
      refuse_unknown_command(arguments);
      std::ranges::reverse(arguments);  // as CLI11 wants them
      app_.parse(arguments);
    } catch (const CLI::Success& help) {
      return app_.exit(help);
    } catch (const CLI::ParseError& error) {
      fail_input("{}; see `{} --help`", error.what(), command_so_far());
    }
    if (action_) {
      remember_checksums_in(target().state.root() / "checksums");
      return action_();
    }
    static_cast<void>(std::fputs(app_.help().c_str(), stderr));
    return kBadUsage;
  }

 private:
  // As far as the arguments named it, such as "stoker snapshot prune".
  std::string command_so_far() const {
    std::string words = app_.get_name();
    for (const CLI::App* command = &app_; !command->get_subcommands().empty();) {
      command = command->get_subcommands().front();
      words += " " + command->get_name();
    }
    return words;
  }

  void refuse_unknown_command(const std::vector<std::string>& arguments) {
    if (arguments.empty() || arguments.front().starts_with('-')) return;
    std::vector<std::string> names;
    for (const CLI::App* command : app_.get_subcommands({})) names.push_back(command->get_name());
    if (std::ranges::find(names, arguments.front()) != names.end()) return;
    const std::string hint = suggestion(arguments.front(), names);
    fail_input("there is no command \"{}\"{}", arguments.front(), hint.empty() ? "; see `stoker --help`" : hint);
  }

  template <typename Action>
  CLI::App* add(CLI::App& parent, const std::string& name, const std::string& help, const Action& action) {
    return parent.add_subcommand(name, help)->fallthrough()->callback([this, action] {
      action_ = [action]() -> int {
        if constexpr (std::is_void_v<decltype(action())>) {
          action();
          return kDone;
        } else {
          return action();
        }
      };
    });
  }

  CLI::App* with_worker(CLI::App* command) {
    command->add_option("NAME", name_, "The worker")->required();
    return command;
  }

  CLI::App* with_optional_worker(CLI::App* command) {
    command->add_option("NAME", name_, "Only this worker");
    return command;
  }

  CLI::App* with_id(CLI::App* command) {
    command->add_option("ID", id_, "The snapshot, or the start of its id")->required();
    return command;
  }

  void add_serve_flags(CLI::App& command) {
    command.add_option("MODEL", serve_.model, "A hub name or a folder; or give a command after --");
    command.add_option("--name", serve_.name, "The worker's name");
    command.add_option("--device", serve_.device, "auto, cpu or cuda:N");
    command.add_option("--max-context", serve_.max_context, "Tokens in a prompt and its answer");
    command.add_option("--kv-cache", serve_.kv_cache, "The KV cache's size, such as 8GiB");
    command.add_option("--quantize", serve_.quantize, "fp8, or none");
    command.add_option("--quantize-kv", serve_.quantize_kv, "The same for the KV cache");
    command.add_option("--tuning", serve_.tuning, "A file that `stoker tune` wrote");
    command.add_option("--decode-sms", serve_.decode_sms, "Multiprocessors of the GPU to keep for decoding");
    command.add_option("--park-after", serve_.park_after, "Free the worker's memory when it has been idle this long");
    command.add_option("--user", serve_.user, "Run the worker as this user");
    command.add_option("--ready", serve_.ready, "How a command shows that it is ready: /PATH, tcp, notify or log:TEXT");
  }

  void add_running() {
    CLI::App* serve = add(app_, "serve", "Serve one model or command, with no config file",
                          [this] { run_supervisor(config_from(serve_), target().state); });
    add_serve_flags(*serve);
    serve->add_option("--host", serve_.host, "The address to listen on")->capture_default_str();
    serve->add_option("--port", serve_.port, "The port; 0 for any that is free")->capture_default_str();
    serve->add_option("--recovery", serve_.recovery, "Routes in order, of standby, parked, snapshot and cold");
    serve->add_option("--replicas", serve_.replicas, "Instances that serve");
    serve->add_option("--standby", serve_.spares.standby, "Standbys: spares that wait on the device");
    serve->add_option("--parked", serve_.spares.parked, "Parked spares, which hold no GPU memory");
    serve->add_option("--api-key", serve_.api_key, "Require this key of clients")->envname("STOKER_API_KEY");

    CLI::App* run = add(app_, "run", "Serve the workers of a config file",
                        [this] { run_supervisor(config_file_, target().state); });
    CLI::App* check = add(app_, "check", "Show what a config file would run here, and what its routes would cost",
                          [this] { cli::check(target(), load_config(config_file_)); });
    for (CLI::App* command : {run, check}) {
      command->add_option("-c,--config", config_file_, "The file")->capture_default_str();
    }
    add(app_, "doctor", "Try each route on this host, and say how to get those that it lacks",
        [this] { return cli::doctor(target()) ? kDone : kFailed; });
  }

  void add_operating() {
    const auto operation = [this](const std::string& command, const std::string& help) {
      with_worker(add(app_, command, help, [this, command] { cli::operate(target(), command, name_); }));
    };
    operation("start", "Start a worker that is stopped or has failed");
    operation("stop", "Drain a worker, end its processes and free its memory");
    with_worker(add(app_, "restart", "Replace a worker's replicas without dropping a request", [this] {
      cli::restart(target(), name_, cold_);
    }))->add_flag("--cold", cold_, "Start the program afresh, whatever snapshots there are");
    operation("park", "Free a worker's GPU memory until its next request");
    operation("wake", "Bring back a parked worker");
    CLI::App* migrate = with_worker(add(app_, "migrate", "Move a worker to another device without dropping a request",
                                        [this] { cli::migrate(target(), name_, device_, force_); }));
    migrate->add_option("--to", device_, "A GPU's index or UUID, cpu or cpu:N; several as 2,3")->required();
    migrate->add_flag("--force", force_, "Copy it into new regions even if it is there already");
    add(app_, "drain", "Move every worker off a device", [this] { cli::drain(target(), device_); })
        ->add_option("GPU", device_, "A GPU's index or UUID, or cpu:N")
        ->required();
    with_worker(
        add(app_, "scale", "Set how many replicas a worker has", [this] { cli::scale(target(), name_, count_); }))
        ->add_option("N", count_, "Replicas")
        ->required();
    add(app_, "reload", "Apply what has changed in the config file", [this] {
      cli::reload(target(), exec_);
    })->add_flag("--exec", exec_, "Then make the supervisor this very program, keeping its workers and clients");
    add(app_, "shutdown", "Stop every worker, and the supervisor", [this] { cli::shut_down(target()); });
  }

  void add_watching() {
    with_optional_worker(add(app_, "status", "Show the workers, their instances and their routes", [this] {
      cli::status(target(), name_, verbose_);
    }))->add_flag("-v,--verbose", verbose_, "Add memory, every route with its cost, and the phases of the last start");
    add(app_, "top", "Watch the workers, their memory and their recoveries", [this] { cli::top(target()); });
    CLI::App* logs =
        add(app_, "logs", "Show what a worker's processes wrote", [this] { cli::logs(target(), name_, tail_); });
    CLI::App* events =
        add(app_, "events", "Show deaths, recoveries and snapshots", [this] { cli::events(target(), name_, tail_); });
    for (CLI::App* command : {with_worker(logs), with_optional_worker(events)}) {
      command->add_option("-n,--lines", tail_.lines, "Only the last so many");
      command->add_flag("-f,--follow", tail_.follow, "Go on showing new ones");
    }
  }

  void add_snapshots() {
    namespace offline = snapshot_cli;
    CLI::App& group = *app_.add_subcommand("snapshot", "Take, examine and move snapshots")->fallthrough();
    with_worker(
        add(group, "create", "Take a new snapshot of a worker", [this] { cli::create_snapshot(target(), name_); }));
    with_id(add(group, "restore", "Replace a worker's replicas with copies of a snapshot",
                [this] { cli::restore_snapshot(target(), id_); }));
    with_optional_worker(add(group, "list", "List the snapshots", [this] { return offline::list(store(), name_); }));
    with_id(add(group, "inspect", "Show what a snapshot holds, and whether it can run here", [this] {
      return offline::inspect(store(), id_, all_inputs_);
    }))->add_flag("--all", all_inputs_, "List every input, also those of installed packages");
    with_id(add(group, "verify", "Check every byte of a snapshot", [this] { return offline::verify(store(), id_); }));
    with_id(add(group, "rm", "Remove a snapshot", [this] { return offline::remove(store(), id_); }));
    with_id(
        add(group, "diff", "Show how two snapshots differ", [this] { return offline::diff(store(), id_, other_id_); }))
        ->add_option("OTHER", other_id_, "The snapshot to compare it with")
        ->required();
    CLI::App* to_archive = with_id(add(group, "export", "Write a snapshot as an archive",
                                       [this] { return offline::export_to(store(), id_, archive_, with_regions_); }));
    to_archive->add_option("FILE", archive_, "The archive; - for standard output")->required();
    to_archive->add_flag("--regions", with_regions_, "Add the regions that the worker has now");
    add(group, "import", "Add the snapshot in an archive", [this] { return offline::import_from(store(), archive_); })
        ->add_option("FILE", archive_, "The archive; - for standard input")
        ->required();

    CLI::App* prune = add(group, "prune", "Remove old and unusable snapshots that are not in use", [this] {
      retention_.older_than = parse_flag("--older-than", older_than_, parse_duration);
      return offline::prune(store(), retention_, dry_run_);
    });
    prune->add_option("--keep", retention_.keep, "The newest usable ones of each worker that stay")
        ->check(CLI::Range(0, 1 << 20).description(""))
        ->capture_default_str();
    prune->add_option("--older-than", older_than_, "Of the others, remove only those of this age, such as 7d");
    prune->add_option("--worker", retention_.worker, "Only this worker's");
    prune->add_flag("--dry-run", dry_run_, "Say what would be removed, and remove nothing");
  }

  // For the help alone: exec_if_delegated() has taken these commands before they could be parsed.
  void add_delegated() {
    CLI::App& group = *app_.add_subcommand("bench", "Measure; each has its own --help")->require_subcommand(1);
    group.add_subcommand("recovery", "Time each route back from a death");
    group.add_subcommand("serve", "Measure throughput and latency under load");
    group.add_subcommand("kernels", "Time the GPU kernels");
    app_.add_subcommand("tune", "Search for a model's fastest kernels on this GPU, and write them to a file");
  }

  cli::Target target() const { return {StateFolder::choose(state_dir_, snapshot_dir_), json_}; }
  snapshot_cli::Options store() const {
    return {target().state.snapshots(), json_, cli::host_identity,
            [this] { return cli::configured_identities(target()); },
            [this](const Snapshot& snapshot) { return cli::live_regions(target(), snapshot); }};
  }

  CLI::App app_{"Stoker keeps GPU inference processes warm.", "stoker"};
  std::function<int()> action_;
  std::string state_dir_;
  std::string snapshot_dir_;
  bool json_ = false;
  std::string config_file_ = "stoker.toml";
  ServeFlags serve_;
  std::string name_;
  std::string id_;
  std::string other_id_;
  std::string archive_;
  bool with_regions_ = false;
  std::string device_;
  bool force_ = false;
  bool exec_ = false;
  bool cold_ = false;
  bool all_inputs_ = false;
  bool dry_run_ = false;
  bool verbose_ = false;
  Retention retention_;
  std::string older_than_ = "0";
  int count_ = 0;
  cli::TailFlags tail_;
};

int report(const std::exception& error, int code) {
  static_cast<void>(std::fputs(formatted("stoker: {}\n", one_line(error.what())).c_str(), stderr));
  return code;
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) {
  using namespace stoker;
  try {
    const std::vector<std::string> all(argv + 1, argv + argc);
    cli::exec_if_delegated(all);
    const auto dashes = std::ranges::find(all, "--");
    CommandLine command_line({dashes == all.end() ? dashes : dashes + 1, all.end()});
    return command_line.run({all.begin(), dashes});
  } catch (const Error& error) {
    return report(error, error.kind() == Error::Kind::kBadInput ? kBadUsage : kFailed);
  } catch (const std::exception& error) {
    return report(error, kFailed);
  }
}

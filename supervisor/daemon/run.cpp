#include "supervisor/daemon/run.h"

#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include "base/json.h"
#include "base/log_writer.h"
#include "supervisor/daemon/control.h"
#include "supervisor/daemon/succession.h"
#include "supervisor/daemon/systemd.h"
#include "supervisor/gateway/front_door.h"

namespace stoker {
namespace {

void allow_many_descriptors() {
  constexpr rlim_t kEnough = 65536;  // children inherit the limit, and some walk all of it
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= kEnough) return;
  limit.rlim_cur = std::min(limit.rlim_max, kEnough);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

Task<> start_worker(Supervisor& supervisor, std::shared_ptr<Worker> worker, std::optional<Error>& fatal) {
  try {
    co_await worker->start();
    log_info("{}: ready at http://{}", worker->config().name, to_string(supervisor.host().config.listen));
  } catch (const Error& error) {
    // With a config file the others go on, and the worker can be started again once it is mended.
    if (worker->state() != WorkerState::kFailed || !supervisor.host().config.file.empty()) co_return;
    fatal = Error(error.what());
    supervisor.request_shutdown();
  }
}

// The service is ready once each worker serves or has failed.
Task<> start_workers(Supervisor& supervisor, const Systemd& systemd, std::optional<Error>& fatal) {
  std::list<Job> starting;
  for (const auto& worker : supervisor.workers()) starting.emplace_back(start_worker(supervisor, worker, fatal));
  for (Job& job : starting) co_await job.join();
  if (!supervisor.shutting_down()) systemd.notify("READY=1");
}

Task<> reload_on_hang_up(Supervisor& supervisor) {
  if (supervisor.shutting_down()) co_return;
  try {
    co_await supervisor.reload();
  } catch (const Error& error) {
    log_error("cannot reload: {}", error.what());
  }
}

Task<> supervise(Config config, const StateFolder& state, Systemd& systemd, const Inheritance& inheritance) {
  std::vector<UniqueFd> sockets = systemd.take_listeners();
  const bool activated = !sockets.empty();
  if (inheritance) {
    sockets = inheritance.take_listeners();
    config.listen = parse_listen_address(inheritance["listen"].get<std::string>());
  } else {
    if (!activated) sockets = listen_on(config.listen);
    const ListenAddress bound = local_address(sockets.front().get());
    config.listen = {activated ? bound.host : config.listen.host, bound.port};
  }
  Supervisor supervisor(std::move(config), state, inheritance.take("claim"));
  supervisor.listener_inherited = activated;
  const Config& settings = supervisor.host().config;
  FrontDoor front_door(
      {supervisor.host(), supervisor.workers(), supervisor.started(), [&supervisor] { return supervisor.status(); },
       [&supervisor] { return supervisor.shutting_down(); }},
      std::move(sockets));
  HttpServer& server = front_door.server();
  supervisor.on_reload = [&server, &settings] { server.set_limits(settings.limits); };
  ControlServer control(supervisor, inheritance.take("control"));
  Succession succession(supervisor, front_door, control, systemd);
  control.on_exec = [&succession](std::string program, int socket) {
    return succession.exec(std::move(program), socket);
  };
  log_info("listening on http://{}", to_string(settings.listen));
  if (!server.loopback_only() && settings.api_keys.empty()) {
    log_warning("anyone who can reach {} can use the workers; set an API key", to_string(settings.listen));
  }

  const auto on_signal = [&supervisor] {
    if (supervisor.shutting_down()) std::_Exit(EXIT_FAILURE);  // the workers end with this process
    log_info("shutting down; signal again to skip the requests in progress");
    supervisor.request_shutdown();
  };
  const SignalWatch terminate(SIGTERM, on_signal);
  const SignalWatch interrupt(SIGINT, on_signal);
  JobSet reloads;
  const SignalWatch hang_up(SIGHUP, [&] { reloads.spawn(reload_on_hang_up(supervisor)); });

  const Job watchdog(systemd.feed_watchdog());
  std::optional<Error> fatal;
  const Job starting = inheritance ? Job() : Job(start_workers(supervisor, systemd, fatal));
  if (inheritance) succession.take_over(inheritance);
  co_await supervisor.until_shutdown_requested();

  systemd.notify("STOPPING=1");
  // systemd would cut a long drain short at its TimeoutStopSec.
  const std::chrono::duration stopping = settings.drain_timeout + std::chrono::minutes(1);
  systemd.notify(formatted("EXTEND_TIMEOUT_USEC={}", stopping / std::chrono::microseconds(1)));
  // The workers serve on until the clients have left. New ones wait at systemd's socket for the next supervisor.
  if (supervisor.listener_inherited) server.stop_listening();
  const Instant deadline = after(settings.drain_timeout);
  co_await server.drain(deadline);
  supervisor.host().config.drain_timeout = std::max<Duration>(deadline - Clock::now(), {});
  co_await supervisor.stop_all();
  server.stop_listening();
  co_await server.drain(after(std::chrono::seconds(1)));  // the last answers are still on their way out
  if (fatal) throw Error(*fatal);
}

void run(Config config, const StateFolder& state, const Inheritance& inheritance) {
  Inheritance::answer_if_asked();
  if (config.json_logs) set_log_style(LogStyle::kJson);
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  allow_many_descriptors();
  ::mallopt(M_ARENA_MAX, 1);  // each further arena takes 64 MiB of a limited address space, for threads that are brief
  const BackgroundLogging logging;
  Systemd systemd;
  EventLoop loop;
  loop.run(supervise(std::move(config), state, systemd, inheritance));
}

}  // namespace

void run_supervisor(Config config, const StateFolder& state) { run(std::move(config), state, Inheritance()); }

void run_supervisor(const fs::path& config_file, const StateFolder& state) {
  const Inheritance inheritance;
  run(inheritance.config_in(config_file), state, inheritance);
}

}  // namespace stoker

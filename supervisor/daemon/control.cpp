#include "supervisor/daemon/control.h"

#include <sys/socket.h>
#include <unistd.h>

#include "base/json.h"
#include "base/text.h"
#include "supervisor/records/control_socket.h"

namespace stoker {
namespace {

constexpr int kMostReplicas = 256;

bool is_owner(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && (peer.uid == ::geteuid() || peer.uid == 0);
}

Task<> send_reply(Channel channel, Frame reply) {
  channel.queue(std::move(reply));
  while (!channel.flush()) co_await writable(channel.fd());
}

}  // namespace

ControlServer::ControlServer(Supervisor& supervisor, UniqueFd listener)
    : supervisor_(supervisor),
      listener_(listener ? std::move(listener) : listen_for_control(supervisor.host().state)),
      accepting_(accept()) {}

ControlServer::~ControlServer() { ::unlink(supervisor_.host().state.control_socket().c_str()); }

Task<> ControlServer::accept() {
  while (true) {
    co_await readable(listener_.get());
    UniqueFd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) {
      co_await sleep_for(std::chrono::milliseconds(10));  // out of descriptors, most likely
    } else if (is_owner(socket.get())) {
      conversations_.spawn(converse(std::move(socket)));
    }
  }
}

Task<> ControlServer::converse(UniqueFd socket) {
  Channel channel(std::move(socket));
  std::optional<Frame> frame;
  while (!(frame = channel.try_receive())) {
    if (channel.peer_gone()) co_return;
    co_await readable(channel.fd());
  }
  Json reply;
  std::vector<UniqueFd> fds;
  try {
    const Json request = parse_json(frame->payload, "the command");
    reply["result"] = co_await carry_out(request, channel.fd(), fds);
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    reply = {{"error", error.what()}, {"bad_input", ours != nullptr && ours->kind() == Error::Kind::kBadInput}};
  }
  Frame last{.payload = to_text(reply), .fds = std::move(fds)};
  co_await send_reply(std::move(channel), std::move(last));
}

void ControlServer::answer(UniqueFd socket, const Json& result) {
  conversations_.spawn(send_reply(Channel(std::move(socket)), {.payload = to_text({{"result", result}})}));
}

Task<Json> ControlServer::carry_out(const Json& request, int socket, std::vector<UniqueFd>& fds) {
  const std::string command = request.at("command");
  if (command == "status") {
    const Instant deadline = after(std::chrono::milliseconds(200));
    const std::vector<std::shared_ptr<Worker>> workers = supervisor_.workers();
    for (const std::shared_ptr<Worker>& each : workers) co_await each->look_for_change(deadline);
    co_return supervisor_.status();
  }
  if (command == "shutdown") {
    supervisor_.request_shutdown();
    co_return Json(::getpid());
  }
  if (supervisor_.shutting_down()) fail("the supervisor is shutting down");

  if (command == "reload") co_return co_await supervisor_.reload();
  if (command == "exec") {
    const std::string program = request.at("program");
    co_await on_exec(program, socket);
  }
  if (command == "drain") {
    const std::string device = request.at("device");
    const Place place = co_await supervisor_.place_named(device);
    co_return co_await supervisor_.drain(place);
  }

  const std::shared_ptr<Worker> worker = supervisor_.worker(request.at("worker"));
  if (command == "start") {
    co_await worker->start();
  } else if (command == "stop") {
    co_await worker->stop();
  } else if (command == "restart") {
    const std::string snapshot = request.value("snapshot", "");
    co_await worker->restart(snapshot, request.value("cold", false));
  } else if (command == "park") {
    co_await worker->park();
  } else if (command == "wake") {
    co_await worker->wake();
  } else if (command == "migrate") {
    const std::string names = request.at("to");
    Devices targets;
    for (const std::string_view name : split(names, ','))
      targets.push_back(co_await supervisor_.place_named(std::string(trim(name))));
    co_await worker->move_to(targets, request.value("force", false));
  } else if (command == "regions") {
    std::vector<RegionHandle> regions = co_await worker->copy_regions();
    Json list = Json::array();
    for (RegionHandle& region : regions) {
      list.push_back(
          {{"name", region.name}, {"device", region.device}, {"bytes", region.bytes}, {"writable", region.writable}});
      fds.push_back(std::move(region.fd));
    }
    co_return list;
  } else if (command == "scale") {
    const int replicas = request.at("replicas");
    if (replicas < 1 || replicas > kMostReplicas) {
      fail_input("a worker has 1 to {} replicas; for none, use `stoker stop`", kMostReplicas);
    }
    co_await worker->scale(replicas);
  } else if (command == "snapshot") {
    co_return co_await worker->create_snapshot();
  } else {
    fail_input("this supervisor has no command \"{}\"; is it older than the `stoker` that was run?", command);
  }
  co_return worker->status();
}

}  // namespace stoker

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ipc/channel.h"
#include "supervisor/daemon/supervisor.h"

namespace stoker {

// Carries out the commands that arrive on the state folder's control socket.
class ControlServer {
 public:
  // It makes the socket unless it is given one from before an exec.
  explicit ControlServer(Supervisor& supervisor, UniqueFd listener = {});
  ControlServer(ControlServer&&) = delete;
  ~ControlServer();

  // Makes this process that program, which is to answer() on the socket. It returns only by an Error.
  std::function<Task<>(std::string program, int socket)> on_exec;
  void answer(UniqueFd socket, const Json& result);

  int listener() const { return listener_.get(); }
  size_t conversations() const { return conversations_.size(); }

 private:
  Task<> accept();
  Task<> converse(UniqueFd socket);
  Task<Json> carry_out(const Json& request, int socket, std::vector<UniqueFd>& fds);

  Supervisor& supervisor_;
  UniqueFd listener_;
  JobSet conversations_;
  Job accepting_;
};

}  // namespace stoker

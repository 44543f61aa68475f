#pragma once

#include <memory>
#include <string>
#include <vector>

#include "supervisor/daemon/control.h"
#include "supervisor/daemon/systemd.h"
#include "supervisor/gateway/front_door.h"

namespace stoker {

// What the supervisor that this process was before an exec has left, if it was one.
class Inheritance {
 public:
  // No other thread may be running.
  Inheritance();

  // If a supervisor only asks whether this program could follow it, this exits with the answer.
  static void answer_if_asked();

  // That of the supervisor before, if there was one: the file may have been edited since.
  Config config_in(const fs::path& file) const;

  explicit operator bool() const { return saved_ != nullptr; }
  const Json& operator[](const char* key) const;
  // Empty if nothing was inherited.
  UniqueFd take(const char* key) const;
  std::vector<UniqueFd> take_listeners() const;

 private:
  std::shared_ptr<const Json> saved_;
};

// Moves a supervisor to another program in the same process, which keeps its children and the descriptors that it is
// told to. docs/reference/operations.md says what is kept.
class Succession {
 public:
  Succession(Supervisor& supervisor, FrontDoor& front_door, ControlServer& control, const Systemd& systemd)
      : supervisor_(supervisor),
        front_door_(front_door),
        server_(front_door.server()),
        control_(control),
        systemd_(systemd) {}

  // Returns only by an Error, and the supervisor then goes on as it was. The next one answers on `socket`.
  Task<> exec(std::string program, int socket);
  // In the next one, once it is ready for signals.
  void take_over(const Inheritance& inheritance);

 private:
  enum class Stage : uint8_t { kServing, kNoNewRequests, kStandingStill };

  void give_up_if_overtaken() const;
  std::string obstacle(Stage stage) const;
  Task<std::string> obstacle_left(Stage stage, Instant deadline) const;
  Task<std::string> try_to_stand_still(Instant deadline);
  void move_on();
  Json serialize(const KeepFd& keep) const;
  [[noreturn]] void become(const std::string& program, int socket, const Json& report) const;

  Supervisor& supervisor_;
  FrontDoor& front_door_;
  HttpServer& server_;
  ControlServer& control_;
  const Systemd& systemd_;
  bool under_way_ = false;
  uint64_t reloads_before_ = 0;  // its own among them
};

}  // namespace stoker

#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ipc/engine_protocol.h"
#include "supervisor/async/link.h"
#include "supervisor/runtimes/command/port.h"
#include "tools/bench/service/lab.h"

namespace stoker::bench {

// The subject with no supervisor and no regions: what Stoker is compared with. The lab must outlive it.
class BareWorker {
 public:
  virtual ~BareWorker() = default;

  // Returns when it is warm. It can be dumped only if it is `isolated`.
  Task<> start(bool isolated);
  // Takes over the restored copy of an earlier process.
  void adopt(std::unique_ptr<Sandbox> sandbox);
  virtual Task<Reply> probe() = 0;

  Program& program() { return program_.value(); }

 protected:
  explicit BareWorker(const Lab& lab) : lab_(lab) {}

  virtual Launch launch() const = 0;
  virtual void connect(Sandbox& /*sandbox*/) {}
  virtual Task<> warm_up() = 0;

  const Lab& lab_;

 private:
  std::optional<Program> program_;
};

// `stoker-worker alone`, given its requests and pages straight over its socket. It uses the lab's tuning.
class BareEngine : public BareWorker {
 public:
  // Its KV cache holds `sequences` of `tokens` each, and no more.
  BareEngine(const Lab& lab, int sequences, int tokens);

  Task<Reply> probe() override;
  Task<std::vector<Answer>> complete_all(std::vector<Ask> asks);

 private:
  Launch launch() const override;
  void connect(Sandbox& sandbox) override;
  Task<> warm_up() override;

  void send(const ToEngine& message) { link_->send(encode(message)); }
  void receive(FromEngine message);
  void run(Parsed parsed);
  Task<> until_finished(Instant deadline);

  int sequences_;
  int pages_of_sequence_;
  std::optional<Link> link_;
  std::string failure_;
  uint64_t first_request_ = 1;   // of those that are running
  std::vector<Answer> answers_;  // theirs
  size_t unfinished_ = 0;
};

// A command, on a port of its own.
class BareCommand : public BareWorker {
 public:
  BareCommand(const Lab& lab, Subject subject) : BareWorker(lab), subject_(std::move(subject)) {}

  uint16_t port() const { return port_.number(); }
  Task<Reply> probe() override { return bench::probe(subject_, port_.number(), lab_.long_deadline()); }

 private:
  Launch launch() const override;
  Task<> warm_up() override;

  Subject subject_;
  Port port_;
};

}  // namespace stoker::bench

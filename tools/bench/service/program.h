#pragma once

#include <memory>
#include <string>

#include "supervisor/async/job.h"
#include "supervisor/instance/output_reader.h"
#include "supervisor/process/sandbox.h"

namespace stoker::bench {

// A running process tree whose output is kept, to explain a failure. Destroying it kills the tree.
class Program {
 public:
  explicit Program(std::unique_ptr<Sandbox> sandbox, OutputReader::OnLine on_line = nullptr);
  Program(Program&&) = delete;

  Sandbox& sandbox() const { return *sandbox_; }

  // Notified at each line of output and when the main process ends. The owner may add occasions.
  Condition& changed() { return changed_; }
  // Throws an Error, with the last lines of output, if it has ended or the deadline has passed. `goal` follows
  // "did not".
  void require_running(Instant deadline, std::string_view goal) const;
  std::string last_words() const;

  // Kills it, and waits until its memory is free.
  Task<> end();

 private:
  Task<> await_exit();

  std::unique_ptr<Sandbox> sandbox_;
  std::optional<ExitStatus> status_;
  Condition changed_;
  OutputReader output_;
  Job watching_;
};

}  // namespace stoker::bench

#include "tools/bench/service/bare.h"

#include <numeric>

#include "base/install.h"
#include "base/overloaded.h"
#include "base/parallel.h"
#include "supervisor/http/client.h"
#include "supervisor/process/procfs.h"
#include "supervisor/runtimes/builtin/step_tokens.h"
#include "supervisor/runtimes/command/command_program.h"

namespace stoker::bench {

Task<> BareWorker::start(bool isolated) {
  Launch wanted = launch();
  wanted.isolated = isolated;
  std::unique_ptr<Sandbox> sandbox = co_await Sandbox::start(wanted);
  adopt(std::move(sandbox));
  co_await warm_up();
}

void BareWorker::adopt(std::unique_ptr<Sandbox> sandbox) { connect(program_.emplace(std::move(sandbox)).sandbox()); }

BareEngine::BareEngine(const Lab& lab, int sequences, int tokens)
    : BareWorker(lab), sequences_(sequences), pages_of_sequence_(divide_up(tokens, KvLayout::kPageTokens)) {}

Launch BareEngine::launch() const {
  return {.argv = {own_program("stoker-worker"), "alone"},
          .cwd = "/",
          .channels = kEngineFd - kFirstChannelFd + 1,
          .private_network = true};
}

void BareEngine::connect(Sandbox& sandbox) {
  link_.emplace(
      sandbox.take_channel(kEngineFd - kFirstChannelFd),
      [this](Frame frame) { receive(decode<FromEngine>(std::move(frame))); },
      [this](const std::string& reason) {
        failure_ = reason;
        program().changed().notify_all();
      });
}

Task<> BareEngine::warm_up() {
  const Subject& subject = lab_.subject();
  const EngineConfig& engine = subject.worker.engine;
  const uint64_t pages = uint64_t{1} + sequences_ * pages_of_sequence_;  // the engine keeps one for a hand-over
  send(EngineSetup{.folder = subject.model->folder,
                   .device = subject.gpu ? formatted("cuda:{}", subject.gpu->index) : "cpu",
                   .max_context = max_context(subject),
                   .max_sequences = engine.max_sequences,
                   .max_step_tokens = step_tokens(engine, subject.gpu.has_value()),
                   .threads = engine.threads != 0 ? engine.threads : usable_cores(),
                   .kv_bytes = pages * subject.model->architecture.kv_layout().page_bytes(),
                   .max_json_depth = Limits().max_json_depth,
                   .tuning = read_if_present(engine.tuning.empty() ? lab_.state().tuning(kWorkerName) : engine.tuning),
                   .fp8 = engine.fp8,
                   .fp8_kv = engine.fp8_kv,
                   .decode_sms = engine.decode_sms});
  co_await probe();
}

Task<Reply> BareEngine::probe() {
  const std::vector<Ask> asks(1, probe_of(*lab_.subject().model));
  const std::vector<Answer> answers = co_await complete_all(asks);
  co_return reply_of(answers.front());
}

Task<std::vector<Answer>> BareEngine::complete_all(std::vector<Ask> asks) {
  first_request_ += answers_.size();
  answers_.assign(asks.size(), {});
  unfinished_ = asks.size();
  for (size_t i = 0; i < asks.size(); ++i) {
    Parse request{
        .request = first_request_ + i, .path = kCompletionsPath, .body = asks[i].body(), .model = kWorkerName};
    answers_[i].sent = Clock::now();
    send(std::move(request));
  }
  co_await until_finished(lab_.long_deadline());
  co_return answers_;
}

Task<> BareEngine::until_finished(Instant deadline) {
  while (unfinished_ > 0) {
    if (!failure_.empty()) throw Error(failure_);
    program().require_running(deadline, "answer");
    co_await program().changed().wait(deadline);
  }
}

void BareEngine::receive(FromEngine message) {
  const Overloaded handle{
      [this](Parsed& parsed) { run(std::move(parsed)); },
      [](Refused& refused) { fail("the engine refused a request: {:.300}", refused.body); },
      [this](Progress& progress) {
        for (const Advance& advance : progress.advances) {
          if (advance.token >= 0) answers_.at(advance.sequence.request - first_request_).add(advance.token);
        }
        unfinished_ -= progress.released.size();
        if (unfinished_ == 0) program().changed().notify_all();
      },
      [](auto& /*other*/) {},
  };
  std::visit(handle, message);
}

void BareEngine::run(Parsed parsed) {
  const std::vector<int32_t>& prompt = parsed.choices.at(0).prompt;
  const ChoiceJournal journal{.tokens = prompt, .prompt_tokens = static_cast<int32_t>(prompt.size())};
  send(Open{.request = parsed.request, .plan = std::move(parsed.plan), .choices = {journal}});
  std::vector<int32_t> pages(pages_of_sequence_);
  const auto slot = static_cast<int32_t>(parsed.request - first_request_);
  std::iota(pages.begin(), pages.end(), kReservedPages + slot * pages_of_sequence_);
  send(Run{.sequence = {parsed.request, 0}, .pages = std::move(pages)});
}

Launch BareCommand::launch() const {
  const CommandConfig& command = *subject_.worker.command;
  Launch launch{.cwd = command.cwd};
  launch.env = default_environment(port_.number(), subject_.gpu.has_value());
  launch.env[kVisibleDevices] = subject_.gpu ? subject_.gpu->uuid : "";
  for (const auto& [name, value] : command.env) launch.env[name] = port_.substitute(value);
  for (const std::string& argument : command.argv) launch.argv.push_back(port_.substitute(argument));
  return launch;
}

// Answering the question is the one sign of readiness that every program has.
Task<> BareCommand::warm_up() {
  const Instant deadline = lab_.long_deadline();
  while (true) {
    try {
      co_await bench::probe(subject_, port_.number(), deadline);
      break;
    } catch (const Error& error) {
      program().require_running(deadline, formatted("answer ({})", error.what()));
    }
    co_await sleep_for(kPollInterval);
  }
  for (const HttpRequest& request : subject_.worker.command->warmup) {
    co_await send_request(port_.number(), request, deadline);
  }
}

}  // namespace stoker::bench

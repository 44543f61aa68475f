#include "supervisor/daemon/succession.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/finally.h"
#include "base/install.h"
#include "base/json.h"
#include "base/log_writer.h"
#include "base/text.h"
#include "supervisor/instance/serialization.h"
#include "supervisor/process/procfs.h"
#include "supervisor/process/run_program.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;

constexpr const char* kInheritanceVariable = "STOKER_INHERITANCE";  // the descriptor of a file of CBOR
constexpr const char* kQuestionVariable = "STOKER_CAN_INHERIT";     // a format's number
constexpr std::string_view kYes = "it can inherit\n";

constexpr Duration kShortPause = 1s;

UniqueFd take_fd(int number) {
  if (::fcntl(number, F_SETFD, FD_CLOEXEC) != 0) fail_errno("cannot inherit descriptor {}", number);
  return UniqueFd(number);
}

// An exec resets their handlers, so they wait until the next program has set its own.
void hold_signals(bool hold) {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : {SIGHUP, SIGINT, SIGTERM}) ::sigaddset(&signals, number);
  ::pthread_sigmask(hold ? SIG_BLOCK : SIG_UNBLOCK, &signals, nullptr);
}

std::vector<std::string> own_arguments(const std::string& program) {
  const std::string line = read_file("/proc/self/cmdline");
  std::vector<std::string> arguments;
  for (const std::string_view word : split(std::string_view(line).substr(0, line.size() - 1), '\0'))
    arguments.emplace_back(word);
  arguments.front() = program;
  return arguments;
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// It must take this supervisor's flags and config, and know its format.
Task<> ask_if_it_can_inherit(std::string program) {
  const RunOptions options{.env = {{kQuestionVariable, std::to_string(kInheritanceFormat)}}};
  const ProgramResult result = co_await run_program(own_arguments(program), after(30s), options);
  if (result.output != kYes)
    fail("{} cannot take over, as it {}: {:.300}", program, result.status.describe(), trim(result.errors));
}

}  // namespace

void Inheritance::answer_if_asked() {
  const char* format = std::getenv(kQuestionVariable);
  if (format == nullptr) return;
  if (format != std::to_string(kInheritanceFormat)) {
    fail("Stoker {} cannot run beside the workers of that release; shut the supervisor down and start it again",
         version());
  }
  own_program("");  // for its Error
  write_all(STDOUT_FILENO, kYes, "the answer");
  std::_Exit(0);
}

Inheritance::Inheritance() {
  const char* number = std::getenv(kInheritanceVariable);
  if (number == nullptr) return;
  const UniqueFd file = take_fd(static_cast<int>(to_number(number).value_or(-1)));
  ::unsetenv(kInheritanceVariable);
  saved_ = std::make_shared<Json>(Json::from_cbor(read_file(path_of(file))));
  for (const int fd : saved_->at("descriptors")) take_fd(fd).release();  // before any child can get them
}

Config Inheritance::config_in(const fs::path& file) const {
  if (!saved_ || !saved_->contains("config")) return load_config(file);
  return parse_config(saved_->at("config").get<std::string>(), file);
}

const Json& Inheritance::operator[](const char* key) const { return saved_->at(key); }

UniqueFd Inheritance::take(const char* key) const { return saved_ ? take_fd(saved_->at(key)) : UniqueFd(); }

std::vector<UniqueFd> Inheritance::take_listeners() const {
  std::vector<UniqueFd> listeners;
  for (const int fd : saved_->at("listeners")) listeners.push_back(take_fd(fd));
  return listeners;
}

Task<> Succession::exec(std::string program, int socket) {
  if (std::exchange(under_way_, true)) fail("another `reload --exec` is under way; the supervisor stays as it is");
  const Finally over([this] { under_way_ = false; });
  const Config& config = supervisor_.host().config;
  co_await ask_if_it_can_inherit(program);
  Json report = Json::object();
  reloads_before_ = supervisor_.reloads_begun_ + (config.file.empty() ? 0 : 1);
  if (!config.file.empty()) report = co_await supervisor_.reload(false);
  const Finally carry_on([this] {
    move_on();
    for (const auto& worker : supervisor_.workers()) worker->freeze(false);
  });
  for (const auto& worker : supervisor_.workers()) worker->freeze(true);
  const Instant deadline = after(config.drain_timeout + kShortPause);
  while (true) {
    // Nothing may come between the last look and the exec.
    std::string why = co_await try_to_stand_still(deadline);
    if (why.empty()) why = obstacle(Stage::kStandingStill);
    if (why.empty()) break;
    if (Clock::now() > deadline) fail("{}; the supervisor stays as it is", why);
    move_on();
    co_await sleep_for(kShortPause / 4);
  }
  become(program, socket, report);
}

void Succession::give_up_if_overtaken() const {
  if (supervisor_.shutting_down()) fail("the supervisor is shutting down");
  if (supervisor_.reloads_begun_ != reloads_before_) fail("a reload has come meanwhile; the supervisor stays as it is");
}

std::string Succession::obstacle(Stage stage) const {
  give_up_if_overtaken();
  for (const auto& worker : supervisor_.workers()) {
    // Workers may swap for as long as requests come.
    if (stage == Stage::kServing && in_parking(worker->state())) continue;
    if (std::string why = worker->why_unsettled(); !why.empty()) return why;
    if (stage == Stage::kStandingStill && !worker->requests_at_rest())
      return formatted("{} has not let go of its requests", worker->config().name);
  }
  if (control_.conversations() > 1 || !supervisor_.removed_.empty()) return "another command is running";
  const size_t requests = stage == Stage::kServing ? 0 : server_.unsaveable();
  return requests == 0 ? "" : formatted("{} requests have not ended, and cannot be carried over", requests);
}

Task<std::string> Succession::obstacle_left(Stage stage, Instant deadline) const {
  while (true) {
    std::string why = obstacle(stage);
    if (why.empty() || Clock::now() > deadline) co_return why;
    co_await sleep_for(1ms);
  }
}

// New requests are held for long only while those of a command worker run out.
Task<std::string> Succession::try_to_stand_still(Instant deadline) {
  std::string why = co_await obstacle_left(Stage::kServing, deadline);
  if (!why.empty()) co_return why;
  server_.pause();
  const auto relays = [](const auto& worker) { return worker->config().command && worker->has_requests_inside(); };
  while (std::ranges::any_of(supervisor_.workers(), relays) && Clock::now() < deadline) {
    give_up_if_overtaken();
    co_await sleep_for(1ms);
  }
  why = co_await obstacle_left(Stage::kNoNewRequests, after(kShortPause));
  if (!why.empty()) co_return why;
  for (const auto& worker : supervisor_.workers()) worker->pause_requests(true);
  // Only an engine's step is worth a long wait. Whatever else comes up may itself be waiting for the paused requests.
  while (!std::ranges::all_of(supervisor_.workers(), &Worker::requests_at_rest) &&
         obstacle(Stage::kNoNewRequests).empty() && Clock::now() < deadline)
    co_await sleep_for(1ms);
  co_return co_await obstacle_left(Stage::kStandingStill, after(kShortPause));
}

void Succession::move_on() {
  server_.unpause();
  for (const auto& worker : supervisor_.workers()) worker->pause_requests(false);
}

Json Succession::serialize(const KeepFd& keep) const {
  const Host& host = supervisor_.host();
  Json saved{{"claim", keep(supervisor_.claim_.get())},
             {"control", keep(control_.listener())},
             {"config", host.config.text},
             {"listen", to_string(host.config.listen)},
             {"listener_inherited", supervisor_.listener_inherited},
             {"listeners", Json::array()},
             {"host", stoker::serialize(host, keep)},
             {"workers", Json::array()},
             {"connections", Json::array()}};
  for (const UniqueFd& listener : server_.listeners()) saved["listeners"].push_back(keep(listener.get()));
  for (const auto& worker : supervisor_.workers()) saved["workers"].push_back(worker->serialize(keep));
  for (const HttpServer::Saved& connection : server_.save()) {
    Json each{{"fd", keep(connection.fd)}, {"unread", connection.unread}, {"unsent", connection.unsent}};
    if (connection.exchange != nullptr) {
      each["begun"] = connection.exchange->begun();
      each["handler"] = connection.exchange->save_handler();
    }
    saved["connections"].push_back(std::move(each));
  }
  return saved;
}

void Succession::become(const std::string& program, int socket, const Json& report) const {
  std::vector<int> kept;
  const KeepFd keep = [&kept](int fd) { return kept.emplace_back(fd); };
  Json saved = serialize(keep);
  saved["command"] = keep(socket);
  saved["report"] = report;
  saved["descriptors"] = kept;
  std::string bytes;
  Json::to_cbor(saved, bytes);
  const UniqueFd file = make_memfd("stoker-inheritance", 0);
  write_all(keep(file.get()), bytes, "the inheritance");

  std::vector<std::string> arguments = own_arguments(program);
  std::vector<std::string> variables = systemd_.variables();
  variables.push_back(formatted("{}={}", kInheritanceVariable, file.get()));
  for (char** variable = environ; *variable != nullptr; ++variable) variables.emplace_back(*variable);

  log_info("moving to {}", program);
  BackgroundLogging::flush();
  hold_signals(true);
  for (const int fd : kept) ::fcntl(fd, F_SETFD, 0);
  const Finally undo([&kept] {
    for (const int fd : kept) ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    hold_signals(false);
  });
  ::execve(program.c_str(), pointers_to(arguments).data(), pointers_to(variables).data());
  fail_errno("cannot run {}", program);
}

void Succession::take_over(const Inheritance& inheritance) {
  hold_signals(false);
  supervisor_.listener_inherited = inheritance["listener_inherited"];
  std::vector<const Sandbox*> sandboxes;
  for (const Json& saved : inheritance["workers"]) {
    const std::shared_ptr<Worker> worker = supervisor_.worker(saved.at("name"));
    worker->inherit(saved, take_fd);
    std::ranges::copy(worker->sandboxes(), std::back_inserter(sandboxes));
  }
  Sandbox::reap_all_but(sandboxes);  // the helpers, which end as their sockets have closed
  inherit(supervisor_.host(), inheritance["host"], take_fd);

  for (const Json& each : inheritance["connections"]) {
    HttpServer::Handler handler;
    if (each.contains("handler")) {
      handler = [this, worker = supervisor_.worker(each["handler"].at("worker")), saved = each["handler"],
                 begun = each.at("begun").get<bool>()](Exchange& exchange) {
        if (begun) exchange.begin_again();
        return front_door_.resume(worker, saved, exchange);
      };
    }
    server_.resume(take_fd(each.at("fd")), each.at("unread"), each.at("unsent"), std::move(handler));
  }

  Json report = inheritance["report"];
  report["program"] = fs::read_symlink("/proc/self/exe");
  report["version"] = version();
  control_.answer(inheritance.take("command"), report);
  log_info("this is Stoker {}, with the workers of the supervisor before it", version());
}

}  // namespace stoker

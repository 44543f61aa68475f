// Lets a test drive a Driver. Each line of input starts a call, and each call prints one line when it ends:
//
//   TAG gpus | TAG free UUID | TAG find|checkpoint|restore|hazards|hazards-of-ranks TIMEOUT_MS PID... | TAG cancel
//   TAG ok RESULT | TAG error MESSAGE

#include <unistd.h>

#include <iostream>
#include <iterator>
#include <map>
#include <sstream>

#include "base/error.h"
#include "supervisor/async/job.h"
#include "supervisor/async/loop.h"
#include "supervisor/driver/driver.h"
#include "supervisor/driver/hazards.h"

namespace stoker {
namespace {

Task<std::string> describe_gpus(Driver& driver) {
  const std::vector<Gpu> gpus = co_await driver.gpus();
  std::string text = driver.why_no_gpus() + "|" + driver.why_no_checkpoint();
  for (const Gpu& gpu : gpus) {
    text += formatted("|{},{},{},{},{}", gpu.index, gpu.uuid, gpu.name, gpu.total_bytes, gpu.driver_version);
  }
  co_return text;
}

Task<std::string> perform(Driver& driver, std::string verb, std::istream& arguments) {
  if (verb == "gpus") co_return co_await describe_gpus(driver);
  std::string first;
  arguments >> first;
  if (verb == "free") co_return std::to_string(co_await driver.free_bytes(first));

  const std::chrono::milliseconds timeout(std::stoi(first));
  const std::vector<pid_t> pids{std::istream_iterator<pid_t>(arguments), {}};
  std::string result;
  if (verb == "checkpoint") co_await driver.checkpoint(pids, timeout);
  if (verb == "restore") co_await driver.restore(pids, timeout);
  if (verb.starts_with("hazards")) result = co_await find_checkpoint_hazard(pids, verb == "hazards-of-ranks");
  if (verb == "find") {
    const std::vector<pid_t> found = co_await driver.cuda_processes(pids, timeout);
    for (const pid_t pid : found) result += formatted("{} ", pid);
  }
  co_return result;
}

Task<> answer(Driver& driver, std::string tag, std::string verb, std::istringstream arguments) {
  try {
    const std::string result = co_await perform(driver, verb, arguments);
    std::cout << tag << " ok " << result << '\n';
  } catch (const Error& error) {
    std::cout << tag << " error " << error.what() << '\n';
  }
}

Task<> serve() {
  Driver driver;
  std::map<std::string, Job> calls;
  std::string line;
  while (true) {
    co_await readable(STDIN_FILENO);
    char letter = 0;
    if (::read(STDIN_FILENO, &letter, 1) != 1) co_return;
    line += letter;
    if (letter != '\n') continue;
    std::istringstream words(std::exchange(line, {}));
    std::string tag;
    std::string verb;
    words >> tag >> verb;
    calls[tag] = verb == "cancel" ? Job() : Job(answer(driver, tag, verb, std::move(words)));
  }
}

}  // namespace
}  // namespace stoker

int main() {
  std::cout << std::unitbuf;
  stoker::EventLoop loop;
  loop.run(stoker::serve());
}

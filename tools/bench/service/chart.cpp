#include "tools/bench/service/chart.h"

#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/install.h"
#include "base/text.h"
#include "supervisor/async/loop.h"
#include "supervisor/process/run_program.h"

namespace stoker::bench {
namespace {

ProgramResult run_python(const std::string& first, const std::string& second) {
  EventLoop loop;
  return loop.run(run_program({"python3", first, second}, after(std::chrono::minutes(2))));
}

// Of a traceback, the last line names the cause.
std::string_view last_error_of(const ProgramResult& result) {
  const std::string_view errors = trim(result.errors);
  return errors.substr(errors.rfind('\n') + 1);
}

}  // namespace

void require_plotting() {
  try {
    const ProgramResult result = run_python("-c", "import matplotlib");
    if (!result.status.ok()) fail("{}", last_error_of(result));
  } catch (const Error& error) {
    fail_input("--svg needs a python3 on PATH that has Matplotlib, as from `apt install python3-matplotlib`: {}",
               error.what());
  }
}

std::string draw_routes(const std::string& report, const std::string& source) {
  constexpr int kBadReport = 2;
  const UniqueFd file = make_memfd("report", 0);
  write_all(file.get(), report, source);
  const ProgramResult result = run_python(own_program("chart.py"), formatted("/proc/{}/fd/{}", ::getpid(), file.get()));
  if (result.status.ok()) return result.output;
  if (result.status.code == kBadReport) fail_input("{}: {}", source, last_error_of(result));
  fail("cannot draw the chart: python3 {}: {}", result.status.describe(), last_error_of(result));
}

}  // namespace stoker::bench

// stoker-bench, which `stoker bench recovery` and `stoker bench serve` run.

#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/text.h"
#include "supervisor/process/procfs.h"
#include "tools/bench/service/chart.h"
#include "tools/bench/service/session.h"

namespace stoker::bench {
namespace {

enum ExitCode : uint8_t { kDone = 0, kFailed = 1, kBadUsage = 2 };

constexpr int kMostTokens = 1 << 24;
constexpr int kMostStreams = 100'000;

CLI::Option* add_count(CLI::App& command, const std::string& flag, int& count, const std::string& help, int least,
                       int most) {
  return command.add_option(flag, count, help)
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(least, most).description(""));
}

Load parse_load(const std::string& text) {
  std::vector<int> counts;
  for (const std::string_view part : split(text, ':'))
    counts.push_back(static_cast<int>(std::clamp<int64_t>(to_number(part).value_or(0), 0, kMostTokens)));
  if (counts.size() != 3 || counts[0] < 1 || counts[0] > kMostStreams || counts[1] < 1 || counts[2] < 2)
    fail_input("--loads: \"{}\" is not STREAMS:PROMPT_TOKENS:OUTPUT_TOKENS, with at least two tokens of output", text);
  return {counts[0], counts[1], counts[2]};
}

CLI::App& add_benchmark(CLI::App& app, const std::string& name, const std::string& help,
                        const std::vector<RowPlan>& plans, Options& options) {
  CLI::App& command = *app.add_subcommand(name, help)->fallthrough();
  command.add_option("MODEL", options.model, "A hub name or a folder");
  CLI::Option* file = command.add_option("-c,--config", options.config_file, "Take the worker from this file");
  command.add_option("--worker", options.worker, "Which of the file's workers")->needs(file);
  command.add_option("--plain-worker", options.plain_worker, "Another of the file's workers, to run without Stoker")
      ->needs(file);
  const auto take_loads = [&options](const std::vector<std::string>& texts) {
    options.loads.clear();
    std::ranges::transform(texts, std::back_inserter(options.loads), parse_load);
  };
  command
      .add_option_function<std::vector<std::string>>("--loads", take_loads,
                                                     "For the row `alone`: 1:1024:256,128:128:256")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--device", options.device, "auto, cpu or cuda:N");
  command.add_option("--quantize", options.quantize, "fp8, or none");
  command.add_option("--quantize-kv", options.quantize_kv, "The same for the KV cache");
  command.add_option("--tuning", options.tuning, "A file that `stoker tune` wrote");
  command.add_option("--decode-sms", options.decode_sms, "Multiprocessors of the GPU to keep for decoding");
  command.add_option("--max-step-tokens", options.max_step_tokens, "Tokens in a step; longer prompts go in chunks");
  command.add_option("--only", options.only, "These rows alone, each as ROW or ROW=RUNS")
      ->delimiter(',')
      ->allow_extra_args(false);
  add_count(command, "--runs", options.runs, "Runs of each row, in place of its default", 1, kMostStreams);
  command.add_option_function<std::string>(
      "--timeout", [&options](const std::string& text) { options.timeout = parse_duration(text); },
      "The longest that a start or a request may take; 2m by default");
  std::string rows = "Rows, with their default runs:";
  for (const RowPlan& plan : plans) rows += formatted("\n  {:<16} {:>2}  {}", plan.name, plan.runs, plan.title);
  command.footer(rows);
  return command;
}

void add_recovery_flags(CLI::App& command, Options& options) {
  command.add_option("--context", options.contexts, "Prompt tokens of the streams, such as 1k,32k")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(1, kMostTokens).description(""))
      ->capture_default_str();
  command.add_option("--ready", options.ready, "How a command after -- shows that it is ready, as for `stoker serve`")
      ->excludes("--config");
  CLI::Option* request = command.add_option("--request", options.request_path, "The path to ask a command for");
  command.add_option("--body", options.request_body, "POST this to it")->needs(request);
  command.add_option("--pointer", options.pointer, "The part of a JSON answer to compare, such as /choices/0/text");
  command.add_option_function<std::string>(
      "--to", [&options](const std::string& text) { options.migrate_to = parse_device(text); },
      "The other device of the row `migrate`; by default new regions on the same GPU, or cpu:1");
  CLI::Option* svg = command.add_option("--svg", options.svg_file, "Also draw the routes by phase, into this file");
  command.add_option("--from", options.saved_report, "Measure nothing, and draw this saved output of --json")
      ->needs(svg)
      ->excludes("MODEL", "--config", "--only");
}

void add_serve_flags(CLI::App& command, Options& options) {
  for (CLI::Option* count : {
           add_count(command, "--streams", options.streams, "Streams at once", 1, kMostStreams),
           add_count(command, "--prompt-tokens", options.prompt_tokens, "Tokens in each prompt", 1, kMostTokens),
           add_count(command, "--output-tokens", options.output_tokens, "Tokens in each answer", 2, kMostTokens),
           add_count(command, "--prefix-tokens", options.prefix_tokens, "For the row `prefix`", 128, kMostTokens),
           add_count(command, "--open-streams", options.open_streams, "For the row `open-streams`", 1, kMostStreams),
           add_count(command, "--long-prompt-tokens", options.long_prompt_tokens, "For the row `long-prompts`", 1,
                     kMostTokens),
       }) {
    count->capture_default_str();
  }
  const auto refuse = [](const std::string& /*file*/) {
    fail_input("--svg draws the routes of `stoker bench recovery`; the figures of `serve` have no phases to draw");
  };
  command.add_option_function<std::string>("--svg", refuse)->group("");
}

std::string for_a_shell(const std::string& word) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789%+,-./:=@_";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string::npos) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

// A slip in the name must not come to light only after minutes of measuring.
void require_writable(const fs::path& file) {
  const fs::path place = fs::exists(file) ? file : fs::absolute(file).parent_path() / ".";
  if (fs::is_directory(file)) fail_input("--svg: {} is a folder", file.string());
  if (::access(place.c_str(), W_OK) != 0) fail_input("--svg: cannot write {}: {}", file.string(), errno_text(errno));
}

// The file is written in place, as it may be /dev/stdout, and only once there is a picture.
void draw(const std::string& report, const std::string& source, const fs::path& file) {
  constexpr mode_t kByUmask = 0666;
  const std::string picture = draw_routes(report, source);
  write_all(open_file(file, O_WRONLY | O_CREAT | O_TRUNC, kByUmask).get(), picture, file.string());
}

int run(std::vector<std::string> arguments) {
  std::string command_line = "stoker bench";
  for (const std::string& word : arguments) command_line += " " + for_a_shell(word);
  Options options;
  const auto dashes = std::ranges::find(arguments, "--");
  if (dashes != arguments.end()) options.command.assign(dashes + 1, arguments.end());
  arguments.erase(dashes, arguments.end());
  std::ranges::reverse(arguments);  // as CLI11 wants them

  CLI::App app("Measure Stoker on this host, with supervisors of its own", "stoker bench");
  app.require_subcommand(1);
  for (const char* type : {"INT", "UINT"}) app.get_formatter()->label(type, "N");
  app.add_option("--state-dir", options.state_dir, "Where to make the scratch folder, which is removed afterwards");
  app.add_option("--snapshot-dir", options.snapshot_dir, "Where to make the one for snapshots, if elsewhere");
  app.add_flag("--json", options.json, "Report as JSON");
  CLI::App& recovery = add_benchmark(app, "recovery", "Time each way back after a kill", recovery_rows(), options);
  add_recovery_flags(recovery, options);
  add_serve_flags(add_benchmark(app, "serve", "Measure serving and sharing", serve_rows(), options), options);
  try {
    app.parse(arguments);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    const std::string benchmark = app.get_subcommands().empty() ? "" : " " + app.get_subcommands().front()->get_name();
    fail_input("{}; see `stoker bench{} --help`", error.what(), benchmark);
  }

  if (!options.svg_file.empty()) {
    require_writable(options.svg_file);
    require_plotting();
  }
  if (!options.saved_report.empty()) {
    draw(read_file(options.saved_report), options.saved_report, options.svg_file);
    return kDone;
  }

  Report report = run_session(options, recovery.parsed() ? recovery_rows() : serve_rows());
  report.command = command_line;
  write_all(STDOUT_FILENO, options.json ? as_json(report) : as_table(report), "the report");
  const bool whole = std::ranges::all_of(report.rows, [](const Row& row) { return row.failure.empty(); });
  try {
    if (!options.svg_file.empty()) draw(as_json(report), "the report", options.svg_file);
  } catch (const Error& error) {
    if (whole) throw;
    fail("{}", error.what());  // the rows that failed are the cause, and not the flags
  }
  return whole ? kDone : kFailed;
}

}  // namespace
}  // namespace stoker::bench

int main(int argc, char** argv) {
  using namespace stoker;
  try {
    return bench::run({argv + 1, argv + argc});
  } catch (const std::exception& failure) {
    static_cast<void>(std::fputs(formatted("stoker: {}\n", one_line(failure.what())).c_str(), stderr));
    const auto* error = dynamic_cast<const Error*>(&failure);
    return error != nullptr && error->kind() == Error::Kind::kBadInput ? bench::kBadUsage : bench::kFailed;
  }
}

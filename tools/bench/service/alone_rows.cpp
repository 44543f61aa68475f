#include "tools/bench/service/alone_rows.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "supervisor/http/client.h"
#include "tools/bench/service/bare.h"
#include "tools/bench/service/card.h"

namespace stoker::bench {
namespace {

constexpr int kComparedPrompts = 100;
constexpr int kComparedPromptTokens = 32;

std::string label_of(const Load& load) {
  return formatted("{} x {} in, {} out", load.streams, load.prompt_tokens, load.output_tokens);
}

// Output tokens a second. A lone stream's are counted from its first token, so that they are the speed of decoding.
Task<double> rate_under(Lab& lab, uint16_t port, Load load) {
  const std::vector<Ask> asks = lab.new_asks(load.streams, load.prompt_tokens, load.output_tokens);
  const Instant began = Clock::now();
  const std::vector<Answer> answers = co_await complete_all(port, asks, lab.long_deadline());
  if (load.streams == 1) co_return 1000.0 * (load.output_tokens - 1) / ms_since(answers.front().arrivals.at(0));
  co_return 1000.0 * load.streams* load.output_tokens / ms_since(began);
}

// The median rate under each load. A first run, which warms the server up, is not counted.
Task<std::vector<double>> measure_loads(Lab& lab, uint16_t port, std::string who, Row& row) {
  std::vector<double> medians;
  for (const Load& load : lab.options().loads) {
    co_await rate_under(lab, port, load);
    std::vector<double> rates;
    for (int run = 0; run < row.runs; ++run) {
      const double rate = co_await rate_under(lab, port, load);
      row.add(formatted("{}: {}", label_of(load), who), kTokensPerSecond, rates.emplace_back(rate));
    }
    medians.push_back(median(rates));
  }
  co_return medians;
}

// Two programs round differently, so near ties go either way. With another model, hardly any token would be equal.
void compare_first_tokens(const std::vector<Answer>& ours, const std::vector<Answer>& theirs, Row& row) {
  constexpr double kLeastPercent = 20;
  if (theirs.front().tokens.empty())
    return log_warning("the other server gives no token ids, so they are not compared");
  double equal = 0;
  for (size_t i = 0; i < ours.size(); ++i) equal += ours[i].tokens == theirs[i].tokens ? 1 : 0;
  const double percent = 100 * equal / static_cast<double>(ours.size());
  row.add("equal first tokens", {"%", true}, percent);
  if (percent < kLeastPercent) row.mark_failed("the two servers answer differently; is it the same model?");
}

Task<> measure_alone(Lab& lab, Row& row) {
  const Subject& plain = lab.plain_subject();
  const bool same_program = plain.name == lab.subject().name;
  if (!same_program) row.title = "a start without Stoker, of " + one_line(plain.name);  // nothing warms its caches
  const Server& server = *co_await lab.settled_server();  // which also warms the program's caches
  const bool compares = !same_program && lab.subject().model;
  const std::vector<Ask> compared = lab.new_asks(compares ? kComparedPrompts : 0, kComparedPromptTokens, 1);
  const std::vector<Answer> our_answers = co_await complete_all(server.port(), compared, lab.long_deadline());
  std::vector<double> ours;
  if (lab.subject().streams()) ours = co_await measure_loads(lab, server.port(), "under Stoker", row);
  const Reply before = co_await probe(lab.subject(), server.port(), lab.long_deadline());
  co_await lab.end_server();

  BareCommand alone(lab, plain);
  const Instant began = Clock::now();
  co_await alone.start(false);
  row.add(kFirstToken, kMilliseconds, ms_since(began));
  const Reply reply = co_await alone.probe();
  if (same_program) require_same(reply, before);
  if (compares) {
    const std::vector<Answer> answers = co_await complete_all(alone.port(), compared, lab.long_deadline());
    compare_first_tokens(our_answers, answers, row);
  }
  if (!ours.empty()) {
    const std::vector<double> theirs = co_await measure_loads(lab, alone.port(), "alone", row);
    for (size_t i = 0; i < ours.size(); ++i)
      row.add(label_of(lab.options().loads[i]) + ": Stoker over alone", {"times", true}, ours[i] / theirs[i]);
  }
  co_await alone.program().end();
}

Task<> post(const Lab& lab, uint16_t port, std::string path) {
  const HttpRequest request{.method = "POST", .path = path};
  const HttpResponse response = co_await send_request(port, request, lab.long_deadline());
  if (response.status != 200) fail("POST {} got the status {}: {:.300}", path, response.status, response.body);
}

}  // namespace

RowPlan alone_row() { return {"alone", "a start with warm caches, without Stoker", 3, Needs::kCommand, measure_alone}; }

// Level 1 keeps the weights in pinned RAM, as a baseline does, and is the faster of the two to wake from.
Task<> measure_own_sleep(Lab& lab, Row& row) {
  co_await lab.end_server();
  Subject subject = lab.subject();
  subject.worker.command->argv.emplace_back("--enable-sleep-mode");
  subject.worker.command->env["VLLM_SERVER_DEV_MODE"] = "1";
  BareCommand vllm(lab, std::move(subject));
  co_await vllm.start(false);
  const Reply before = co_await vllm.probe();
  for (int run = 0; run < row.runs; ++run) {
    const Instant began = Clock::now();
    co_await post(lab, vllm.port(), "/sleep?level=1");
    row.add("sleep", kMilliseconds, ms_since(began));
    co_await wait_for_zeroing(lab);
    const Instant sent = Clock::now();
    co_await post(lab, vllm.port(), "/wake_up");
    const Reply reply = co_await vllm.probe();
    require_same(reply, before);
    row.add(kFirstToken, kMilliseconds, to_ms(reply.arrived - sent));
  }
  co_await vllm.program().end();
}

}  // namespace stoker::bench

#include "supervisor/runtimes/command/llama_journal.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "base/json.h"
#include "base/units.h"
#include "ipc/llama_protocol.h"
#include "supervisor/runtimes/command/port.h"

namespace stoker {
namespace {

constexpr uint32_t kMostSamplers = 1024;
constexpr size_t kLargestBodyToParse = 256 * kKiB;
constexpr int kNoChoice = -1;  // of the event with the usage

UniqueFd bind_for_draws(uint64_t name) {
  UniqueFd socket = bind_abstract(formatted(STOKER_DRAW_SOCKET "{:016x}", name));
  if (!socket) fail_errno("cannot make a socket for the tokens of llama-server");
  return socket;
}

bool mentions(std::string_view body, std::string_view quoted) {
  return ::memmem(body.data(), body.size(), quoted.data(), quoted.size()) != nullptr;
}

// The client's own biases as llama-server's list of pairs, each after a comma.
std::string biases_in(std::string_view body) {
  std::string pairs;
  if (!mentions(body, R"("logit_bias")")) return pairs;
  const Json request = parse_json(body, "the request's body");
  if (!request.contains("logit_bias") || !request["logit_bias"].is_structured()) return pairs;
  const Json& biases = request["logit_bias"];
  for (const auto& [key, bias] : biases.items()) {
    char* end = nullptr;
    const int64_t id = std::strtol(key.c_str(), &end, 10);
    pairs += "," + to_text(biases.is_array() ? bias : Json::array({*end == '\0' ? Json(id) : Json(key), bias}));
  }
  return pairs;
}

// What must be the same when an event is generated again: not its log-probabilities, nor the random id of a tool call.
uint32_t essence_of(Json choice) {
  choice.erase("logprobs");
  if (const Json::json_pointer calls("/delta/tool_calls"); choice.contains(calls)) {
    for (Json& call : choice[calls]) call.erase("id");
  }
  return static_cast<uint32_t>(hash_text(to_text(choice)).low);
}

}  // namespace

DrawSocket::DrawSocket()
    : name_(random_u64()), socket_(bind_for_draws(name_)), watch_(socket_.get(), [this] { receive(); }) {
  watch_.want(true, false);
}

// With a draft model, llama-server may go back and draw again.
void DrawSocket::receive() {
  StokerDraw draw{};
  for (int most = 1024; most > 0 && ::recv(socket_.get(), &draw, sizeof draw, MSG_DONTWAIT) == sizeof draw; --most) {
    const auto listener = listeners.find(draw.key);
    if (listener == listeners.end() || draw.sampler >= kMostSamplers) continue;
    Draws& draws = *listener->second;
    draws.resize(std::max<size_t>(draws.size(), draw.sampler + 1));
    if (draw.position > draws[draw.sampler].size()) continue;
    draws[draw.sampler].resize(draw.position);
    draws[draw.sampler].push_back(draw.token);
  }
}

bool LlamaJournal::suits(std::string_view body) {
  constexpr std::array kUnsuited{R"("verbose":true)", R"("verbose": true)", R"("t_max_predict_ms")"};
  if (body.size() > kLargestBodyToParse && mentions(body, R"("logit_bias")")) return false;
  return std::ranges::none_of(kUnsuited, [body](std::string_view text) { return mentions(body, text); });
}

StreamJournal::Additions LlamaJournal::additions(std::string_view body) {
  socket_->receive();
  socket_->listeners.erase(std::exchange(key_, random_u64()));
  socket_->listeners[key_] = &draws_;
  for (auto& [index, choice] : choices_) choice.seen = 0;

  std::string pairs;
  const auto add_number = [&pairs](uint64_t number) {
    for (int shift = 0; shift < 64; shift += 8) pairs += formatted(",[{},0]", (number >> shift) & 0xff);
  };
  for (const uint64_t number : {kStokerDrawMark, socket_->name(), key_, uint64_t{draws_.size()}}) add_number(number);
  for (const std::vector<int32_t>& tokens : draws_) {
    add_number(tokens.size());
    for (const int32_t token : tokens) pairs += formatted(",[{},0]", token);
  }
  return {.members = formatted(R"(,"logit_bias":[{}{}])", pairs.substr(1), biases_in(body))};
}

void LlamaJournal::take(std::string_view event, std::string& out) {
  constexpr std::string_view kData = "data: ";
  if (!event.starts_with(kData) || (!can_continue() && !resumed())) {
    out += event;
    return;
  }
  const Json chunk = parse_json(event.substr(kData.size()), "an event of llama-server");
  const std::string id = chunk.value("id", "");
  if (id_.empty()) id_ = id;
  // The progress of a prompt is reported in steps that differ from run to run.
  if (!chunk.contains("prompt_progress")) {
    const Json said = chunk.value(Json::json_pointer("/choices/0"), Json::object());
    Choice& choice = choices_[said.value("index", kNoChoice)];
    if (const size_t at = choice.seen++; at < choice.hashes.size()) {
      if (choice.hashes[at] == essence_of(said)) return;
      give_up();
      fail("the successor's answer differs from what the client has");
    }
    choice.hashes.push_back(essence_of(said));
  } else if (resumed()) {
    return;
  }
  const size_t id_at = id.empty() ? std::string::npos : event.rfind(id);
  out += id_at == std::string::npos ? std::string(event) : std::string(event).replace(id_at, id.size(), id_);
}

size_t LlamaJournal::bytes() const {
  size_t items = 0;
  for (const std::vector<int32_t>& tokens : draws_) items += tokens.size();
  for (const auto& [index, choice] : choices_) items += choice.hashes.size();
  return items * sizeof(uint32_t);
}

// The hashes stay, since the present delivery may still be catching up.
void LlamaJournal::forget() {
  socket_->listeners.erase(key_);
  draws_ = {};
}

}  // namespace stoker

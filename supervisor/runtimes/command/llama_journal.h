#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/fd.h"
#include "supervisor/async/loop.h"
#include "supervisor/http/stream_journal.h"

namespace stoker {

// Where the library that Stoker preloads into llama-server reports each token that it draws.
class DrawSocket {
 public:
  using Draws = std::vector<std::vector<int32_t>>;  // of each of a request's samplers

  DrawSocket();
  DrawSocket(DrawSocket&&) = delete;

  uint64_t name() const { return name_; }
  // Takes in the reports that have arrived.
  void receive();

  std::map<uint64_t, Draws*> listeners;  // by the key that a delivery was given

 private:
  uint64_t name_;
  UniqueFd socket_;
  FdWatch watch_;
};

// llama-server cannot be given output, so the successor generates the whole answer again, and the events that the
// client has are compared and dropped. The library makes it draw the same tokens, though its arithmetic may round
// differently.
class LlamaJournal : public StreamJournal {
 public:
  explicit LlamaJournal(std::shared_ptr<DrawSocket> socket) : socket_(std::move(socket)) {}
  LlamaJournal(LlamaJournal&&) = delete;
  ~LlamaJournal() override { socket_->listeners.erase(key_); }

  // False for a request whose events would differ from one run to the next, or show what was added to it.
  static bool suits(std::string_view body);

 private:
  struct Choice {
    std::vector<uint32_t> hashes;  // of the events that the client has
    size_t seen = 0;               // in this delivery
  };

  Additions additions(std::string_view body) override;
  void take(std::string_view event, std::string& out) override;
  size_t bytes() const override;
  void forget() override;

  std::shared_ptr<DrawSocket> socket_;
  uint64_t key_ = 0;
  DrawSocket::Draws draws_;
  std::map<int, Choice> choices_;
  std::string id_;
};

}  // namespace stoker

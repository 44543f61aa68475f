#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/hash.h"
#include "base/json_fwd.h"
#include "config/config.h"
#include "supervisor/async/presence.h"
#include "supervisor/async/task.h"
#include "supervisor/http/body_budget.h"
#include "supervisor/http/bulk_turns.h"
#include "supervisor/http/message.h"
#include "supervisor/http/reader.h"
#include "supervisor/http/stream.h"

namespace stoker {

class Exchange;
class StreamJournal;

// What a server's connections share. It outlives them.
struct ServerContext {
  Limits limits;
  std::function<Task<>(Exchange&)> handler;
  BodyBudget bodies{limits.max_buffered_bytes};
  BulkTurns bulk_turns;
  // After changing one of these, notify each stream.
  bool closing = false;
  bool paused = false;  // no request is begun, except for health checks
};

// A body of up to this size takes no share of the BodyBudget, since every connection may read that far ahead.
inline constexpr uint64_t kSmallBodyBytes = Stream::kReadAheadBytes;

// One request and its response. It lives as long as its handler's task, on the loop's thread.
//
// The functions that send never wait and never call back, so code outside the handler may use them. What they send
// to a client that has gone is dropped; the handler is then destroyed from the top of the loop.
class Exchange {
 public:
  // `reader` has just read a head from `client`, or one that stand_in_head() gave.
  Exchange(Stream& client, MessageReader& reader, ServerContext& service, bool is_stand_in);
  Exchange(Exchange&&) = delete;

  const std::string& method() const { return reader_.head().method; }
  const std::string& target() const { return reader_.head().target; }  // the path and query, as sent
  std::string_view path() const;                                       // not decoded
  const Headers& headers() const { return reader_.head().headers; }
  std::optional<std::string_view> header(std::string_view name) const { return find_header(headers(), name); }
  std::string peer() const;  // the client's numeric address
  // Zero if there is no body, and nothing if it is chunked.
  std::optional<uint64_t> body_bytes() const;

  // The whole body, which stays in place and unchanged until read_body() or the proxy is called. It may have to wait
  // for its share of the BodyBudget. Throws an HttpError if the body is too large, too slow or malformed.
  Task<std::shared_ptr<const std::string>> peek_body();
  // The first kSmallBodyBytes or more of the body, however large that is. Valid until the next of these calls.
  Task<std::string_view> peek_start();
  // Like peek_body(), but takes it. Its share stays taken until release_body() or the response's beginning.
  Task<std::string> read_body();
  void release_body();
  // The same for a request that is sent again: a hash of its method, its target, and the size and both ends of what had
  // been peeked of its body at the first call. It is random if the body had not been looked at.
  Digest fingerprint();

  void respond(int status, std::string_view content_type, std::string_view body, const Headers& extra = {});
  // Responds with error_body().
  void refuse(int status, std::string_view message, std::string_view code = {}, const Headers& extra = {});
  // What the client is told of an exception. The text of an unforeseen one is logged, and the client gets its id.
  HttpError error_for(const std::exception& thrown) const;
  // Refuses the request, or ends its event stream with an error event. Any other response that has begun stays cut.
  void fail_with(const HttpError& error);

  // A streamed response. If the handler ends before end(), the client sees a broken connection, not a whole answer.
  void begin(int status, std::string_view content_type, const Headers& extra = {});
  void write(std::string_view bytes);
  void end();

  // Waits until the client has taken most of what was written. For handlers whose output has no bound.
  Task<> drained() { return client_.drained(); }

  bool begun() const { return status_ != 0; }
  bool body_begun() const { return body_begun_; }
  bool ended() const { return ended_; }
  // Also true once a stream's last event has been sent. The `openai` client hangs up then, without waiting for the end.
  bool answered() const;
  int status() const { return status_; }
  Instant begun_at() const { return begun_at_; }

  // Whether the connection can carry another request after this one.
  bool reusable() const { return ended_ && keep_alive_; }
  void close_afterwards() { last_of_connection_ = true; }

  // For a client that has stopped sending, which may have hung up or may be waiting with half of its socket closed.
  // It is sent the next bytes of the response ahead of time; one that has hung up resets the stream.
  void probe_client();

  // What the front door has found out about the request, for the proxy and the worker.
  struct Notes {
    bool from_trusted_proxy = false;       // then its forwarding headers are passed on
    std::vector<std::string> own_headers;  // the names, in lower case, of those that no program may see
    Headers cors_headers;                  // for a response that has none
  };
  Notes notes;
  Demand demand;
  // If this is set, the whole body must have been peeked at, and the proxy keeps it while the stream can be continued.
  std::shared_ptr<StreamJournal> journal;

  // Calls `keep` with the response's body when that has ended, unless it is empty, compressed or over `max_bytes`.
  void keep_response(size_t max_bytes, std::function<void(std::string body)> keep) {
    copy_ = {max_bytes, std::move(keep)};
  }
  void keep_no_response() { copy_.reset(); }

  // A handler that has read the body, and whose response another process could finish, sets this to describe its work.
  std::function<Json()> save_handler;
  // For that process: a head like this request's, and then begin_again() if the response had begun.
  std::string stand_in_head() const;
  void begin_again();
  // Whether the body is still arriving and nothing has acted on it, so another process could start over with replay().
  bool replayable() const { return collecting_ && !probed_; }
  std::string replay() const { return reader_.replay(*body_); }

 private:
  friend class Relay;

  struct Copy {
    size_t max_bytes = 0;
    std::function<void(std::string body)> keep;
    std::string body;
  };

  void plan_response(int status, std::optional<uint64_t> body_bytes);
  void queue_head(int status, const Headers& headers, std::optional<uint64_t> body_bytes);
  void queue_body(std::string_view bytes);
  void ask_for_body();
  Task<> read_more(Instant deadline);
  Task<> read_large_body(uint64_t most_bytes);

  Stream& client_;
  MessageReader& reader_;
  ServerContext& service_;

  // What has been read of the body, and not let go. A thread that scans it may outlive the exchange.
  std::shared_ptr<std::string> body_ = std::make_shared<std::string>();
  BodyBudget::Share share_;
  std::optional<Digest> fingerprint_;
  bool body_taken_ = false;  // some of it is no longer in `body_`
  bool collecting_ = false;  // inside peek_body() or peek_start()
  bool wants_continue_;      // the client waits for "100 Continue" before it sends the body
  std::optional<Copy> copy_;
  bool probed_;
  bool last_of_connection_ = false;
  int status_ = 0;
  Instant begun_at_;
  bool sends_body_ = false;
  bool body_begun_ = false;
  bool sends_events_ = false;  // as plain text of no set length, so that one more can be added
  bool chunked_ = false;
  bool keep_alive_ = false;
  bool ended_ = false;
};

}  // namespace stoker

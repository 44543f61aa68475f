#include "supervisor/http/proxy.h"

#include <random>

#include "supervisor/http/event_stream.h"
#include "supervisor/http/forwarding.h"
#include "tests/supervisor/http/peers.h"

namespace stoker {
namespace {

using Outcome = Forwarded::Outcome;
using Outcomes = std::vector<Outcome>;

constexpr std::string_view kGet = "GET /a HTTP/1.1\r\nHost: h\r\n\r\n";
constexpr std::string_view kOk = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok;";

class ProxyTest : public testing::Test {
 protected:
  // Tries `first`, and then `second` if the request can be sent again.
  Task<> handle(Exchange& exchange) {
    if (peeks) peeked = *co_await exchange.peek_body();
    exchange.notes = notes;
    Forwarding forwarding{"/inner" + exchange.target(), prefix, true, [this] { return died; }};
    Forwarded forwarded = co_await first->forward(exchange, forwarding);
    outcomes.push_back(forwarded.outcome);
    if (forwarded.outcome == Outcome::kUndelivered || forwarded.outcome == Outcome::kUnanswered) {
      forwarding.target = "/again";
      forwarded = co_await second.forward(exchange, forwarding);
      outcomes.push_back(forwarded.outcome);
    }
    if (forwarded.outcome != Outcome::kAnswered) throw HttpError(502, "gone", "worker_fault");
  }

  RawPeer open_websocket() {
    RawPeer program = arrive("GET /ws HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    program.read_head();
    program.send("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    client.read_head();
    return program;
  }

  // Sends a request and gives the program's end of it, with the head still to read.
  RawPeer arrive(std::string_view request) {
    client.send(request);
    return listener.accept();
  }

  EventLoop loop;
  RawListener listener;
  RawListener spare_listener;
  std::unique_ptr<Upstream> first = std::make_unique<Upstream>(listener.port());
  Upstream second{spare_listener.port()};
  bool peeks = false;
  Exchange::Notes notes;
  std::string prefix;
  bool died = false;
  std::optional<std::string> peeked;
  Outcomes outcomes;
  HttpServer server{listen_on({"127.0.0.1", 0}), {}, [this](Exchange& exchange) { return handle(exchange); }};
  RawPeer client{server.port()};
};

TEST_F(ProxyTest, PassesOnOnlyEndToEndHeaders) {
  RawPeer program = arrive(
      "POST /a?b HTTP/1.1\r\nHost: front\r\nConnection: X-Hop, Upgrade\r\nX-Hop: 1\r\nUpgrade: h2c\r\nTE: trailers\r\n"
      "X-Forwarded-For: 192.0.2.1\r\nX-Kept: a\r\nX-Kept: b\r\nContent-Length: 5\r\n\r\nbody;");
  EXPECT_EQ(program.read("body;"),
            "POST /inner/a?b HTTP/1.1\r\nHost: front\r\nX-Kept: a\r\nX-Kept: b\r\n"
            "X-Forwarded-For: 127.0.0.1\r\nX-Forwarded-Host: front\r\nX-Forwarded-Proto: http\r\n"
            "Content-Length: 5\r\n\r\nbody;");
  program.send(
      "HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\nHTTP/1.1 201 Created\r\nDate: then\r\nKeep-Alive: timeout=5\r\n"
      "Connection: close\r\nContent-Length: 3\r\n\r\nok;");
  EXPECT_EQ(client.read("ok;"), "HTTP/1.1 201 Created\r\nDate: then\r\nContent-Length: 3\r\n\r\nok;");
  EXPECT_EQ(program.read(), "");
  EXPECT_EQ(outcomes, Outcomes{Outcome::kAnswered});
}

TEST_F(ProxyTest, KeepsAConnectionUntilToldToCloseIt) {
  RawPeer program = arrive(kGet);
  const std::vector<std::pair<std::string_view, std::string_view>> bodiless{
      {"HEAD /a HTTP/1.1\r\nHost: h\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n"},
      {kGet, "HTTP/1.1 204 No Content\r\n\r\n"},
      {kGet, "HTTP/1.1 304 Not Modified\r\nContent-Length: 7\r\n\r\n"}};
  for (const auto& [next_request, response] : bodiless) {
    program.read_head();
    program.send(kOk);
    client.read("ok;");
    client.send(next_request);
    program.read_head();
    program.send(response);
    EXPECT_TRUE(client.read_head().starts_with(response.substr(0, response.find('\r'))));
    client.send(kGet);
  }
  program.read_head();
  program.send(kOk);
  client.read("ok;");
  first->close_connections();
  char byte = 0;
  EXPECT_EQ(::recv(program.stream().fd(), &byte, 1, MSG_DONTWAIT), 0) << "closed without a turn of the loop";
  EXPECT_EQ(outcomes, Outcomes(7, Outcome::kAnswered));
}

TEST_F(ProxyTest, DoesNotUseAConnectionThatTheProgramHasClosed) {
  for (int i = 0; i < 2; ++i) {
    RawPeer program = arrive(kGet);
    program.read_head();
    program.send(kOk);
    client.read("ok;");
  }
  EXPECT_EQ(outcomes, Outcomes(2, Outcome::kAnswered));
}

TEST_F(ProxyTest, StreamsAResponseThatEndsByClosing) {
  RawPeer program = arrive(kGet);
  program.read_head();
  program.send("HTTP/1.0 200 OK\r\n\r\nfirst");
  EXPECT_TRUE(client.read("first\r\n").ends_with("Transfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n"));
  program.send("last").close();
  EXPECT_EQ(client.read_head(), "4\r\nlast\r\n0\r\n\r\n");
}

TEST_F(ProxyTest, ARefusedConnectionLeavesTheRequestUndelivered) {
  listener.close();
  peeks = true;
  client.send("POST /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nbo\r\n3\r\ndy;\r\n0\r\n\r\n");
  RawPeer spare = spare_listener.accept();
  spare.read_head();
  EXPECT_EQ(spare.read_head(), "5\r\nbody;\r\n0\r\n\r\n");
  EXPECT_EQ(peeked, "body;");
  EXPECT_EQ(outcomes, Outcomes{Outcome::kUndelivered});
}

TEST_F(ProxyTest, ADeathInMidRequestLeavesTheBodyToSendAgain) {
  client.send("POST /a HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 10\r\n\r\n")
      .read("100 Continue\r\n\r\n");
  client.send("12345");
  listener.accept().read("12345");
  RawPeer spare = spare_listener.accept();
  client.send("6789;");
  EXPECT_TRUE(spare.read(";").ends_with("Content-Length: 10\r\n\r\n123456789;"));
  spare.send(kOk);
  EXPECT_TRUE(client.read("ok;").starts_with("HTTP/1.1 200"));
  EXPECT_EQ(outcomes, (Outcomes{Outcome::kUnanswered, Outcome::kAnswered}));
}

TEST_F(ProxyTest, ABodyThatWasTooLargeToKeepIsSpent) {
  arrive(formatted("POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: {}\r\n\r\n{};", 2 * kMiB + 1,
                   std::string(2 * kMiB, 'x')))
      .read(";");
  EXPECT_TRUE(client.read_head().starts_with("HTTP/1.1 502"));
  EXPECT_EQ(outcomes, Outcomes{Outcome::kSpent});
}

TEST_F(ProxyTest, ADeathInMidResponseReachesTheClientAsOne) {
  RawPeer program = arrive(kGet);
  program.read_head();
  program.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n").close();
  EXPECT_TRUE(client.read().ends_with("\r\n\r\n4\r\nhalf\r\n"));
  EXPECT_EQ(outcomes, Outcomes{Outcome::kCutShort});
}

TEST_F(ProxyTest, AnEarlyRefusalReachesAClientThatIsStillSending) {
  RawPeer program = arrive(
      formatted("POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: {}\r\n\r\n{}", kGiB, std::string(16 * kMiB, 'x')));
  program.read_head();
  program.send("HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\n\r\nno;").close();
  EXPECT_TRUE(client.read().ends_with("Connection: close\r\n\r\nno;"));
}

TEST_F(ProxyTest, AMalformedBodyIsTheClientsFault) {
  RawPeer program = arrive("POST /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n");
  program.read_head();
  EXPECT_TRUE(client.send("zz\r\n").read().starts_with("HTTP/1.1 400"));
  EXPECT_EQ(program.read(), "");
}

TEST_F(ProxyTest, AHangUpReachesTheProgram) {
  RawPeer program = arrive(kGet);
  program.read_head();
  client.close();
  EXPECT_EQ(program.read(), "");
}

TEST_F(ProxyTest, ARequestOutlivesItsUpstream) {
  RawPeer program = arrive(kGet);
  program.read_head();
  first.reset();
  EXPECT_TRUE(spare_listener.accept().read_head().starts_with("GET /again "));
  EXPECT_EQ(outcomes, Outcomes{Outcome::kUnanswered});
}

TEST_F(ProxyTest, AWebSocketBecomesATunnel) {
  RawPeer program = arrive(
      "GET /ws HTTP/1.1\r\nHost: h\r\nConnection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Key: "
      "k\r\n\r\n");
  EXPECT_TRUE(program.read_head().ends_with("Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"));
  program.send(
      "HTTP/1.1 101 Switching Protocols\r\nDate: now\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x81hello;");
  EXPECT_EQ(client.read_head(),
            "HTTP/1.1 101 Switching Protocols\r\nDate: now\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n");
  EXPECT_EQ(client.read(";"), "\x81hello;");
  const std::string last_words(8 * kMiB, '\x82');
  client.send(last_words);
  Task<> leave = [](Stream& stream) -> Task<> {
    co_await stream.drained(0);
    stream.end_output();
  }(client.stream());
  leave.start();
  EXPECT_TRUE(program.read() == last_words);
  EXPECT_EQ(client.read(), "");
}

TEST_F(ProxyTest, AWebSocketThatStokerEndsGetsCloseFramesBetweenItsOwn) {
  RawPeer program = open_websocket();
  const std::string long_frame = std::string("\x82\x7e\x01\x00", 4) + std::string(255, '\x88') + ";";
  client.send("\x81\x81maskx");
  EXPECT_EQ(program.send(long_frame).read("x"), "\x81\x81maskx");
  EXPECT_EQ(client.read(";"), long_frame);
  first->close_connections();
  EXPECT_EQ(client.read(), "\x88\x02\x03\xe9");
  EXPECT_EQ(program.read(), std::string("\x88\x82\0\0\0\0\x03\xe9", 8));
}

TEST_F(ProxyTest, AWebSocketWhoseProgramVanishesGetsACloseFrameUnlessOneCannotFollow) {
  for (const auto& [last, added] : {std::pair<std::string, std::string>{"\x81\x01x", "\x88\x02\x03\xf3"},
                                    {"\x81\x05half", ""},
                                    {"\x88\x02\x03\xe8", ""}}) {
    client = RawPeer(server.port());
    open_websocket().send(last).close();
    EXPECT_EQ(client.read(), last + added);
  }
}

TEST_F(ProxyTest, OnlyATrustedProxyDescribesTheClient) {
  constexpr std::string_view kRequest =
      "GET /a HTTP/1.1\r\nHost: h\r\nX-Forwarded-For: 192.0.2.1\r\nX_Forwarded_For: 192.0.2.2\r\nX-Real-IP: "
      "192.0.2.3\r\n"
      "Forwarded: for=192.0.2.4\r\nX-Forwarded-Proto: https\r\nX-Forwarded-Prefix: /outer/\r\nX-Api-Key: k\r\n\r\n";
  prefix = "/p";
  notes.own_headers = {"x-api-key"};
  RawPeer program = arrive(kRequest);
  EXPECT_EQ(program.read_head(),
            "GET /inner/a HTTP/1.1\r\nHost: h\r\nX-Forwarded-For: 127.0.0.1\r\nX-Forwarded-Host: h\r\n"
            "X-Forwarded-Proto: http\r\nX-Forwarded-Prefix: /p\r\n\r\n");
  program.send(kOk);
  client.read("ok;");
  notes.from_trusted_proxy = true;
  client.send(kRequest);
  const std::string head = program.read_head();
  for (const char* line : {"For: 192.0.2.1, 127.0.0.1\r", "Proto: https\r", "Prefix: /outer/p\r", "IP: 192.0.2.3\r"})
    EXPECT_TRUE(has(head, line));
}

// An empty result stands for no change.
TEST(Location, APathOfTheProgramComesUnderItsPrefix) {
  const std::vector<std::pair<std::string_view, std::string_view>> cases{
      {"/login?next=/", "/p/login?next=/"},
      {"/", "/p/"},
      {"/page", "/p/page"},
      {"/p/login", ""},
      {"/p?x", ""},
      {"http://Front:1/items/", "http://Front:1/p/items/"},
      {"//front:1", "//front:1/p/"},
      {"http://127.0.0.1:9/items#a", "/p/items#a"},
      {"https://example.com/login", ""},
      {"//example.com/login", ""},
      {"next//page", ""},
      {"login?to=http://front:1/a", ""},
      {"../up", ""}};
  for (const auto& [given, wanted] : cases)
    EXPECT_EQ(location_for_client(given, "/p", "front:1", 9), wanted.empty() ? given : wanted);
}

TEST_F(ProxyTest, AnEventStreamThatIsCutEndsWithAnErrorEventAndNoHalfOfAnother) {
  died = true;
  const std::string events = "data: {\"a\":1}\n\ndata: {\"b\"";
  for (const char* framing : {"Transfer-Encoding: chunked\r\n\r\n100\r\n", "Connection: close\r\n\r\n"}) {
    RawPeer program = arrive(kGet);
    program.read_head();
    program.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n" + (framing + events)).close();
    MessageReader response(client.stream(), MessageReader::Kind::kResponse, kKiB);
    run(response.read_head(patience()));
    EXPECT_EQ(find_header(response.head().headers, "X-Accel-Buffering"), "no");
    std::string body;
    while (!response.done()) run(response.read_body(body, patience()));
    EXPECT_EQ(body, "data: {\"a\":1}\n\ndata: " + error_body(502, "gone", "worker_fault") + "\n\n");
  }
}

TEST(EventStream, WhereverItIsCutTheClientHasOnlyWholeEvents) {
  const std::string text = "data: {\"a\":1}\n\nevent: delta\ndata: {\"b\":2}\n\ndata: {\"c\":3}\r\n\r\n";
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    for (const size_t step : {1, 3, 100}) {
      EventStreamBuffer buffer;
      std::string sent;
      for (size_t at = 0; at < cut; at += step) {
        std::string piece = text.substr(at, std::min(step, cut - at));
        buffer.filter(piece);
        sent += piece;
      }
      EXPECT_EQ(sent + buffer.held(), text.substr(0, cut));
      sent += buffer.separator();
      std::erase(sent, '\r');
      sent.erase(sent.find_last_not_of('\n') + 1 + std::min<size_t>(2, sent.size()));
      EXPECT_TRUE(sent.empty() || sent.ends_with("}\n\n")) << sent;
    }
  }
}

TEST(EventStream, BareTokensAreNotHeldBack) {
  EventStreamBuffer buffer;
  for (const std::string token : {"Once", " upon", " a\ntime", "data"}) {
    std::string piece = token;
    buffer.filter(piece);
    EXPECT_EQ(piece, token);
  }
}

// Bytes that repeat at a prime period, so that a lost or doubled block shows.
class Pattern {
 public:
  Pattern() : bytes_(kPeriod, '\0') {
    std::ranges::generate(bytes_, std::minstd_rand(1));  // NOLINT(bugprone-random-generator-seed)
    bytes_ += bytes_;
  }
  std::string_view at(uint64_t offset, size_t size) const {
    return std::string_view(bytes_).substr(offset % kPeriod, size);
  }

 private:
  static constexpr size_t kPeriod = 1'000'003;
  std::string bytes_;
};

Task<> send_pattern(Stream& to, const Pattern& pattern, uint64_t& sent_bytes) {
  constexpr size_t kBlockBytes = 256 * kKiB;
  for (; sent_bytes < kGiB; sent_bytes += kBlockBytes) {
    to.queue(pattern.at(sent_bytes, kBlockBytes));
    to.flush();
    co_await to.drained(0);
  }
}

Task<> echo_body(Stream& program) {
  MessageReader request(program, MessageReader::Kind::kRequest, kKiB);
  co_await request.read_head(kNever);
  program.queue("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
  for (std::string piece; !request.done(); piece.clear()) {
    co_await request.read_body(piece, kNever);
    program.queue_chunk(piece);
    if (request.done()) program.queue_chunk({});
    program.flush();
    co_await program.drained(0);
  }
}

TEST_F(ProxyTest, AGibibyteGoesBothWaysWithLittleInFlight) {
  constexpr uint64_t kMostInFlight = 128 * kMiB;  // nearly all of it in the kernel's buffers of the four sockets
  const Pattern pattern;
  uint64_t sent_bytes = 0;
  RawPeer program = arrive(formatted("POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: {}\r\n\r\n", kGiB));
  const Job echoing(echo_body(program.stream()));
  const Job sending(send_pattern(client.stream(), pattern, sent_bytes));

  // While the client does not read, its sending must come to a stop.
  for (uint64_t before = 1; sent_bytes != before;) {
    before = sent_bytes;
    for (int turn = 0; turn < 1000; ++turn) run(sleep_for({}));
    ASSERT_LT(sent_bytes, kMostInFlight);
  }
  MessageReader response(client.stream(), MessageReader::Kind::kResponse, kKiB);
  run(response.read_head(patience()));
  uint64_t received_bytes = 0;
  for (std::string piece; !response.done(); piece.clear()) {
    run(response.read_body(piece, patience()));
    ASSERT_TRUE(piece == pattern.at(received_bytes, piece.size())) << "at " << received_bytes;
    received_bytes += piece.size();
    ASSERT_LT(sent_bytes, received_bytes + kMostInFlight);
  }
  EXPECT_EQ(received_bytes, kGiB);
}

}  // namespace
}  // namespace stoker

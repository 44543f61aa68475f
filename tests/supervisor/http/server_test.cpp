#include <fcntl.h>
#include <sys/resource.h>

#include <random>

#include "base/json.h"
#include "supervisor/http/client.h"
#include "tests/supervisor/http/peers.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;

class HttpServerTest : public testing::Test {
 protected:
  Task<> handle(Exchange& exchange) {
    if (exchange.path() == "/echo") {
      const std::string body = co_await exchange.read_body();
      exchange.respond(200, "text/plain", "<" + body + ">");
    } else if (exchange.path() == "/held") {
      const std::shared_ptr<Exchange> alive(&exchange, [](Exchange*) {});
      held = alive;
      exchange.begin(200, "text/event-stream");
      co_await release.wait();
    } else if (exchange.path() == "/flood") {
      const std::shared_ptr<Exchange> alive(&exchange, [](Exchange*) {});
      held = alive;
      exchange.begin(200, "text/plain");
      while (true) {
        exchange.write(std::string(kMiB, 'x'));
        co_await exchange.drained();
        co_await sleep_for({});
      }
    } else if (exchange.path() == "/later") {
      const std::shared_ptr<Exchange> alive(&exchange, [](Exchange*) {});
      held = alive;
      co_await exchange.peek_body();
      co_await release.wait();
      exchange.respond(201, "text/plain", "late;");
    } else if (exchange.path() == "/broken") {
      fail("cannot open /secret/path");
    } else if (exchange.path() == "/greedy") {
      throw std::bad_alloc();
    } else if (exchange.path() == "/bad") {
      fail_input("no \"such\" thing");
    } else if (exchange.path() == "/inject") {
      exchange.respond(200, "text/plain", "", {{"X-Name", "a\r\nSet-Cookie: b"}});
    } else if (exchange.path() != "/silent") {
      exchange.respond(200, "text/plain", exchange.method() + " " + exchange.target() + ";");
    }
  }

  RawPeer connect() const { return RawPeer(server.port()); }
  std::string ask(std::string_view request) const { return connect().send(request).read(); }
  RawPeer upload(uint64_t bytes, uint64_t sent_bytes, std::string_view path = "/later") const {
    RawPeer client = connect();
    client.send(formatted("POST {} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", path, bytes))
        .send(std::string(sent_bytes, 'x'));
    return client;
  }
  RawPeer hold(std::string_view path = "/held") {
    RawPeer client = connect();
    client.send(formatted("GET {} HTTP/1.1\r\nHost: h\r\n\r\n", path)).read_head();
    return client;
  }

  EventLoop loop;
  Condition release;
  std::weak_ptr<Exchange> held;  // expires with its handler
  HttpServer server{listen_on({"127.0.0.1", 0}), {}, [this](Exchange& exchange) { return handle(exchange); }};
};

TEST_F(HttpServerTest, AnswersPipelinedRequestsInOrderHoweverTheyAreCut) {
  const std::string requests =
      "POST /echo HTTP/1.1\r\nHost: h\r\nEmpty:\r\nContent-Length: 3\r\n\r\nabc"
      "POST /echo HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n2;x=y\r\nde\r\n1\r\nf\r\n0\r\nTrailer: "
      "1\r\n\r\n"
      "\r\nGET http://host:1/last?q=1 HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const size_t longest : {1, 2, 7, 40, 1000}) {
    RawPeer client = connect();
    for (size_t at = 0; at < requests.size();) {
      const size_t size = 1 + random() % longest;
      client.send(requests.substr(at, size));
      at += size;
      run(sleep_for({}));
    }
    EXPECT_TRUE(client.read(">").ends_with("Content-Length: 5\r\n\r\n<abc>"));
    EXPECT_TRUE(client.read(">").ends_with("\r\n\r\n<def>"));
    EXPECT_TRUE(client.read().ends_with("Connection: close\r\n\r\nGET /last?q=1;"));
  }
}

TEST_F(HttpServerTest, HeadGivesTheLengthWithoutTheBody) {
  EXPECT_TRUE(ask("HEAD /a HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
                  .ends_with("Content-Length: 8\r\nConnection: close\r\n\r\n"));
}

TEST_F(HttpServerTest, Http10KeepsAliveOnlyIfAskedAndIsNeverChunked) {
  EXPECT_TRUE(ask("GET /a HTTP/1.0\r\n\r\n").ends_with("GET /a;"));
  RawPeer client = connect();
  EXPECT_TRUE(
      has(client.send("GET /a HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").read("/a;"), "Connection: keep-alive"));
  EXPECT_TRUE(
      has(client.send("GET /held HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").read_head(), "Connection: close"));
  held.lock()->write("plain");
  held.lock()->end();
  release.notify_all();
  EXPECT_EQ(client.read(), "plain");
}

TEST_F(HttpServerTest, AsksForTheBodyOnlyIfItFits) {
  server.set_limits({.max_body_bytes = 4});
  RawPeer client = connect();
  client.send("POST /echo HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n");
  EXPECT_EQ(client.read_head(), "HTTP/1.1 100 Continue\r\n\r\n");
  EXPECT_TRUE(client.send("abcd").read(">").ends_with("<abcd>"));
  client.send("POST /echo HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n");
  EXPECT_TRUE(client.read().starts_with("HTTP/1.1 413 "));
}

TEST_F(HttpServerTest, AClientThatSendsAllBeforeItReadsStillSeesTheRefusal) {
  server.set_limits({.max_body_bytes = kKiB});
  RawPeer client = connect();
  client.send(formatted("POST /echo HTTP/1.1\r\nHost: h\r\nContent-Length: {}\r\n\r\n{}", 20 * kMiB,
                        std::string(20 * kMiB, 'x')));
  run(client.stream().drained(0));
  EXPECT_FALSE(client.stream().broken());
  EXPECT_TRUE(has(client.read(), "limits.max_body"));
}

TEST_F(HttpServerTest, RefusesInOpenAisShape) {
  server.set_limits({.max_body_bytes = 4, .max_header_bytes = 256, .read_timeout = 200ms});
  const std::vector<std::pair<std::string, int>> cases{
      {"\x16\x03\x01 not http", 400},
      {"GET /bad HTTP/1.0\r\n\r\n", 400},
      {"GET /a HTTP/1.1\r\n\r\n", 400},
      {"GET /a HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400},
      {std::string(1000, '\n'), 431},
      {"GET /broken HTTP/1.0\r\n\r\n", 500},
      {"GET /greedy HTTP/1.0\r\n\r\n", 503},
      {"POST /echo HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400},
      {"POST /echo HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400},
      {"POST /echo HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400},
      {"GET / HTTP/1.1\r\nHost: slo", 408},
      {"POST /echo HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\na", 408},
      {"POST /echo HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nabcde\r\n", 413},
      {"GET / HTTP/1.1\r\nHost: h\r\nLong: " + std::string(300, 'x'), 431},
      {"GET /" + std::string(300, 'x'), 431},
      {"GET /silent HTTP/1.0\r\n\r\n", 500},
      {"GET /inject HTTP/1.0\r\n\r\n", 500},
      {"POST /echo HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 501},
      {"GET / HTTP/2.0\r\n\r\n", 505}};
  for (const auto& [request, status] : cases) {
    const std::string response = ask(request);
    EXPECT_TRUE(response.starts_with(formatted("HTTP/1.1 {} ", status))) << request << response;
    const Json error = parse_json(response.substr(response.find("\r\n\r\n")), request).at("error");
    EXPECT_NE(error.at("message"), "");
    EXPECT_FALSE(has(response, "secret"));
    EXPECT_EQ(error.at("type"), status < 500 ? "invalid_request_error" : "server_error");
  }
}

TEST_F(HttpServerTest, StreamsFromOutsideTheHandlerAndGoesOnAfterwards) {
  RawPeer client = hold();
  held.lock()->write("one token");
  held.lock()->write("");
  EXPECT_EQ(client.read("token\r\n"), "9\r\none token\r\n");
  held.lock()->end();
  release.notify_all();
  EXPECT_EQ(client.read_head(), "0\r\n\r\n");
  EXPECT_TRUE(client.send("GET /next HTTP/1.1\r\nHost: h\r\n\r\n").read("/next;").starts_with("HTTP/1.1 200 OK"));
}

TEST_F(HttpServerTest, AStreamThatWasNotEndedDoesNotLookWhole) {
  RawPeer client = hold();
  release.notify_all();
  EXPECT_EQ(client.read(), "");
}

TEST_F(HttpServerTest, AHangUpDestroysTheHandlerButNotInsideWrite) {
  hold().close();
  for (int i = 0; i < 3; ++i) held.lock()->write("into the void");
  EXPECT_FALSE(held.expired());
  run_until([this] { return held.expired() && server.connection_count() == 0; });
}

TEST_F(HttpServerTest, AHangUpIsNoticedWhileNothingIsSent) {
  hold().close();
  EXPECT_NO_THROW(run_until([this] { return held.expired(); }));
}

TEST_F(HttpServerTest, DropsAClientThatHasStoppedReading) {
  server.set_limits({.write_timeout = 50ms});
  const RawPeer client = hold("/flood");
  EXPECT_NO_THROW(run_until([this] { return held.expired(); }));
}

TEST_F(HttpServerTest, ClosesAnIdleConnectionSilently) {
  server.set_limits({.idle_timeout = 10ms});
  EXPECT_TRUE(ask("GET /a HTTP/1.1\r\nHost: h\r\n\r\n").ends_with("GET /a;"));
}

TEST_F(HttpServerTest, TurnsAwayConnectionsOverTheLimit) {
  server.set_limits({.max_connections = 1});
  RawPeer first = hold();
  const std::string refusal = ask("GET /a HTTP/1.0\r\n\r\n");
  EXPECT_TRUE(refusal.starts_with("HTTP/1.1 503 Service Unavailable"));
  EXPECT_TRUE(has(refusal, "Retry-After"));
  EXPECT_TRUE(ask("GET /health/live HTTP/1.1\r\nHost: h\r\n\r\n").ends_with("close\r\n\r\nGET /health/live;"));
  first.close();
  run_until([this] { return server.connection_count() == 0; });
  EXPECT_TRUE(ask("GET /a HTTP/1.0\r\n\r\n").ends_with("GET /a;"));
}

TEST_F(HttpServerTest, AtTheLimitANewcomerReplacesAConnectionThatSendsNoRequest) {
  server.set_limits({.max_connections = 2});
  const RawPeer busy = hold();
  RawPeer slow = connect();
  slow.send("GET /a HT");
  run_until([this] { return server.connection_count() == 2; });
  run_until([this] {
    run(sleep_for(50ms));
    return ask("GET /a HTTP/1.0\r\n\r\n").ends_with("GET /a;");
  });
  EXPECT_EQ(slow.read(), "");
  EXPECT_FALSE(held.expired());
}

TEST_F(HttpServerTest, RefusesAFloodOfEmptyHeaders) {
  std::string request = "GET /a HTTP/1.0\r\n";
  for (int i = 0; i < 300; ++i) request += "a:\r\n";
  EXPECT_TRUE(ask(request + "\r\n").starts_with("HTTP/1.1 431 "));
}

TEST_F(HttpServerTest, AnswersAClientThatHasClosedItsHalfAndNoticesOneThatHasGone) {
  RawPeer waiting = connect();
  waiting.send("GET /later HTTP/1.1\r\nHost: h\r\n\r\n").stream().end_output();
  EXPECT_EQ(waiting.read(" "), "HTTP/1.1 ");
  release.notify_all();
  const std::string rest = waiting.read();
  EXPECT_TRUE(rest.starts_with("201 Created\r\n") && rest.ends_with("\r\n\r\nlate;")) << rest;

  RawPeer streamed = hold();
  streamed.stream().end_output();
  EXPECT_EQ(streamed.read("0"), "0");
  held.lock()->write("token");
  held.lock()->end();
  release.notify_all();
  EXPECT_EQ(streamed.read(), "5\r\ntoken\r\n0\r\n\r\n");

  RawPeer leaving = upload(0, 0);
  run_until([this] { return !held.expired(); });
  leaving.close();
  EXPECT_NO_THROW(run_until([this] { return held.expired(); }));
}

TEST_F(HttpServerTest, AnotherServerGoesOnWithTheStatusLineThatAHalfClosedClientHasBegunToGet) {
  RawPeer client = upload(0, 0);
  client.stream().end_output();
  EXPECT_EQ(client.read(" "), "HTTP/1.1 ");
  const std::string head = held.lock()->stand_in_head();
  FdPair sockets = make_socket_pair();
  server.resume(std::move(sockets.second), head, "",
                [](Exchange& exchange) -> Task<> { co_return exchange.respond(204, "", ""); });
  EXPECT_TRUE(RawPeer(std::move(sockets.first)).read().starts_with("204 No Content\r\n"));

  const std::string forged = "GET /a" + head.substr(head.find(" HTTP/"));
  EXPECT_TRUE(ask(forged).starts_with("HTTP/1.1 200 OK\r\n"));
}

TEST_F(HttpServerTest, LargeBodiesWaitForTheBudgetAndSmallerOnesPassThem) {
  server.set_limits({.max_buffered_bytes = 4 * kMiB});
  std::vector<RawPeer> large;
  large.reserve(8);
  for (int i = 0; i < 8; ++i) large.push_back(upload(kMiB, kMiB));
  run_until([this] { return server.bodies().waiting() == 5; });
  EXPECT_EQ(server.bodies().used_bytes(), 3 * kMiB);
  EXPECT_TRUE(upload(256 * kKiB, 256 * kKiB, "/echo").read().ends_with("xx>"));
  run_until([this] {
    release.notify_all();
    EXPECT_LE(server.bodies().used_bytes(), 3 * kMiB);
    return server.connection_count() == 0;
  });
  for (RawPeer& client : large) EXPECT_TRUE(client.read().ends_with("late;"));
  EXPECT_EQ(server.bodies().used_bytes(), 0);
}

TEST_F(HttpServerTest, AStalledUploadGivesWayToOneThatWaits) {
  server.set_limits({.read_timeout = 10min, .max_buffered_bytes = kMiB});
  RawPeer stalled = upload(kMiB, 1);
  run_until([this] { return server.bodies().used_bytes() == kMiB; });
  EXPECT_TRUE(upload(kMiB, kMiB, "/echo").read().ends_with("xx>"));
  EXPECT_TRUE(stalled.read().starts_with("HTTP/1.1 408 "));
}

TEST_F(HttpServerTest, ABodyThatGetsNoRoomInTimeIsToldToComeAgain) {
  server.set_limits({.max_buffered_bytes = kMiB});
  RawPeer holder = upload(kMiB, kMiB);
  run_until([this] { return server.bodies().used_bytes() == kMiB && server.unsaveable() == 1; });
  server.set_limits({.read_timeout = 200ms, .max_buffered_bytes = kMiB});
  const std::string refusal = upload(kMiB, 0).read();
  EXPECT_TRUE(refusal.starts_with("HTTP/1.1 503 ") && has(refusal, "Retry-After") && has(refusal, "max_buffered"));
}

TEST_F(HttpServerTest, AStreamIsNotBufferedWithoutEndForAClientThatReadsNothing) {
  const RawPeer client = hold();
  const std::string block(kMiB, 'x');
  for (int i = 0; i < 64; ++i) held.lock()->write(block);
  EXPECT_NO_THROW(run_until([this] { return held.expired(); }));
}

TEST_F(HttpServerTest, AnotherServerCanTakeOverARequestThatIsCutAtAnyByte) {
  for (const std::string_view request : {"POST /echo HTTP/1.0\r\nA: b\r\nContent-Length: 6\r\n\r\nabcdef",
                                         "POST /echo HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: "
                                         "chunked\r\n\r\n2;x=y\r\nab\r\n4\r\ncdef\r\n0\r\nT: 1\r\n\r\n"}) {
    for (size_t cut = 1; cut < request.size(); ++cut) {
      FdPair sockets = make_socket_pair();
      RawPeer client(std::move(sockets.first));
      client.send(request.substr(0, cut));
      {
        HttpServer before(listen_on({"127.0.0.1", 0}), {}, [this](Exchange& exchange) { return handle(exchange); });
        before.resume(std::move(sockets.second), "", "", nullptr);
        run_until([&] { return before.connection_count() == 1; });
        ASSERT_EQ(before.unsaveable(), 0);
        const HttpServer::Saved saved = before.save().at(0);
        server.resume(duplicate(saved.fd), saved.unread, saved.unsent, nullptr);
      }
      EXPECT_TRUE(has(client.send(request.substr(cut)).read(">"), "\r\n\r\n<abcdef>")) << "cut at " << cut;
    }
  }
}

TEST_F(HttpServerTest, RestsWhileThereAreNoDescriptors) {
  ask("GET /warm HTTP/1.0\r\n\r\n");
  run_until([this] { return server.connection_count() == 0; });
  rlimit before{};
  ::getrlimit(RLIMIT_NOFILE, &before);
  const rlimit one_more{static_cast<rlim_t>(open_file("/", O_RDONLY).get() + 1), before.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &one_more), 0);
  RawPeer client = connect();
  const std::clock_t start = std::clock();
  const bool answered = run(client.send("GET /a HTTP/1.0\r\n\r\n").stream().wait_for_input(after(300ms)));
  const std::clock_t busy = std::clock() - start;
  ::setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_FALSE(answered);
  EXPECT_LT(busy, CLOCKS_PER_SEC / 20);
  EXPECT_TRUE(client.read().ends_with("GET /a;"));
}

TEST_F(HttpServerTest, DrainingClosesTheIdleAndWaitsForTheBusy) {
  RawPeer idle = connect();
  idle.send("GET /a HTTP/1.1\r\nHost: h\r\n\r\n").read("/a;");
  RawPeer busy = hold();
  EXPECT_FALSE(run(server.drain(after(10ms))));
  EXPECT_EQ(idle.read(), "");
  EXPECT_TRUE(has(connect().send("GET /a HTTP/1.1\r\nHost: h\r\n\r\n").read(), "the server is shutting down"));
  server.stop_listening();
  EXPECT_THROW(connect(), Error);
  held.lock()->end();
  release.notify_all();
  EXPECT_TRUE(run(server.drain(patience())));
  EXPECT_EQ(busy.read(), "0\r\n\r\n");
}

TEST_F(HttpServerTest, APortInUseIsNamed) {
  try {
    listen_on({"localhost", server.port()});
    FAIL();
  } catch (const Error& error) {
    EXPECT_TRUE(has(error.what(), formatted("cannot listen on localhost:{}: the port is in use", server.port())));
  }
  EXPECT_TRUE(server.loopback_only());
}

TEST_F(HttpServerTest, ListensOnIpv6) {
  if (!fs::exists("/proc/net/if_inet6") || read_file("/proc/net/if_inet6").find(" lo\n") == std::string::npos) {
    GTEST_SKIP() << "this host has no ::1";
  }
  const std::vector<UniqueFd> sockets = listen_on({"::1", 0});
  EXPECT_EQ(local_address(sockets.at(0).get()).host, "::1");
  EXPECT_TRUE(is_loopback(sockets.at(0).get()));
}

TEST_F(HttpServerTest, TheClientGetsABodyWholeOrByPieces) {
  const HttpRequest request{"POST", "/echo", std::string(kMiB, 'x')};
  const HttpResponse whole = run(send_request(server.port(), request, patience()));
  EXPECT_EQ(whole.status, 200);
  EXPECT_EQ(find_header(whole.headers, "content-TYPE"), "text/plain");
  EXPECT_TRUE(whole.body == "<" + request.body + ">");

  std::string pieces;
  const OnBodyPiece collect = [&pieces](std::string_view bytes) { pieces += bytes; };
  EXPECT_EQ(run(send_request(server.port(), request, patience(), collect)).body, "");
  EXPECT_TRUE(pieces == whole.body);
  EXPECT_TRUE(has(run(send_request(server.port(), {"GET", "/bad"}, patience(), collect)).body, "thing"));
}

TEST_F(HttpServerTest, TheClientFailsAtItsDeadlineAndOnAPathThatWouldSplitTheRequest) {
  EXPECT_THROW(run(send_request(server.port(), {"GET", "/held"}, after(20ms))), Error);
  EXPECT_THROW(run(send_request(server.port(), {"GET", "/a HTTP/1.1\r\nX: /b"}, patience())), Error);
}

}  // namespace
}  // namespace stoker

// Bytes from a client, through a whole connection.

#include <sys/socket.h>

#include "supervisor/http/connection.h"

namespace stoker {
namespace {

Task<> echo(Exchange& exchange) {
  const std::string body = co_await exchange.read_body();
  exchange.respond(200, "text/plain", body, exchange.headers());
}

void serve(std::string_view bytes) {
  static EventLoop loop;
  FdPair sockets = make_socket_pair();
  write_all(sockets.first.get(), bytes, "the socket");
  ::shutdown(sockets.first.get(), SHUT_WR);
  // Nothing reads the responses, so the connection breaks at once if they fill the socket.
  Connection client{Stream(std::move(sockets.second), Duration::zero())};
  ServerContext service{{.max_body_bytes = 64, .max_header_bytes = 256}, echo};
  loop.run(serve_connection(client, service));
}

}  // namespace
}  // namespace stoker

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  constexpr size_t kFitsInASocket = 65536;
  if (size <= kFitsInASocket) stoker::serve({reinterpret_cast<const char*>(data), size});
  return 0;
}

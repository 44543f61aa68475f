#pragma once

#include <functional>

#include "supervisor/http/stream.h"

namespace stoker {

// When a WebSocket counts as idle. Pings and pongs do not count as messages.
struct TunnelIdleness {
  Duration after_answer = std::chrono::seconds(2);     // since the program's last message, or since it was opened
  Duration after_question = std::chrono::seconds(10);  // if the client spoke last, and may be waiting
  std::function<void(bool idle)> on_change;
  std::function<bool()> must_close;  // asked while it is idle, whenever the client's stream is notified
};

// Passes a WebSocket's frames both ways until one side has ended. If Stoker ends it, by aborting the program's stream
// or through `must_close`, both sides get a close frame with the code 1001. If the program vanishes, the client gets
// one with 1011.
Task<> run_tunnel(Stream& client, Stream& program, TunnelIdleness idleness);

}  // namespace stoker

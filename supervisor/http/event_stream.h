#pragma once

#include <string>
#include <string_view>

namespace stoker {

// Holds back the unfinished `data:` line at the end of a program's server-sent events. If the program dies, the client
// has then seen no half of a JSON text, and can read the error event that follows. Any other text passes at once,
// because many programs give this media type to a stream of bare tokens.
class EventStreamBuffer {
 public:
  // Takes the next piece, and leaves in it what may be sent now.
  void filter(std::string& piece);

  // What a stream that has ended well still owes the client.
  const std::string& held() const { return held_; }
  // What a stream that was cut needs before another event can begin.
  std::string_view separator() const;

 private:
  std::string held_;
  std::string last_sent_ = "\n\n";  // up to three bytes
};

}  // namespace stoker

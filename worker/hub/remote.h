#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/file.h"
#include "worker/hub/http.h"

namespace stoker::hub {

// The commit and the tag are hexadecimal, so they are safe as file names.
struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;
  uint64_t bytes = 0;

  // The tag of a large file is its SHA-256. That of a small one is Git's name for it, which is shorter.
  bool has_sha256() const { return etag.size() == 64; }
};

bool is_hash(std::string_view text);

// One model on the hub that the environment names.
class Remote {
 public:
  explicit Remote(std::string model);

  // Returns nothing if the hub has no such file, or no such model.
  std::optional<RemoteFile> find(const std::string& revision, const std::string& name);

  // Continues `partial` until it is the whole file, checked and on disk. After a failure it holds a start of the file
  // or nothing.
  void download(const RemoteFile& file, const fs::path& partial);

 private:
  void fetch_rest(const RemoteFile& file, const fs::path& partial);
  Response with_backoff(const std::function<Response()>& request) const;
  std::string url(const std::string& revision, const std::string& name) const;
  [[noreturn]] void fail_with(const Response& response, const std::string& name) const;

  std::string model_;
  std::string endpoint_;
  HttpClient http_;
};

}  // namespace stoker::hub

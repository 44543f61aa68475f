#include "worker/hub/remote.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "worker/hub/progress.h"
#include "worker/hub/settings.h"
#include "worker/hub/sha256.h"

namespace stoker::hub {
namespace {

constexpr int kMaxFruitlessAttempts = 3;
constexpr int kMaxBackoffs = 5;
constexpr unsigned kMaxWaitSeconds = 300;  // the hub counts requests in windows of this length

// A large file lies on another server, and the hub's redirect to it describes it under these names.
constexpr const char* kLinkedSize = "x-linked-size";
constexpr const char* kLinkedEtag = "x-linked-etag";

std::string unquote_etag(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  if (etag.size() >= 2 && etag.front() == '"' && etag.back() == '"') etag = etag.substr(1, etag.size() - 2);
  return std::string(etag);
}

bool is_busy(const Response& response) { return response.status == 429 || response.status >= 500; }

// What the server asks for, in the standard header or in the hub's own, or else twice as long as the last time.
unsigned seconds_to_wait(const Response& response, int earlier_waits) {
  std::string asked = response.header("retry-after");
  const std::string limit = response.header("ratelimit");
  if (const size_t at = limit.find(";t="); asked.empty() && response.status == 429 && at != std::string::npos) {
    asked = limit.substr(at + 3);
  }
  unsigned seconds = 1U << earlier_waits;
  std::from_chars(asked.data(), asked.data() + asked.size(), seconds);
  return std::min(seconds, kMaxWaitSeconds);
}

void check_space(const fs::path& partial, const RemoteFile& file, uint64_t done_bytes) {
  const uint64_t available = fs::space(partial).available;
  if (available >= file.bytes - done_bytes) return;
  fail("cannot download {}: it needs {} and {} has {} free; make room or set HF_HOME", file.name,
       format_bytes(file.bytes - done_bytes), partial.parent_path().string(), format_bytes(available));
}

}  // namespace

bool is_hash(std::string_view text) {
  constexpr size_t kMaxDigits = 128;
  return !text.empty() && text.size() <= kMaxDigits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

Remote::Remote(std::string model)
    : model_(std::move(model)), endpoint_(endpoint()), http_(token(), certificates_file()) {}

std::string Remote::url(const std::string& revision, const std::string& name) const {
  return formatted("{}/{}/resolve/{}/{}", endpoint_, model_, revision, http_.escape(name));
}

void Remote::fail_with(const Response& response, const std::string& name) const {
  if (!response.failure.empty())
    fail("cannot download {} of {} from {}: {}", name, model_, endpoint_, response.failure);
  if (response.status == 401 || response.status == 403) {
    if (response.header("x-error-code") == "GatedRepo") {
      fail_input("{0} is gated; accept its terms at {1}/{0} and set HF_TOKEN", model_, endpoint_);
    }
    fail_input("{} is not a folder, and {} has no such model that you may read (HTTP {}); check the name and HF_TOKEN",
               model_, endpoint_, response.status);
  }
  fail("cannot download {} of {} from {}: HTTP {}", name, model_, endpoint_, response.status);
}

Response Remote::with_backoff(const std::function<Response()>& request) const {
  for (int waits = 0;; ++waits) {
    Response response = request();
    if (!is_busy(response) || waits == kMaxBackoffs) return response;
    const unsigned seconds = seconds_to_wait(response, waits);
    log_info("{} answers HTTP {}; trying again in {} s", endpoint_, response.status, seconds);
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
  }
}

std::optional<RemoteFile> Remote::find(const std::string& revision, const std::string& name) {
  const Response response = with_backoff([&] { return http_.head(url(revision, name), kLinkedSize); });
  if (response.status == 404) return std::nullopt;
  if (!response.failure.empty() || response.status >= 400) fail_with(response, name);

  const auto linked_or = [&](const char* linked, const char* plain) {
    return response.header(response.headers.contains(linked) ? linked : plain);
  };
  RemoteFile file{name, response.header("x-repo-commit"), unquote_etag(linked_or(kLinkedEtag, "etag"))};
  const std::string size = linked_or(kLinkedSize, "content-length");
  const bool has_size = std::from_chars(size.data(), size.data() + size.size(), file.bytes).ec == std::errc();
  if (!is_hash(file.commit) || !is_hash(file.etag) || !has_size) {
    fail("{} gave no valid commit, ETag and size for {} of {}; check HF_ENDPOINT", endpoint_, name, model_);
  }
  return file;
}

// The first try may continue what a crash has damaged, so a wrong hash gets a second try from the start.
void Remote::download(const RemoteFile& file, const fs::path& partial) {
  if (!file.has_sha256()) fs::remove(partial);
  for (int tries = 0; tries < 2; ++tries) {
    fetch_rest(file, partial);
    if (!file.has_sha256() || sha256_of_file(partial) == file.etag) return;
    fs::remove(partial);
  }
  fail("{} of {} came from {} twice without the SHA-256 that the hub gives for it; check HF_ENDPOINT and any proxy",
       file.name, model_, endpoint_);
}

void Remote::fetch_rest(const RemoteFile& file, const fs::path& partial) {
  const UniqueFd out = open_file(partial, O_WRONLY | O_CREAT | O_APPEND, 0666);
  uint64_t done = size_of(out.get());
  const auto start_over = [&] {
    if (::ftruncate(out.get(), 0) != 0) fail_errno("cannot write {}", partial.string());
    done = 0;
  };
  const auto fail_size = [&] {
    start_over();
    fail("{} sent another size than the {} bytes that it gave for {} of {}", endpoint_, file.bytes, file.name, model_);
  };
  if (done > file.bytes) start_over();
  check_space(partial, file, done);

  Progress progress(file.name, file.bytes, done);
  const auto receive = [&](std::string_view bytes) {
    if (bytes.size() > file.bytes - done) fail_size();
    write_all(out.get(), bytes, partial.native());
    progress.update(done += bytes.size());
  };
  for (int fruitless = 0; done < file.bytes;) {
    const uint64_t offset = done;
    const Response response = with_backoff([&] { return http_.get(url(file.commit, file.name), offset, receive); });
    if (is_busy(response) || (done == offset && ++fruitless == kMaxFruitlessAttempts)) fail_with(response, file.name);
    if (offset > 0 && response.status == 200) {
      start_over();
    } else if (response.failure.empty() && response.status < 300 && done < file.bytes) {
      fail_size();
    }
  }
  if (::fsync(out.get()) != 0) fail_errno("cannot write {}", partial.string());
}

}  // namespace stoker::hub

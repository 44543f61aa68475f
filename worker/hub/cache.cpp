#include "worker/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "worker/hub/remote.h"
#include "worker/hub/settings.h"
#include "worker/model/config.h"
#include "worker/model/files.h"

namespace stoker::hub {
namespace {

constexpr const char* kBranch = "main";

// Takes the lock that huggingface_hub takes, whose file the last holder may have removed.
UniqueFd lock(const fs::path& path, const std::string& what) {
  while (true) {
    UniqueFd file = open_file(path, O_RDWR | O_CREAT, 0666);
    if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) log_info("waiting for another process to download {}", what);
      if (TEMP_FAILURE_RETRY(::flock(file.get(), LOCK_EX)) != 0) fail_errno("cannot lock {}", path.string());
    }
    struct stat status{};
    if (::fstat(file.get(), &status) != 0) fail_errno("cannot lock {}", path.string());
    if (status.st_nlink > 0) return file;
  }
}

std::optional<fs::path> complete_snapshot(const fs::path& repository) {
  const fs::path ref = repository / "refs" / kBranch;
  if (!fs::exists(ref)) return std::nullopt;
  const std::string commit(trim(read_file(ref)));
  const fs::path snapshot = repository / "snapshots" / commit;
  const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
  const bool complete = is_hash(commit) && has(kConfigFile) && has(kTokenizerFile) &&
                        (has(kWeightsFile) ||
                         (has(kShardIndexFile) && std::ranges::all_of(shard_names(snapshot / kShardIndexFile), has)));
  return complete ? std::optional(snapshot) : std::nullopt;
}

class Download {
 public:
  Download(const std::string& model, const fs::path& repository)
      : model_(model),
        remote_(model),
        repository_(repository),
        locks_(repository.parent_path() / ".locks" / repository.filename()) {}

  // The weights come last: nobody waits for those of a model that cannot run, and a snapshot that has them has the
  // optional files too.
  fs::path run() {
    const std::optional<RemoteFile> config = remote_.find(kBranch, kConfigFile);
    if (!config) fail_input("{} is not a folder, and {} has no such model with a {}", model_, endpoint(), kConfigFile);
    commit_ = config->commit;
    for (const fs::path& folder : {locks_, snapshot(), repository_ / "blobs", repository_ / "refs"}) {
      fs::create_directories(folder);
    }
    store(*config);
    parse_architecture(read_model_json(snapshot() / kConfigFile));
    require(kTokenizerFile);
    for (const char* name : kOptionalFiles) fetch(name);
    if (!fetch(kWeightsFile)) {
      if (!fetch(kShardIndexFile)) fail_input("{} has no weights as safetensors, the only format supported", model_);
      for (const std::string& shard : shard_names(snapshot() / kShardIndexFile)) require(shard);
    }
    write_file_atomically(repository_ / "refs" / kBranch, commit_, 0644);
    return snapshot();
  }

 private:
  fs::path snapshot() const { return repository_ / "snapshots" / commit_; }

  void require(const std::string& name) {
    if (!fetch(name)) fail_input("{} on {} lacks {}", model_, endpoint(), name);
  }

  bool fetch(const std::string& name) {
    if (fs::exists(snapshot() / name)) return true;
    const std::optional<RemoteFile> file = remote_.find(commit_, name);
    if (file) store(*file);
    return file.has_value();
  }

  void store(const RemoteFile& file) {
    const UniqueFd held = lock(locks_ / (file.etag + ".lock"), file.name);
    const fs::path link = snapshot() / file.name;
    if (fs::exists(link)) return;
    const fs::path blob = repository_ / "blobs" / file.etag;
    if (!fs::exists(blob)) {
      // Not huggingface_hub's own name: it writes chunks out of order, so its partial files cannot be continued.
      const fs::path partial = blob.string() + ".stoker.incomplete";
      remote_.download(file, partial);
      fs::rename(partial, blob);
    }
    fs::remove(link);  // it may lead to a blob that was deleted
    fs::create_symlink(blob.lexically_relative(snapshot()), link);
  }

  std::string model_;
  Remote remote_;
  fs::path repository_;
  fs::path locks_;
  std::string commit_;
};

}  // namespace

bool is_model_name(std::string_view text) {
  const auto is_part = [](std::string_view part) {
    const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
    return !part.empty() && part.front() != '.' && std::ranges::all_of(part, allowed);
  };
  const size_t slash = text.find('/');
  return slash != std::string_view::npos && is_part(text.substr(0, slash)) && is_part(text.substr(slash + 1));
}

fs::path cached_model(const std::string& name) {
  const fs::path cache = cache_folder();
  const fs::path repository = cache / ("models--" + std::string(name).replace(name.find('/'), 1, "--"));
  try {
    if (const std::optional<fs::path> snapshot = complete_snapshot(repository)) return *snapshot;
    if (is_offline()) {
      fail_input("{} is not a folder, {} holds no complete copy of it, and HF_HUB_OFFLINE forbids a download", name,
                 cache.string());
    }
    return Download(name, repository).run();
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {}: {}; set HF_HOME to a folder that you may write", error.path1().string(),
         error.code().message());
  }
}

}  // namespace stoker::hub

#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/json_fwd.h"
#include "supervisor/process/account.h"
#include "supervisor/process/launch.h"
#include "supervisor/process/procfs.h"

// What a snapshot says about itself. docs/reference/snapshots.md describes the file.

namespace stoker {

inline constexpr int kSnapshotFormat = 2;

// The region that holds the baseline of a program's slabs.
inline constexpr const char* kBaselineRegion = "stoker/baseline";

// Named values that must be equal for a snapshot to be used, such as "model", "settings", "driver" and "GPU". They are
// shown to users, so a secret goes in as its hash.
using Identity = std::map<std::string, std::string>;

// The name in an identity that says, as Launch::user does, whom the worker runs as.
inline constexpr const char* kUserName = "user";

// In an identity, an inherited variable is this sign and its name, with the hash of its value.
inline constexpr char kVariableSign = '$';

struct RegionSize {
  std::string name;
  uint64_t bytes = 0;
};

struct GpuShare {
  std::string uuid;
  uint64_t bytes = 0;
};

// What the supervisor knows of a worker, and wants back at a restore.
struct SnapshotInfo {
  std::string worker;
  Identity identity;
  std::string gpu_uuid;                   // empty on the CPU
  std::vector<std::string> visible_gpus;  // the UUIDs of all that its processes could see; empty if unknown
  std::vector<std::string> hidden_gpus;   // and of the others that the kernel exposed to them
  std::vector<RegionSize> regions;
  std::string canary;  // the answer; any bytes
  std::string tuning;  // any bytes
  Duration warm_up{};
  uint16_t port = 0;           // the TCP port that it listens on, if any
  bool uses_library = false;   // it waits for the worker library's Attach
  uint64_t gpu_bytes = 0;      // of GPU memory that a restore needs beyond the regions; 0 if unknown
  std::vector<GpuShare> gpus;  // only if it has several: each one's part of `gpu_bytes`. The first is `gpu_uuid`.
};

// A path outside the snapshot that it depends on.
struct FileStamp {
  // What about the path must stay as it was.
  enum class Kind : uint8_t {
    kContents,  // a file's bytes, or a folder's names
    kExists,    // that it is there, and for a folder its real path
    kMissing,   // that it is not there
    kLink,      // where it leads
    kModules,   // the names of the Python modules and packages in a folder
    kService,   // the socket or port of another program, whose answers cannot be compared
  };

  std::string path;
  uint64_t bytes = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;
  std::string checksum;  // 0.1.0 left it empty for a large file, which then goes by size and modification time
  uint64_t inode = 0;
  Kind kind = Kind::kContents;
  std::vector<std::string> ignored;  // patterns of a folder's entries that do not count
  static auto fields(auto& m) {
    return std::tie(m.path, m.bytes, m.modified_ns, m.changed_ns, m.checksum, m.inode, m.kind, m.ignored);
  }
};

inline constexpr std::array<std::string_view, 6> kStampKindNames{"contents", "exists",  "missing",
                                                                 "link",     "modules", "service"};

// A Python server has tens of thousands of stamps, so they are shared and never copied.
using Stamps = std::shared_ptr<const std::vector<FileStamp>>;
inline Stamps share(std::vector<FileStamp> stamps) {
  return std::make_shared<const std::vector<FileStamp>>(std::move(stamps));
}

// Parsing that many as JSON would take a second, so format 2 keeps them in this part.
inline constexpr std::string_view kStampsPart = "inputs.bin";
std::string encode_stamps(const std::vector<FileStamp>& stamps);
std::vector<FileStamp> decode_stamps(std::string bytes);  // throws an Error

struct ProcessRecord {
  pid_t pid = 0;  // inside the sandbox
  std::string name;
  bool uses_gpu = false;
};

// A file inside the snapshot.
struct Part {
  std::string name;
  uint64_t bytes = 0;
  std::string checksum;
};

struct HostFacts {
  std::string machine;  // "x86_64"
  std::vector<std::string> cpu_features;
  std::string kernel;
};

// An entry of the sandbox's /dev/shm. Hard links name the same part, and a folder or a symbolic link names none.
struct SharedFile {
  std::string path;  // relative
  uint32_t mode = 0;
  uint32_t user = 0;
  uint32_t group = 0;
  std::string part;
  std::string link;  // where a symbolic link leads
};

struct Manifest {
  int format = kSnapshotFormat;
  std::string id;  // 16 hexadecimal digits
  WallClock::time_point created;
  SnapshotInfo info;
  HostFacts host;
  std::string criu_version;
  Wiring wiring;
  std::vector<ProcessRecord> processes;  // the main one first
  Stamps files = share({});
  std::vector<SharedFile> shared_files;
  std::vector<Part> parts;
  Credentials credentials;             // of the main process
  std::vector<std::string> temporary;  // paths of which each copy has its own; see shared_files.h
  std::vector<FileLock> locks;         // on files that other processes can reach
};

// A region whose bytes came with a snapshot. They may come later than the snapshot, so the manifest does not list them.
struct SavedRegion {
  std::string name;
  std::string device;  // "cpu" or "cuda:N"
  uint64_t bytes = 0;
  bool writable = false;
};

bool is_snapshot_id(std::string_view text);
uint64_t image_bytes(const Manifest& manifest);
uint64_t region_bytes(const std::vector<SavedRegion>& regions);
// Whether each copy has its own file at that path.
bool is_private(const Manifest& manifest, std::string_view path);
bool has_region(const Manifest& manifest, std::string_view name);

// The file's text, which holds its own checksum.
std::string write_manifest(const Manifest& manifest);

class NewerFormat : public Error {
 public:
  explicit NewerFormat(const std::string& reason) : Error(reason, Kind::kBadInput) {}
};

// Throws a bad-input Error if the text is damaged, and NewerFormat if it is that.
Manifest parse_manifest(std::string_view text);

Json to_json(const Manifest& manifest);

// Like the manifest's. The list is refused unless it is that snapshot's, and names only regions that it has.
std::string write_region_list(const Manifest& manifest, const std::vector<SavedRegion>& regions);
std::vector<SavedRegion> parse_region_list(std::string_view text, const Manifest& manifest);

}  // namespace stoker

#include "supervisor/snapshot/manifest.h"

#include <algorithm>
#include <concepts>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "ipc/wire.h"

namespace stoker {
namespace {

using std::chrono::milliseconds;

constexpr uint64_t kMaxImageBytes = 1024 * 1024 * kGiB;
constexpr int64_t kMaxMilliseconds = std::chrono::floor<milliseconds>(Duration::max() / 2).count();

struct RegionList {
  std::string id;
  std::vector<SavedRegion> regions;
};

// Each of these lists a record's keys once, for the Writer and the Reader alike.

void keys(auto& io, RegionSize& region) { io("name", region.name)("bytes", region.bytes); }
void keys(auto& io, GpuShare& gpu) { io("uuid", gpu.uuid)("bytes", gpu.bytes); }
void keys(auto& io, Part& part) { io("name", part.name)("bytes", part.bytes)("checksum", part.checksum); }

void keys(auto& io, FileStamp& file) {
  io("path", file.path)("bytes", file.bytes)("modified_ns", file.modified_ns)("changed_ns", file.changed_ns);
  io("checksum", file.checksum)("inode", file.inode)("kind", file.kind)("ignored", file.ignored);
}

void keys(auto& io, FileLock& lock) {
  io("path", lock.path)("whole_file", lock.whole_file)("exclusive", lock.exclusive)("start", lock.start);
  io("bytes", lock.bytes);
}

void keys(auto& io, ProcessRecord& process) {
  io("pid", process.pid)("name", process.name)("uses_gpu", process.uses_gpu);
}

void keys(auto& io, SharedFile& file) {
  io("path", file.path)("mode", file.mode)("user", file.user)("group", file.group)("part", file.part)("link",
                                                                                                      file.link);
}

void keys(auto& io, SavedRegion& region) {
  io("name", region.name)("device", region.device)("bytes", region.bytes)("writable", region.writable);
}

void keys(auto& io, RegionList& list) { io("id", list.id)("regions", list.regions); }

void keys(auto& io, HostFacts& host) {
  io("machine", host.machine)("kernel", host.kernel)("cpu_features", host.cpu_features);
}

void keys(auto& io, Credentials& credentials) {
  io("user", credentials.user)("group", credentials.group)("groups", credentials.groups);
}

void keys(auto& io, Wiring& wiring) {
  io("channel_inodes", wiring.channel_inodes)("output_inode", wiring.output_inode);
  io("private_network", wiring.private_network);
}

void keys(auto& io, Manifest& manifest) {
  SnapshotInfo& info = manifest.info;
  io("format", manifest.format);
  io("id", manifest.id)("worker", info.worker)("created_ms", manifest.created)("identity", info.identity);
  io("gpu_uuid", info.gpu_uuid)("regions", info.regions)("canary", info.canary)("tuning", info.tuning);
  io("warm_up_ms", info.warm_up)("port", info.port)("host", manifest.host)("criu", manifest.criu_version);
  io("uses_library", info.uses_library)("gpu_bytes", info.gpu_bytes)("visible_gpus", info.visible_gpus);
  io("wiring", manifest.wiring)("processes", manifest.processes)("files", manifest.files);
  io("shared_files", manifest.shared_files)("parts", manifest.parts)("credentials", manifest.credentials);
  io("temporary", manifest.temporary)("locks", manifest.locks)("hidden_gpus", info.hidden_gpus)("gpus", info.gpus);
}

class Writer {
 public:
  template <typename T>
  Writer& operator()(const char* key, T& value) {
    object_[key] = write(value);
    return *this;
  }

  template <typename Record>
  static Json write(Record& record) {
    Writer writer;
    keys(writer, record);
    return std::move(writer.object_);
  }

 private:
  template <std::integral Number>
  static Json write(Number& value) {
    return value;
  }

  static Json write(FileStamp::Kind& kind) { return kStampKindNames.at(static_cast<size_t>(kind)); }

  static Json write(Duration& value) { return std::chrono::floor<milliseconds>(value).count(); }

  static Json write(WallClock::time_point& time) {
    return std::chrono::floor<milliseconds>(time.time_since_epoch()).count();
  }

  // A JSON string holds only UTF-8, so other text becomes a list of its bytes.
  static Json write(std::string& text) {
    try {
      Json string = text;
      std::ignore = string.dump();
      return string;
    } catch (const Json::type_error&) {
      return std::vector<uint8_t>(text.begin(), text.end());
    }
  }

  static Json write(Stamps& stamps) {
    std::vector<FileStamp> copy = *stamps;
    return write(copy);
  }

  static Json write(Identity& identity) {
    Writer writer;
    for (auto& [name, value] : identity) writer(name.c_str(), value);
    return std::move(writer.object_);
  }

  template <typename Item>
  static Json write(std::vector<Item>& items) {
    Json list = Json::array();
    for (Item& item : items) list.push_back(write(item));
    return list;
  }

  Json object_ = Json::object();
};

// A key that is absent keeps its default, so one can be added without a new format.
class Reader {
 public:
  Reader(const Json& object, const char* document) : object_(object), document_(document) {}

  template <typename T>
  Reader& operator()(const char* key, T& value) {
    key_ = key;
    const auto found = object_.find(key);
    if (found != object_.end()) read(*found, value);
    return *this;
  }

 private:
  void require(bool sound) const {
    if (!sound) fail_input("{} has no valid \"{}\"", document_, key_);
  }

  template <typename Record>
  void read(const Json& json, Record& record) const {
    require(json.is_object());
    Reader reader(json, document_);
    keys(reader, record);
  }

  template <std::integral Number>
  void read(const Json& json, Number& value) const {
    require(json.is_number_unsigned() ? std::in_range<Number>(json.get<uint64_t>())
                                      : json.is_number_integer() && std::in_range<Number>(json.get<int64_t>()));
    value = json.get<Number>();
  }

  void read(const Json& json, bool& value) const {
    require(json.is_boolean());
    value = json.get<bool>();
  }

  void read(const Json& json, FileStamp::Kind& kind) const {
    std::string name;
    read(json, name);
    const auto* found = std::ranges::find(kStampKindNames, name);
    require(found != kStampKindNames.end());
    kind = static_cast<FileStamp::Kind>(found - kStampKindNames.begin());
  }

  void read(const Json& json, Duration& value) const {
    int64_t count = 0;
    read(json, count);
    require(count >= 0 && count <= kMaxMilliseconds);
    value = milliseconds(count);
  }

  void read(const Json& json, WallClock::time_point& time) const {
    Duration since_epoch{};
    read(json, since_epoch);
    time = WallClock::time_point(since_epoch);
  }

  void read(const Json& json, std::string& text) const {
    if (json.is_string()) {
      text = json.get<std::string>();
      return;
    }
    std::vector<uint8_t> bytes;
    read(json, bytes);
    text.assign(bytes.begin(), bytes.end());
  }

  void read(const Json& json, Stamps& stamps) const {
    std::vector<FileStamp> all;
    read(json, all);
    stamps = share(std::move(all));
  }

  void read(const Json& json, Identity& identity) const {
    require(json.is_object());
    for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) read(value, identity[name]);
  }

  template <typename Item>
  void read(const Json& json, std::vector<Item>& items) const {
    require(json.is_array());
    for (const Json& item : json) read(item, items.emplace_back());
  }

  const Json& object_;
  const char* document_;
  const char* key_ = "";
};

bool is_part_name(std::string_view name) {
  constexpr size_t kMaxLength = 64;
  return !name.empty() && name.size() <= kMaxLength && name.front() != '.' &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._-") == std::string_view::npos;
}

bool stays_inside(const fs::path& path) {
  return !path.empty() && path.is_relative() && std::ranges::find(path, fs::path("..")) == path.end();
}

// Names in a manifest become paths, and a manifest may come from an archive.
void check_names_and_sizes(const Manifest& manifest) {
  if (!is_snapshot_id(manifest.id)) fail_input("its manifest has no valid \"id\"");
  if (manifest.processes.empty()) fail_input("its manifest names no process");
  std::set<std::string_view> names;
  uint64_t room = kMaxImageBytes;
  for (const Part& part : manifest.parts) {
    if (!is_part_name(part.name) || !names.insert(part.name).second || part.bytes > room) {
      fail_input("its manifest names the impossible part \"{}\"", part.name);
    }
    room -= part.bytes;
  }
  for (const SharedFile& file : manifest.shared_files) {
    if (!stays_inside(file.path) || !(file.part.empty() || names.contains(file.part))) {
      fail_input("its manifest names the impossible shared file \"{}\"", file.path);
    }
  }
}

std::string checksum_of(const Json& body) { return hash_text(to_text(body)).hex(); }

std::string text_with_checksum(Json json) {
  const std::string checksum = checksum_of(json);
  json["checksum"] = checksum;
  return to_text(json, 1) + '\n';
}

template <typename Record>
Record read_checked(Json json, const char* document) {
  std::string checksum;
  Reader reader(json, document);
  reader("checksum", checksum);
  if (json.is_object()) json.erase("checksum");
  if (checksum != checksum_of(json)) fail_input("{} does not match its checksum", document);
  Record record;
  keys(reader, record);
  return record;
}

bool is_device(std::string_view text) {
  constexpr std::string_view kGpu = "cuda:";
  constexpr size_t kMaxDigits = 4;
  if (!text.starts_with(kGpu)) return text == "cpu";
  text.remove_prefix(kGpu.size());
  return !text.empty() && text.size() <= kMaxDigits && text.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace

bool is_snapshot_id(std::string_view text) {
  return text.size() == 16 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

uint64_t image_bytes(const Manifest& manifest) {
  uint64_t bytes = 0;
  for (const Part& part : manifest.parts) bytes += part.bytes;
  return bytes;
}

uint64_t region_bytes(const std::vector<SavedRegion>& regions) {
  uint64_t bytes = 0;
  for (const SavedRegion& region : regions) bytes += region.bytes;
  return bytes;
}

// A folder in the host's /dev/shm stays visible to every copy.
bool is_private(const Manifest& manifest, std::string_view path) {
  constexpr std::string_view kShm = "/dev/shm/";
  const size_t slash = path.find('/', kShm.size());
  std::error_code missing;
  if (path.starts_with(kShm))
    return slash == std::string_view::npos || !fs::is_directory(path.substr(0, slash), missing);
  return std::ranges::any_of(manifest.temporary, [path](const std::string& own) { return has_path_prefix(path, own); });
}

bool has_region(const Manifest& manifest, std::string_view name) {
  return std::ranges::count(manifest.info.regions, name, &RegionSize::name) > 0;
}

Json to_json(const Manifest& manifest) {
  Manifest copy = manifest;
  return Writer::write(copy);
}

std::string encode_stamps(const std::vector<FileStamp>& stamps) {
  Frame frame;
  wire::Writer(frame).put(stamps);
  return std::move(frame.payload);
}

std::vector<FileStamp> decode_stamps(std::string bytes) {
  Frame frame{.payload = std::move(bytes)};
  std::vector<FileStamp> stamps;
  wire::Reader(frame).get(stamps);
  const auto is_unknown = [](const FileStamp& stamp) {
    return static_cast<size_t>(stamp.kind) >= kStampKindNames.size();
  };
  if (std::ranges::any_of(stamps, is_unknown)) fail_input("{} has an input of an unknown kind", kStampsPart);
  return stamps;
}

std::string write_manifest(const Manifest& manifest) {
  Manifest stored = manifest;
  if (std::ranges::count(manifest.parts, kStampsPart, &Part::name) > 0) stored.files = share({});
  return text_with_checksum(to_json(stored));
}

Manifest parse_manifest(std::string_view text) {
  constexpr const char* kDocument = "its manifest";
  Json json = parse_json(text, kDocument);
  int format = 0;
  Reader(json, kDocument)("format", format);
  if (format < 1) fail_input("its manifest has no valid \"format\"");
  if (format > kSnapshotFormat) {
    throw NewerFormat(
        formatted("it has format {}, and this Stoker knows only {}; use a newer one", format, kSnapshotFormat));
  }
  auto manifest = read_checked<Manifest>(std::move(json), kDocument);
  check_names_and_sizes(manifest);
  return manifest;
}

std::string write_region_list(const Manifest& manifest, const std::vector<SavedRegion>& regions) {
  RegionList list{manifest.id, regions};
  return text_with_checksum(Writer::write(list));
}

std::vector<SavedRegion> parse_region_list(std::string_view text, const Manifest& manifest) {
  constexpr const char* kDocument = "its list of regions";
  auto list = read_checked<RegionList>(parse_json(text, kDocument), kDocument);
  if (list.id != manifest.id) fail_input("its list of regions is that of snapshot {}", list.id);
  if (list.regions.empty()) fail_input("its list of regions is empty");
  std::set<std::string_view> unlisted;
  for (const RegionSize& region : manifest.info.regions) unlisted.insert(region.name);
  uint64_t room = kMaxImageBytes;
  for (const SavedRegion& region : list.regions) {
    if (unlisted.erase(region.name) == 0 || !is_device(region.device) || region.bytes > room) {
      fail_input("its list of regions names the impossible region \"{}\"", region.name);
    }
    room -= region.bytes;
  }
  return std::move(list.regions);
}

}  // namespace stoker

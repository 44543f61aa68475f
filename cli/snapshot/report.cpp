#include "cli/snapshot/report.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/hash.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/snapshot/inputs.h"
#include "supervisor/snapshot/memory.h"

namespace stoker::snapshot_cli {
namespace {

constexpr size_t kRestoresShown = 5;
constexpr size_t kReasonsShown = 10;
constexpr size_t kDigitsShown = 8;

std::string age_of(WallClock::time_point time) {
  return format_duration(std::max(WallClock::now() - time, Duration(std::chrono::seconds(1))));
}

std::map<std::string, uint64_t> bytes_by_kind(const Manifest& manifest) {
  std::set<std::string> shared;
  for (const SharedFile& file : manifest.shared_files) shared.insert(file.part);
  std::map<std::string, uint64_t> bytes;
  for (const Part& part : manifest.parts) {
    const bool is_memory = part.name == kMemoryPart || part.name.starts_with("pages-");
    bytes[is_memory ? "memory" : shared.contains(part.name) ? "shared files" : "process state"] += part.bytes;
  }
  return bytes;
}

std::string described(const ProcessRecord& process) {
  return process.name + (process.uses_gpu ? " (uses the GPU)" : "");
}

std::string described(const RegionSize& region, const Snapshot& snapshot) {
  const auto saved = std::ranges::find(snapshot.saved_regions, region.name, &SavedRegion::name);
  if (saved == snapshot.saved_regions.end()) return format_bytes(region.bytes);
  return formatted("{}, saved ({}, {})", format_bytes(saved->bytes), saved->device,
                   saved->writable ? "writable" : "read-only");
}

std::string fingerprint(const std::string& bytes) {
  return bytes.empty() ? "" : formatted("{} bytes, {}", bytes.size(), hash_text(bytes).hex().substr(0, kDigitsShown));
}

// What inspect shows and diff compares, as names and values.
std::vector<Row> facts(const Snapshot& snapshot) {
  const Manifest& manifest = snapshot.manifest;
  const SnapshotInfo& info = manifest.info;
  std::vector<Row> rows{{"worker", info.worker}};
  size_t variables = 0;
  for (const auto& [name, value] : info.identity) {
    if (name.starts_with(kVariableSign)) {
      ++variables;
    } else {
      rows.push_back({name, value});
    }
  }
  if (variables > 0) rows.push_back({"inherited variables", std::to_string(variables)});
  if (!info.gpu_uuid.empty() && info.gpus.empty()) rows.push_back({"GPU UUID", info.gpu_uuid});
  for (const GpuShare& gpu : info.gpus)
    rows.push_back({"GPU UUID", formatted("{}, {}", gpu.uuid, format_bytes(gpu.bytes))});
  if (info.visible_gpus.size() > 1) rows.push_back({"visible GPUs", join(info.visible_gpus, ", ")});
  if (info.gpu_bytes != 0) rows.push_back({"GPU memory", format_bytes(info.gpu_bytes) + " beyond the regions"});
  rows.push_back({"kernel", formatted("{} on {}", manifest.host.kernel, manifest.host.machine)});
  rows.push_back({"CRIU", manifest.criu_version});
  std::vector<std::string> processes;
  processes.reserve(manifest.processes.size());
  for (const ProcessRecord& process : manifest.processes) processes.push_back(described(process));
  rows.push_back({"processes", join(processes, ", ")});
  for (const auto& [kind, bytes] : bytes_by_kind(manifest)) rows.push_back({"size of " + kind, format_bytes(bytes)});
  if (!snapshot.saved_regions.empty()) {
    rows.push_back({"size of saved regions", format_bytes(region_bytes(snapshot.saved_regions))});
  }
  for (const RegionSize& region : info.regions) rows.push_back({"region " + region.name, described(region, snapshot)});
  rows.push_back({"warm-up saved", format_duration(info.warm_up)});
  return rows;
}

std::map<std::string, std::string> compared_facts(const Snapshot& snapshot) {
  const Manifest& manifest = snapshot.manifest;
  std::map<std::string, std::string> all;
  for (const Row& row : facts(snapshot)) all[row[0]] = row[1];
  for (const auto& [name, value] : manifest.info.identity) all[name] = value;
  all["canary"] = fingerprint(manifest.info.canary);
  all["tuning"] = fingerprint(manifest.info.tuning);
  for (const std::string& feature : manifest.host.cpu_features) all["CPU feature " + feature] = "present";
  for (const FileStamp& file : *manifest.files) {
    const WallClock::time_point modified{std::chrono::nanoseconds(std::max<int64_t>(file.modified_ns, 0))};
    if (file.kind != FileStamp::Kind::kContents) {
      all[formatted("{} {}", kStampKindNames.at(static_cast<size_t>(file.kind)), file.path)] =
          file.checksum.empty() ? "yes" : file.checksum.substr(0, kDigitsShown);
      continue;
    }
    all["file " + file.path] =
        formatted("{} bytes, {}", file.bytes,
                  file.checksum.empty() ? format_time(modified) : file.checksum.substr(0, kDigitsShown));
  }
  return all;
}

// The program's own files and folders are what people look for, among thousands of others.
void add_inputs(const Manifest& manifest, bool all, std::vector<Row>& rows) {
  constexpr std::array kNotes{"", " (exists)", " (missing)", " (link)", " (modules)", " (service)"};
  rows.push_back({"depends on", formatted("{} files", manifest.files->size())});
  size_t hidden = 0;
  for (const FileStamp& file : *manifest.files) {
    if (all || file.kind == FileStamp::Kind::kService ||
        (file.kind == FileStamp::Kind::kContents && !is_installed(file.path))) {
      rows.push_back({"", file.path + kNotes.at(static_cast<size_t>(file.kind))});
    } else {
      ++hidden;
    }
  }
  if (hidden > 0) rows.push_back({"", formatted("and {} more, which --all lists", hidden)});
}

void add_history(const std::vector<RestoreRecord>& history, std::vector<Row>& rows) {
  const auto failed = std::ranges::count_if(history, [](const RestoreRecord& record) { return !record.error.empty(); });
  rows.push_back({"restores", formatted("{}, of which {} failed", history.size(), failed)});
  for (const RestoreRecord& record : std::span(history).last(std::min(history.size(), kRestoresShown))) {
    rows.push_back({"", formatted("{}  {}", format_time(record.time),
                                  record.error.empty() ? format_duration(record.took) : record.error)});
  }
}

std::vector<std::string> reason_lines(const Assessed& assessed) {
  std::vector<std::string> lines;
  lines.reserve(assessed.reasons.size());
  for (const std::string& reason : assessed.reasons) lines.push_back("it " + reason);
  if (lines.size() > kReasonsShown) {
    lines[kReasonsShown - 1] = formatted("and {} more, which --json lists", lines.size() - kReasonsShown + 1);
    lines.resize(kReasonsShown);
  }
  return lines;
}

// Empty unless it needs regions that only the worker itself can fill.
std::string note_on_regions(const Snapshot& snapshot) {
  std::vector<std::string> lacking;
  for (const RegionSize& region : snapshot.manifest.info.regions) {
    if (std::ranges::count(snapshot.saved_regions, region.name, &SavedRegion::name) == 0)
      lacking.push_back(region.name);
  }
  if (lacking.empty() || reloads_its_regions(snapshot)) return {};
  if (lacking.front() == kBaselineRegion)
    return "its baseline has not been written yet, so no other supervisor can use it";
  return formatted("it lacks its regions ({}): a supervisor without them starts cold once; export --regions adds them",
                   join(lacking, ", "));
}

}  // namespace

bool reloads_its_regions(const Snapshot& snapshot) { return snapshot.manifest.info.identity.contains("engine"); }

std::string verdict(const Assessed& assessed) {
  const std::vector<std::string> reasons = reason_lines(assessed);
  const std::string note = note_on_regions(assessed.snapshot);
  return (reasons.empty() ? "this host can run it" : "this host cannot run it: " + join(reasons, "\n  ")) +
         (note.empty() ? "" : "\n" + one_line(note));
}

std::string table(const std::vector<Row>& rows) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], one_line(row[i]).size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = one_line(row[i]);
      text += i + 1 == row.size() ? cell + '\n' : cell + std::string(widths[i] - cell.size() + 2, ' ');
    }
  }
  return text;
}

Row list_heading() { return {"ID", "WORKER", "AGE", "SIZE", "STATE"}; }

Row list_row(const Assessed& assessed) {
  const Snapshot& snapshot = assessed.snapshot;
  const std::string why_not = assessed.why_not();
  const std::string& worker = snapshot.manifest.info.worker;
  return {snapshot.id, worker.empty() ? "-" : worker, age_of(snapshot.manifest.created), format_bytes(snapshot.bytes),
          why_not.empty() ? "usable" : why_not};
}

Json summary(const Assessed& assessed) {
  const Snapshot& snapshot = assessed.snapshot;
  const std::string why_not = assessed.why_not();
  Json json = Json::object();
  json["id"] = snapshot.id;
  json["worker"] = snapshot.manifest.info.worker;
  json["path"] = snapshot.path.string();
  json["bytes"] = snapshot.bytes;
  json["region_bytes"] = region_bytes(snapshot.saved_regions);
  json["created"] = format_time(snapshot.manifest.created);
  json["automatic"] = snapshot.origin == Origin::kAutomatic;
  json["usable"] = why_not.empty();
  json["reason"] = why_not;
  json["reasons"] = assessed.reasons;
  return json;
}

std::vector<Row> detail_rows(const Assessed& assessed, const std::vector<RestoreRecord>& history, bool all_inputs) {
  const Snapshot& snapshot = assessed.snapshot;
  const Manifest& manifest = snapshot.manifest;
  std::vector<Row> rows{{"id", snapshot.id},
                        {"path", snapshot.path},
                        {"created", formatted("{} ({} ago)", format_time(manifest.created), age_of(manifest.created))},
                        {"size", format_bytes(snapshot.bytes)}};
  if (snapshot.damage.empty()) {
    std::ranges::move(facts(snapshot), std::back_inserter(rows));
    add_inputs(manifest, all_inputs, rows);
  }
  add_history(history, rows);
  const std::vector<std::string> reasons = reason_lines(assessed);
  rows.push_back({"usable here", reasons.empty() ? "yes" : "no: " + reasons.front()});
  for (size_t i = 1; i < reasons.size(); ++i) rows.push_back({"", reasons[i]});
  if (const std::string note = note_on_regions(snapshot); !note.empty()) rows.push_back({"note", note});
  return rows;
}

Json details(const Assessed& assessed, const std::vector<RestoreRecord>& history) {
  Json json = summary(assessed);
  if (assessed.snapshot.damage.empty()) json.update(to_json(assessed.snapshot.manifest));
  json["saved_regions"] = Json::array();
  for (const SavedRegion& region : assessed.snapshot.saved_regions) {
    json["saved_regions"].push_back(
        {{"name", region.name}, {"device", region.device}, {"bytes", region.bytes}, {"writable", region.writable}});
  }
  json["restores"] = Json::array();
  for (const RestoreRecord& record : history) {
    Json& entry = json["restores"].emplace_back();
    entry["time"] = format_time(record.time);
    entry["ms"] = to_ms(record.took);
    entry["error"] = record.error;
  }
  return json;
}

std::vector<Row> differences(const Snapshot& first, const Snapshot& second) {
  std::map<std::string, std::pair<std::string, std::string>> both;
  for (const auto& [name, value] : compared_facts(first)) both[name].first = value;
  for (const auto& [name, value] : compared_facts(second)) both[name].second = value;
  std::vector<Row> rows;
  for (const auto& [name, values] : both) {
    if (values.first != values.second) rows.push_back({name, values.first, values.second});
  }
  return rows;
}

}  // namespace stoker::snapshot_cli

#include "cli/snapshot/snapshot_cli.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "base/background.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/snapshot/archive.h"
#include "cli/snapshot/criu_check.h"
#include "cli/snapshot/report.h"
#include "cli/snapshot/transfer.h"
#include "supervisor/async/loop.h"
#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/saved_regions.h"
#include "supervisor/snapshot/staleness.h"

namespace stoker::snapshot_cli {
namespace {

constexpr std::string_view kStandardStream = "-";

void print(std::string_view text) { write_all(STDOUT_FILENO, text, "standard output"); }

void print(const Options& options, const Json& json, std::string_view text) {
  print(options.json ? to_text(json, 2) + '\n' : text);
}

Json object_of(const char* key, Json value) {
  Json json = Json::object();
  json[key] = std::move(value);
  return json;
}

using Configured = std::optional<std::map<std::string, Identity>>;

Configured ask_for_config(const Options& options) {
  return options.configured_identities ? options.configured_identities() : std::nullopt;
}

// A snapshot may move to another device of the same kind, so the device's name is left to `host_identity`.
Assessed assess(const Options& options, Snapshot snapshot, const Configured& configured = {}) {
  const SnapshotInfo& info = snapshot.manifest.info;
  const bool is_unknown = configured && snapshot.damage.empty() && !configured->contains(info.worker);
  Identity identity = info.identity;
  if (configured && configured->contains(info.worker) && !configured->at(info.worker).empty()) {
    identity = configured->at(info.worker);
    if (info.identity.contains("device") && identity.contains("GPU") == info.identity.contains("GPU")) {
      identity["device"] = info.identity.at("device");
    }
  }
  if (options.host_identity && snapshot.damage.empty()) {
    for (const auto& [name, value] : options.host_identity(info)) {
      if (info.identity.contains(name) && identity[name] == info.identity.at(name)) identity[name] = value;
    }
  }
  std::vector<std::string> reasons = every_reason_why_stale(snapshot, identity);
  if (is_unknown) reasons.emplace_back("belongs to a worker that the running config lacks");
  return {std::move(snapshot), std::move(reasons)};
}

// Tries this host's CRIU and privileges.
Assessed with_criu(Assessed assessed) {
  static const std::string lack = [] {
    EventLoop loop;
    std::string reason = why_no_snapshots_now(loop);
    wait_for_background(kNever);
    return reason;
  }();
  if (!lack.empty()) assessed.reasons.push_back("needs CRIU and its privileges: " + lack);
  return assessed;
}

void warn(const std::string& text) { static_cast<void>(std::fputs(formatted("stoker: {}\n", text).c_str(), stderr)); }

std::vector<RegionHandle> regions_as_saved(const Snapshot& snapshot) {
  if (has_saved_regions(snapshot)) {
    ProgressLine progress("verifying regions");
    return open_saved_regions(snapshot, std::ref(progress));
  }
  if (has_region(snapshot.manifest, kBaselineRegion)) fail("its baseline has not been written yet");
  return {};
}

std::vector<RegionHandle> regions_as_they_are_now(const Options& options, const Snapshot& snapshot) {
  if (!snapshot.damage.empty()) return {};  // the export says so
  if (reloads_its_regions(snapshot)) {
    warn("--regions adds nothing: the built-in engine loads its weights from the model's files");
    return {};
  }
  if (snapshot.manifest.info.regions.empty()) {
    warn(formatted("--regions adds nothing: snapshot {} has no regions", snapshot.id));
    return {};
  }
  if (has_region(snapshot.manifest, kBaselineRegion)) return regions_as_saved(snapshot);
  try {
    if (!options.live_regions) fail("only a running supervisor has its regions");
    return options.live_regions(snapshot);
  } catch (const Error& error) {
    if (!has_saved_regions(snapshot)) throw;
    warn(formatted("exporting the regions that were saved with the snapshot: {}", error.what()));
  }
  return regions_as_saved(snapshot);
}

int report_removed(const Options& options, const std::vector<Snapshot>& removed, bool dry_run = false) {
  Json ids = Json::array();
  std::string text = removed.empty() ? "nothing to remove\n" : "";
  for (const Snapshot& snapshot : removed) {
    ids.push_back(snapshot.id);
    text += formatted("{} snapshot {} ({})\n", dry_run ? "would remove" : "removed", snapshot.id,
                      format_bytes(snapshot.bytes));
  }
  print(options, object_of(dry_run ? "would_remove" : "removed", std::move(ids)), text);
  return EXIT_SUCCESS;
}

}  // namespace

int list(const Options& options, const std::string& worker) {
  const SnapshotStore store(options.store);
  store.sweep();  // of what a killed import left
  Json snapshots = Json::array();
  std::vector<Row> rows{list_heading()};
  const Configured configured = ask_for_config(options);
  for (Snapshot& snapshot : store.list()) {
    if (!worker.empty() && snapshot.manifest.info.worker != worker) continue;
    Assessed assessed = assess(options, std::move(snapshot), configured);
    if (assessed.reasons.empty()) assessed = with_criu(std::move(assessed));
    snapshots.push_back(summary(assessed));
    rows.push_back(list_row(assessed));
  }
  const std::string whose = worker.empty() ? "" : " of " + one_line(worker);
  const std::string text =
      snapshots.empty() ? formatted("no snapshots{} in {}\n", whose, store.folder().string()) : table(rows);
  print(options, object_of("snapshots", std::move(snapshots)), text);
  return EXIT_SUCCESS;
}

int inspect(const Options& options, const std::string& id, bool all_inputs) {
  const SnapshotStore store(options.store);
  const Assessed assessed = with_criu(assess(options, store.find(id), ask_for_config(options)));
  const std::vector<RestoreRecord> history = store.history(assessed.snapshot);
  print(options, details(assessed, history), table(detail_rows(assessed, history, all_inputs)));
  return EXIT_SUCCESS;
}

int verify(const Options& options, const std::string& id) {
  Assessed assessed = assess(options, SnapshotStore(options.store).find(id));
  bool intact = true;
  try {
    ProgressLine progress("verifying");
    verify_snapshot(assessed.snapshot, std::ref(progress));
  } catch (const CorruptImage& error) {
    intact = false;
    if (assessed.snapshot.damage.empty())
      assessed.reasons.insert(assessed.reasons.begin(), formatted("is corrupt: {}", error.what()));
  }
  Json json = summary(assessed);
  json["intact"] = intact;
  const std::string caveat = assessed.reasons.empty() ? "" : ", but " + assessed.why_not();
  print(options, json,
        formatted("snapshot {} {}\n", assessed.snapshot.id, intact ? "is intact" + caveat : assessed.why_not()));
  return intact ? EXIT_SUCCESS : EXIT_FAILURE;
}

int diff(const Options& options, const std::string& first_id, const std::string& second_id) {
  const SnapshotStore store(options.store);
  const Snapshot first = store.find(first_id);
  const Snapshot second = store.find(second_id);
  for (const Snapshot* snapshot : {&first, &second}) {
    if (!snapshot->damage.empty()) fail("cannot compare snapshot {}: {}", snapshot->id, snapshot->damage);
  }
  Json list = Json::array();
  std::vector<Row> rows;
  for (const Row& row : differences(first, second)) {
    Json& entry = list.emplace_back();
    entry["what"] = row[0];
    entry["first"] = row[1];
    entry["second"] = row[2];
    rows.push_back(
        {formatted("{}: {} -> {}", row[0], row[1].empty() ? "none" : row[1], row[2].empty() ? "none" : row[2])});
  }
  print(options, object_of("differences", std::move(list)), rows.empty() ? "no differences\n" : table(rows));
  return EXIT_SUCCESS;
}

int remove(const Options& options, const std::string& id) {
  const SnapshotStore store(options.store);
  const Snapshot snapshot = store.find(id);
  store.remove(snapshot);
  return report_removed(options, {snapshot});
}

int prune(const Options& options, const Retention& rule, bool dry_run) {
  return report_removed(options, stoker::prune(SnapshotStore(options.store), rule, dry_run), dry_run);
}

int export_to(const Options& options, const std::string& id, const std::string& file, bool with_regions) {
  const Snapshot snapshot = SnapshotStore(options.store).find(id);
  const auto write = [&](int fd) {
    if (::isatty(fd) != 0) fail_input("will not write an archive to a terminal");
    try {
      const std::vector<RegionHandle> regions =
          with_regions ? regions_as_they_are_now(options, snapshot) : regions_as_saved(snapshot);
      ProgressLine progress("exporting");
      export_snapshot(snapshot, regions, fd, std::ref(progress));
    } catch (const Error& error) {
      fail("cannot export snapshot {}: {}", snapshot.id, error.what());
    }
  };
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));  // a reader that leaves is an error like any other
  if (file == kStandardStream) {
    write(STDOUT_FILENO);
    return EXIT_SUCCESS;
  }
  write_whole(file, write);
  Json json = object_of("id", snapshot.id);
  json["file"] = file;
  print(options, json, formatted("exported snapshot {} to {}\n", snapshot.id, one_line(file)));
  return EXIT_SUCCESS;
}

int import_from(const Options& options, const std::string& file) {
  const bool piped = file == kStandardStream;
  const UniqueFd input = piped ? duplicate(STDIN_FILENO) : open_file(file, O_RDONLY);
  if (::isatty(input.get()) != 0) fail_input("will not read an archive from a terminal");
  Snapshot snapshot;
  try {
    const EndsOnSignal guard(input.get());
    ProgressLine progress("importing");
    snapshot = import_snapshot(SnapshotStore(options.store), input.get(), std::ref(progress));
  } catch (const Error& error) {
    fail("cannot import {}: {}", piped ? "the archive" : one_line(file), one_line(error.what()));
  }
  const Assessed assessed = with_criu(assess(options, std::move(snapshot)));
  print(options, summary(assessed),
        formatted("imported snapshot {}{}; {}\n", assessed.snapshot.id,
                  has_saved_regions(assessed.snapshot) ? " with its regions" : "", verdict(assessed)));
  return EXIT_SUCCESS;
}

}  // namespace stoker::snapshot_cli

#include "supervisor/snapshot/store.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <random>

#include "supervisor/snapshot/checksum.h"
#include "supervisor/snapshot/dependencies.h"
#include "supervisor/snapshot/folders.h"
#include "supervisor/snapshot/retention.h"
#include "supervisor/snapshot/staleness.h"
#include "supervisor/snapshot/warm_up_lock.h"
#include "tests/supervisor/process/support.h"

namespace stoker {
namespace {

using namespace testing_support;

Manifest sample(const std::string& id = "00000000000000aa", const std::string& worker = "chat", Duration age = 0s) {
  return {.id = id,
          .created = WallClock::now() - age,
          .info = {.worker = worker, .identity = {{"driver", "580.159"}, {"model", "smol"}}, .regions = {{"kv", 4096}}},
          .host = this_host(),
          .processes = {{1000, "worker", true}}};
}

class StoreTest : public testing::Test {
 protected:
  Snapshot add(Manifest manifest, Origin origin = Origin::kUser) {
    Draft draft(store, 0);
    record_origin(draft.folder(), origin);
    write_file_atomically(draft.image() / "memory.bin", "pages");
    manifest.parts = describe_parts(draft.image());
    return draft.publish(write_manifest(manifest));
  }

  Snapshot depending_on(const fs::path& path) {
    Manifest manifest = sample();
    manifest.files = share(stamp_dependencies({path}, {}, WallClock::now() + 1s));
    return add(manifest);
  }

  static std::string ids(const std::vector<Snapshot>& snapshots) {
    std::string last_digits;
    for (const Snapshot& snapshot : snapshots) last_digits += snapshot.id.back();
    return last_digits;
  }

  TemporaryFolder folder;
  SnapshotStore store{folder / "store"};
};

TEST(Manifest, KeepsAnyBytes) {
  Manifest manifest = sample();
  manifest.info.canary = std::string("\xff\0\xc3", 3);
  manifest.info.tuning = "größe\n\"quoted\"";
  manifest.info.warm_up = 1500ms;
  manifest.info.visible_gpus = {"GPU-1", "GPU-0"};
  manifest.files = share({{"/opt/caf\xe9", 1, -2, 3, "sum"}});
  const Manifest read = parse_manifest(write_manifest(manifest));
  EXPECT_EQ(read.info.canary, manifest.info.canary);
  EXPECT_EQ(read.info.tuning, manifest.info.tuning);
  EXPECT_EQ(read.info.warm_up, 1500ms);
  EXPECT_EQ(read.info.visible_gpus, manifest.info.visible_gpus);
  EXPECT_EQ(read.files->at(0).path, manifest.files->at(0).path);
  EXPECT_EQ(write_manifest(read), write_manifest(manifest));
}

TEST(Manifest, NoChangedBitChangesWhatIsRead) {
  const std::string whole = write_manifest(sample());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = whole;
    text[random() % text.size()] ^= static_cast<char>(1 << random() % 8);
    const Error error = error_of([&] { EXPECT_EQ(write_manifest(parse_manifest(text)), whole); });
    EXPECT_TRUE(error.kind() == Error::Kind::kBadInput || mentions(error, "nothing was thrown")) << error.what();
  }
}

TEST(Manifest, RefusesNamesThatLeadElsewhere) {
  for (const char* name : {"../x", "/etc/x", "a/b", "..", ""}) {
    Manifest manifest = sample();
    manifest.parts = {{name}};
    EXPECT_ERROR(parse_manifest(write_manifest(manifest)), "impossible part");
  }
  for (const char* path : {"../x", "/etc/x", "a/../../b", ""}) {
    Manifest manifest = sample();
    manifest.shared_files = {{path}};
    EXPECT_ERROR(parse_manifest(write_manifest(manifest)), "impossible shared file");
  }
  EXPECT_ERROR(parse_manifest(write_manifest(sample("../../../../../x"))), "no valid \"id\"");
}

TEST_F(StoreTest, FindsByUniquePrefix) {
  EXPECT_TRUE(store.list().empty());
  add(sample("7f3a000000000001"));
  add(sample("7f3b000000000002"));
  EXPECT_EQ(store.find("7F3A").id, "7f3a000000000001");
  EXPECT_ERROR(store.find("7f3"), "2 snapshots begin with 7f3");
  EXPECT_ERROR(store.find("../store"), "there is no snapshot");
  EXPECT_ERROR(store.find(""), "cannot be empty");
}

TEST_F(StoreTest, IsOwnerOnlyAndRefusesWhatOthersCouldWrite) {
  const Snapshot snapshot = add(sample());
  for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
    EXPECT_EQ(entry.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << entry;
  }
  ::chmod(snapshot.path.c_str(), 0770);
  EXPECT_EQ(why_stale(store.find(snapshot.id)), "cannot be used: other users can write to " + snapshot.path.string());
  ::chmod(store.folder().c_str(), 0777);
  EXPECT_ERROR(store.list(), "other users can write to");
  EXPECT_ERROR(Draft(store, 0), "other users can write to");
}

TEST_F(StoreTest, DamagedAndNewerSnapshotsAreListedWithTheReason) {
  write_file_atomically(add(sample("0000000000000001")).path / "manifest.json", "{\"format\": 1, \"id\"");
  write_file_atomically(add(sample("0000000000000002")).path / "manifest.json", "{\"format\": 99}");
  fs::remove(add(sample("0000000000000003")).path / "manifest.json");
  fs::rename(add(sample()).path, store.folder() / "0000000000000004");
  EXPECT_TRUE(store.find("0000000000000001").damage.starts_with("its manifest is not valid JSON"));
  EXPECT_TRUE(store.find("0000000000000002").damage.starts_with("it has format 99"));
  EXPECT_EQ(store.find("0000000000000003").damage, "its manifest is missing");
  EXPECT_EQ(store.find("0000000000000004").damage, "its manifest is that of snapshot 00000000000000aa");
  EXPECT_EQ(prune(store, {}).size(), 3U);
  EXPECT_EQ(ids(store.list()), "2");
}

TEST_F(StoreTest, SweepTakesADeadWritersDraftAndLeavesALivingOnes) {
  const Draft living(store, 0);
  const fs::path dead = store.folder() / ".draft-dead";
  fs::create_directories(dead / "image");
  store.sweep();
  EXPECT_FALSE(fs::exists(dead));
  EXPECT_TRUE(fs::exists(living.image()));
  EXPECT_TRUE(store.list().empty());
}

TEST_F(StoreTest, TheLastReaderDeletesARemovedSnapshot) {
  const Snapshot snapshot = add(sample());
  std::optional<Lease> first(std::in_place, snapshot);
  std::optional<Lease> second(std::in_place, snapshot);
  store.remove(snapshot);
  EXPECT_TRUE(store.list().empty());
  first.reset();
  EXPECT_EQ(read_file(snapshot.path / "image/memory.bin"), "pages");
  second.reset();
  EXPECT_FALSE(fs::exists(snapshot.path));
}

TEST_F(StoreTest, OneAtATimeWarmsAWorkerUp) {
  const Identity identity = sample().info.identity;
  UniqueFd first = try_lock_warm_up(store, "chat", identity).value_or(UniqueFd());
  ASSERT_TRUE(first);
  EXPECT_FALSE(try_lock_warm_up(store, "chat", identity));
  EXPECT_TRUE(try_lock_warm_up(store, "embed", identity));
  for (int i = 0; i < 50; ++i) EXPECT_TRUE(try_lock_warm_up(store, "chat", {{"driver", std::to_string(i)}}));
  EXPECT_FALSE(try_lock_warm_up(store, "chat", identity));
  first.reset();
  EXPECT_TRUE(try_lock_warm_up(store, "chat", identity));
  EXPECT_EQ(std::ranges::distance(fs::directory_iterator(store.folder())), 1);
  EXPECT_TRUE(store.list().empty());
}

TEST_F(StoreTest, WhereNoLockCanBeHadEveryoneWarmsUp) {
  write_file_atomically(folder / "file", "");
  const std::optional<UniqueFd> lock = try_lock_warm_up(SnapshotStore(folder / "file/store"), "chat", {});
  EXPECT_TRUE(lock && !*lock);
}

TEST_F(StoreTest, PruneKeepsTheNewestUsableOfEachWorker) {
  store.set_aside(add(sample("0000000000000001", "chat", 1h)), "the canary failed");
  add(sample("0000000000000002", "chat", 2h));
  add(sample("0000000000000003", "chat", 3h));
  add(sample("0000000000000004", "chat", 50h));
  add(sample("0000000000000005", "embed", 60h));
  const auto going = [&](const Retention& rule) { return ids(expired(store.list(), rule, WallClock::now())); };
  EXPECT_EQ(going({.keep = 1}), "134");
  EXPECT_EQ(going({.keep = 2}), "14");
  EXPECT_EQ(going({.keep = 0, .older_than = 48h}), "45");
  EXPECT_EQ(going({.keep = 0, .worker = "embed"}), "5");
  prune(store, {.keep = 1});
  EXPECT_EQ(ids(store.list()), "25");
}

TEST_F(StoreTest, PruneKeepsOneForEachTypeOfGpu) {
  int age = 0;
  for (const char* gpu : {"H100", "H100", "H200", "H200"}) {
    ++age;
    Manifest manifest = sample(formatted("{:016}", age), "chat", age * 1h);
    manifest.info.identity["GPU"] = gpu;
    add(manifest);
  }
  EXPECT_EQ(ids(prune(store, {.keep = 1})), "24");
}

TEST_F(StoreTest, OnlyAutomaticSnapshotsAreSupersededByTwoVersionsOrTwoOfTheirOwn) {
  int count = 0;
  const auto going_after = [&](const char* settings, const char* code, Origin origin, const char* worker = "chat") {
    ++count;
    Manifest manifest = sample(formatted("{:016}", count), worker, 100h - count * 1h);
    manifest.info.identity["settings"] = settings;
    manifest.files = share({{.path = "/srv/app.py", .modified_ns = count, .checksum = code}});
    add(manifest, origin);
    return ids(superseded(store.list(), "chat"));
  };
  EXPECT_EQ(going_after("a", "x", Origin::kUser), "");
  EXPECT_EQ(going_after("a", "x", Origin::kAutomatic), "");
  EXPECT_EQ(going_after("b", "x", Origin::kAutomatic), "");
  EXPECT_EQ(going_after("b", "x", Origin::kAutomatic), "");
  EXPECT_EQ(going_after("c", "z", Origin::kAutomatic, "embed"), "");
  EXPECT_EQ(going_after("b", "x", Origin::kAutomatic), "3");
  EXPECT_EQ(going_after("b", "y", Origin::kAutomatic), "32");
}

TEST_F(StoreTest, ASnapshotIsPrunedOnlyWhenItsLastPinHasGone) {
  Snapshot first = add(sample("0000000000000001"));
  Snapshot second = first;
  store.pin(first);
  store.pin(second);
  first.pin.reset();
  EXPECT_EQ(ids(prune(store, {.keep = 0})), "");
  second.pin.reset();
  EXPECT_EQ(ids(prune(store, {.keep = 0}, true)), "1");
  EXPECT_EQ(ids(prune(store, {.keep = 0})), "1");
  EXPECT_FALSE(fs::exists(first.path));
}

TEST_F(StoreTest, HistoryIsBoundedAndKeepsTheLatest) {
  const Snapshot snapshot = add(sample());
  for (int i = 1; i <= 500; ++i)
    store.record_restore(snapshot, {WallClock::now(), i * 1ms, std::string(1000, 'e') + "\t\n"});
  const std::vector<RestoreRecord> history = store.history(snapshot);
  ASSERT_FALSE(history.empty());
  EXPECT_LT(history.size(), 300U);
  EXPECT_TRUE(history.back().error.starts_with(std::string(1000, 'e') + '\t'));
  EXPECT_EQ(history.back().took, 500ms);
  EXPECT_EQ(history.back().took - history.front().took, (history.size() - 1) * 1ms);
}

TEST_F(StoreTest, StalenessNamesTheFirstDifference) {
  Snapshot snapshot = add(sample());
  EXPECT_EQ(why_stale(snapshot, sample().info.identity), "");
  EXPECT_EQ(why_stale(snapshot, {{"driver", "595.71"}}), "was taken with driver 580.159, now it is 595.71");
  EXPECT_EQ(why_stale(snapshot, {{"driver", "580.159"}}), "was taken with model smol, now there is none");
  EXPECT_EQ(why_stale(snapshot, {{"driver", "580.159"}, {"model", "smol"}, {"GPU", "H100"}}),
            "was taken with no GPU, now it is H100");
  EXPECT_FALSE(snapshot.manifest.host.cpu_features.empty());
  snapshot.manifest.host.cpu_features.emplace_back("avx1024");
  EXPECT_EQ(why_stale(snapshot), "was taken on a CPU with avx1024, which this one lacks");
}

TEST_F(StoreTest, AFileIsStaleByItsContentsAndAFolderByItsNames) {
  const fs::path model = folder / "model";
  const fs::path config = model / "config.json";
  fs::create_directory(model);
  write_file_atomically(config, "one");
  const fs::file_time_type modified = fs::last_write_time(config);
  const Snapshot snapshot = depending_on(model);

  write_file_atomically(config, "one");
  fs::create_directory(model / "__pycache__");
  EXPECT_EQ(why_stale(snapshot), "");
  write_file_atomically(config, "two");
  fs::last_write_time(config, modified);
  EXPECT_EQ(why_stale(snapshot), formatted("depends on {}, which has changed", config.string()));
  write_file_atomically(model / "chat_template.jinja", "");
  EXPECT_EQ(why_stale(snapshot), formatted("depends on {}, which has changed", model.string()));
}

TEST_F(StoreTest, AVeryLargeFileGoesByItsContentsAndIsReadOnce) {
  const fs::path weights = folder / "weights";
  const auto download = [&](std::string_view start) {
    write_file_atomically(weights, start);
    fs::resize_file(weights, 300 * kMiB);
  };
  const auto bytes_read = [] { return to_number(value_after(read_proc(::getpid(), "io"), "rchar:")).value(); };
  download("one");
  const fs::file_time_type modified = fs::last_write_time(weights);
  Snapshot snapshot = depending_on(weights);
  download("one");
  EXPECT_EQ(why_stale(snapshot), "");
  const int64_t before = bytes_read();
  EXPECT_EQ(why_stale(snapshot), "");
  EXPECT_LT(bytes_read() - before, int64_t{kMiB});

  download("two");
  fs::last_write_time(weights, modified);
  EXPECT_TRUE(why_stale(snapshot).ends_with("has changed"));
  FileStamp file = snapshot.manifest.files->at(0);
  file.checksum.clear();  // as 0.1.0 wrote it
  file.inode = 0;
  snapshot.manifest.files = share({file});
  EXPECT_EQ(why_stale(snapshot), "");
}

}  // namespace
}  // namespace stoker

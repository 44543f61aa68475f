#include "cli/snapshot/archive.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <atomic>
#include <random>

#include "base/parallel.h"
#include "cli/snapshot/snapshot_cli.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/folders.h"
#include "supervisor/snapshot/retention.h"
#include "supervisor/snapshot/saved_regions.h"
#include "tests/supervisor/process/support.h"

namespace stoker {
namespace {

using namespace testing_support;

void unwatched(uint64_t /*done_bytes*/, uint64_t /*all_bytes*/) {}

RegionHandle region_of(const std::string& name, const std::string& device, bool writable, std::string_view bytes) {
  RegionHandle region{name, device, bytes.size(), writable, make_memfd("region", 0)};
  write_all(region.fd.get(), bytes, name);
  return region;
}

class ArchiveTest : public testing::Test {
 protected:
  ArchiveTest() {
    Draft draft(here, 0);
    write_file_atomically(draft.image() / "memory.bin", "pages");
    const Manifest manifest{.id = "00000000000000aa",
                            .info = {.worker = "app", .regions = {{"../weights", 7}, {"kv", 4096}}},
                            .processes = {{1000, "worker"}},
                            .parts = describe_parts(draft.image())};
    original = draft.publish(write_manifest(manifest));
    regions.push_back(region_of("../weights", "cuda:1", false, "weights"));
    regions.push_back(region_of("kv", "cpu", true, kv));
  }

  UniqueFd exported(const std::vector<RegionHandle>& included, const OnProgress& progress = unwatched) const {
    UniqueFd archive = make_memfd("archive", 0);
    export_snapshot(original, included, archive.get(), progress);
    return archive;
  }

  Snapshot import(const UniqueFd& archive) const {
    return import_snapshot(there, open_file(path_of(archive), O_RDONLY).get(), unwatched);
  }

  TemporaryFolder folder;
  SnapshotStore here{folder / "here"};
  SnapshotStore there{folder / "there"};
  Snapshot original;
  std::string kv = std::string(kBlockBytes + 1, 'k') + std::string(4 * kBlockBytes, '\0');
  std::vector<RegionHandle> regions;
};

TEST_F(ArchiveTest, RegionsArriveAsTheyWereAndOutliveTheirSnapshot) {
  regions.push_back(region_of("made later", "cpu", true, "x"));
  const Snapshot imported = import(exported(regions));
  EXPECT_FALSE(has_saved_regions(original));
  EXPECT_TRUE(has_saved_regions(imported));
  EXPECT_EQ(there.find(imported.id).bytes, original.bytes + 7 + kv.size());

  const std::vector<RegionHandle> saved = open_saved_regions(imported);
  there.remove(imported);
  EXPECT_FALSE(fs::exists(imported.path));
  ASSERT_EQ(saved.size(), 2U);
  for (size_t i = 0; i < saved.size(); ++i) {
    EXPECT_EQ(std::tie(saved[i].name, saved[i].device, saved[i].bytes, saved[i].writable),
              std::tie(regions[i].name, regions[i].device, regions[i].bytes, regions[i].writable));
    EXPECT_TRUE(read_file(path_of(saved[i].fd)) == read_file(path_of(regions[i].fd)));
  }
  struct stat status{};
  ASSERT_EQ(::fstat(saved[1].fd.get(), &status), 0);
  EXPECT_LT(status.st_blocks * 512, 3 * kBlockBytes) << "zeros take no room";
}

TEST_F(ArchiveTest, AnImportAddsRegionsAndNeverTakesThemAway) {
  EXPECT_FALSE(has_saved_regions(import(exported({}))));
  EXPECT_TRUE(has_saved_regions(import(exported(regions))));
  EXPECT_TRUE(has_saved_regions(import(exported({}))));
  EXPECT_EQ(open_saved_regions(import(exported(regions))).size(), 2U);
  EXPECT_EQ(std::ranges::distance(fs::directory_iterator(there.folder())), 2) << "the snapshot and the lock";
}

TEST_F(ArchiveTest, ARegionMayChangeWhileItIsExported) {
  char mark = 'a';
  const auto scribble = [&](uint64_t /*done_bytes*/, uint64_t /*all_bytes*/) {
    ::lseek(regions[1].fd.get(), 0, SEEK_SET);
    write_all(regions[1].fd.get(), std::string(kv.size(), mark++), "a region");
  };
  const std::string saved = read_file(path_of(open_saved_regions(import(exported(regions, scribble))).at(1).fd));
  EXPECT_NE(saved.front(), saved.back());
}

TEST_F(ArchiveTest, ACorruptSavedRegionIsNamed) {
  const Snapshot imported = import(exported(regions));
  write_file_atomically(imported.path / "regions/0.bin", "Weights");
  EXPECT_ERROR(open_saved_regions(imported), "regions/0.bin does not match its checksum");
  EXPECT_ERROR(verify_snapshot(imported), "regions/0.bin does not match its checksum");
  fs::remove(imported.path / "regions/list.json");
  EXPECT_EQ(there.find(imported.id).damage, "its list of regions is missing");
}

TEST_F(ArchiveTest, ARegionThatCouldNotBeImportedIsNotExported) {
  ++regions[0].bytes;
  EXPECT_ERROR(exported(regions), "it ends 1 bytes early");
  regions[0].device = "tpu";
  EXPECT_ERROR(exported(regions), "impossible region");
}

TEST_F(ArchiveTest, TheCommandTakesLiveRegionsBeforeSavedOnesAndNoneOfTheEngines) {
  const fs::path file = folder / "archive";
  const auto regions_exported = [&](const SnapshotStore& store, const std::string& id) {
    const auto live = [this](const Snapshot& /*snapshot*/) {
      if (regions.empty()) fail("no supervisor is running");
      return std::exchange(regions, {});
    };
    snapshot_cli::export_to({.store = store.folder(), .live_regions = live}, id, file, true);
    const TemporaryFolder empty;
    return import_snapshot(SnapshotStore(empty.path()), open_file(file, O_RDONLY).get(), unwatched)
        .saved_regions.size();
  };
  Manifest engine = original.manifest;
  engine.id = "00000000000000bb";
  engine.info.identity["engine"] = "stoker-worker";
  engine.parts.clear();
  Draft(here, 0).publish(write_manifest(engine));
  EXPECT_EQ(regions_exported(here, engine.id), 0U);
  EXPECT_EQ(regions_exported(here, original.id), 2U);
  import(open_file(file, O_RDONLY));
  EXPECT_EQ(regions_exported(there, original.id), 2U) << "though no live ones are left";
}

// Each thread has its own locks, as a process would. A whole snapshot or none is all that anyone may see.
TEST_F(ArchiveTest, ImportsRemovalsAndReadersShareAStore) {
  constexpr int kThreads = 6;
  regions.pop_back();
  const std::array archives{exported({}), exported(regions)};
  std::atomic<int> verified = 0;
  parallel_for(kThreads, kThreads, [&](size_t seed, int /*thread*/) {
    std::mt19937 random(seed);
    for (int step = 0; step < 200; ++step) {
      const auto action = random() % 6;
      if (action < archives.size()) import(archives.at(action));
      if (action == 2) prune(there, {.keep = random() % 2});
      for (const Snapshot& snapshot : there.list()) {
        EXPECT_EQ(snapshot.damage, "");
        if (action == 3) there.remove(snapshot);
        try {
          const Lease lease(snapshot);
          verify_snapshot(snapshot);
          ++verified;
          EXPECT_EQ(read_file(snapshot.path / "image/memory.bin"), "pages");
        } catch (const Removed&) {
          continue;
        }
      }
    }
  });
  EXPECT_GT(verified, 0);
  prune(there, {.keep = 0});
  EXPECT_EQ(std::ranges::distance(fs::directory_iterator(there.folder())), 1) << "only the lock";
}

}  // namespace
}  // namespace stoker

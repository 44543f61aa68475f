#include <fcntl.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdlib>

#include "base/background.h"
#include "base/error.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/install.h"
#include "base/mapping.h"
#include "base/parallel.h"
#include "base/phases.h"

namespace stoker {
namespace {

class FileTest : public testing::Test {
 protected:
  void SetUp() override { make_private_folder(folder); }
  void TearDown() override { fs::remove_all(folder); }
  ptrdiff_t entry_count() const { return std::distance(fs::directory_iterator(folder), {}); }

  const fs::path folder = fs::temp_directory_path() / formatted("stoker-test-{}", random_u64());
};

TEST_F(FileTest, AnAtomicWriteLeavesAnOpenFileAlone) {
  write_file_atomically(folder / "f", "old");
  const UniqueFd reader = open_file(folder / "f", O_RDONLY);
  write_file_atomically(folder / "f", std::string(100'000, 'n'), 0644);
  EXPECT_EQ(size_of(reader.get()), 3);
  EXPECT_EQ(read_file(folder / "f"), std::string(100'000, 'n'));
  EXPECT_EQ(fs::status(folder / "f").permissions(), fs::perms(0644));
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(entry_count(), 1);
}

TEST_F(FileTest, AFailedAtomicWriteLeavesNoDraft) {
  make_private_folder(folder / "taken");
  EXPECT_THROW(write_file_atomically(folder / "taken", "x"), Error);
  EXPECT_EQ(entry_count(), 1);
}

TEST_F(FileTest, ErrorsNameThePathAndTheCause) {
  try {
    read_file(folder / "none");
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(error.what(), formatted("cannot open {}/none: No such file or directory", folder.string()));
  }
}

TEST(Paths, ExpandAgainstHomeOrTheBase) {
  ::setenv("HOME", "/home/me", 1);
  EXPECT_EQ(expand_path("~/a b", "/base"), "/home/me/a b");
  EXPECT_EQ(expand_path("~a", "/base"), "/base/~a");
  EXPECT_EQ(expand_path("../a", "/base/b"), "/base/a");
  EXPECT_EQ(expand_path("/a", "/base"), "/a");
  EXPECT_EQ(own_program("p"),
            fs::canonical("/proc/self/exe").parent_path().parent_path().parent_path() / "libexec/stoker/p");
}

TEST(Descriptors, CloseOnExecAndWithTheirOwner) {
  int number = -1;
  {
    const FdPair pipe = make_pipe();
    for (const int fd : {pipe.first.get(), pipe.second.get()}) EXPECT_EQ(::fcntl(fd, F_GETFD), FD_CLOEXEC);
    const UniqueFd copy = duplicate(make_socket_pair().first.get());
    number = copy.get();
    EXPECT_EQ(::fcntl(number, F_GETFD), FD_CLOEXEC);
  }
  EXPECT_EQ(::fcntl(number, F_GETFD), -1);
}

TEST(Descriptors, AShortReadIsAnError) {
  std::array<std::byte, 4> into{};
  const UniqueFd memory = make_memfd("test", 6);
  EXPECT_NO_THROW(read_exactly_at(memory.get(), into, 2, "it"));
  EXPECT_THROW(read_exactly_at(memory.get(), into, 3, "it"), Error);
}

TEST(Mapping, KeepsItsAddressesWhileNothingIsBehindThem) {
  constexpr size_t kBytes = 65536;
  const UniqueFd memory = make_memfd("test", kBytes);
  Mapping range = Mapping::reserved(2 * kBytes);
  range.map_over(memory.get(), kBytes, true);
  std::byte* const first = range.data();
  *first = std::byte{7};
  range.unmap_keeping_addresses();
  EXPECT_THROW(write_all(memory.get(), {reinterpret_cast<const char*>(first), 1}, "it"), Error);
  range.map_over(memory.get(), kBytes, false);
  EXPECT_EQ(*first, std::byte{7});
  EXPECT_THROW(range.map_over(memory.get(), 3 * kBytes, false), Error);
}

TEST(Parallel, VisitsEachIndexOnce) {
  std::vector<std::atomic<int>> visits(1000);
  parallel_for(visits.size(), 4, [&visits](size_t index, int thread) { visits[index] += thread < 4 ? 1 : 2; });
  EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), 1000);
}

TEST(Parallel, RethrowsAndBeginsNoMore) {
  std::atomic<int> begun = 0;
  EXPECT_THROW(parallel_for(1000, 4, [&begun](size_t index, int) { fail("at {}, as call {}", index, ++begun); }),
               Error);
  EXPECT_LE(begun, 4);
}

// While it lasts, no thread can be started, as its stack would not fit in the address space.
class NoThreads {
 public:
  NoThreads() {
    ::pthread_getattr_default_np(&usual_);
    pthread_attr_t huge;
    ::pthread_attr_init(&huge);
    ::pthread_attr_setstacksize(&huge, size_t{1} << 60);
    ::pthread_setattr_default_np(&huge);
  }
  ~NoThreads() { ::pthread_setattr_default_np(&usual_); }

 private:
  pthread_attr_t usual_{};
};

TEST(Parallel, DoesItAllWithoutFurtherThreads) {
  const NoThreads limit;
  int visits = 0;
  parallel_for(100, 4, [&visits](size_t, int thread) { visits += thread == 0 ? 1 : 0; });
  EXPECT_EQ(visits, 100);
}

TEST(Background, ACleanUpThatGetsNoThreadIsDoneByTheNext) {
  std::atomic<int> done = 0;
  {
    const NoThreads limit;
    EXPECT_THROW(run_in_background([&done] { done += 100; }), Error);
    clean_up_in_background([&done] { done += 1; });
    clean_up_in_background([&done] { done += 2; });
    EXPECT_EQ(done, 0);
  }
  run_in_background([&done] { done += 4; });
  wait_for_background(kNever);
  EXPECT_EQ(done, 7);
}

TEST(Phases, AddUpToTheWhole) {
  Phases phases;
  for (const char* name : {"a", "b", "a"}) phases.end(name);
  ASSERT_EQ(phases.list().size(), 2);
  EXPECT_EQ(phases.list()[0].second + phases.list()[1].second, phases.total());
}

}  // namespace
}  // namespace stoker

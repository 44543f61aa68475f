#include "supervisor/snapshot/inputs.h"

#include <gtest/gtest.h>

#include "base/text.h"
#include "supervisor/process/run_program.h"
#include "supervisor/process/sandbox.h"
#include "supervisor/snapshot/stamps.h"
#include "tests/supervisor/process/support.h"

namespace stoker {
namespace {

using namespace testing_support;

// A watched shell in a folder of its own. `someone` runs scripts beside it.
class InputsTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!why_no_namespaces().empty()) GTEST_SKIP() << why_no_namespaces();
  }

  void start(const std::string& script) {
    sandbox =
        loop.run(Sandbox::start({.argv = {"sh", "-c", R"(while read -r line <&3; do eval "$line"; echo >&3; done)"},
                                 .cwd = folder.path(),
                                 .channels = 1,
                                 .isolated = true,
                                 .watched = true}));
    channel = sandbox->take_channel(0);
    output = sandbox->take_output();
    worker(script);
  }

  void worker(const std::string& script) {
    write_all(channel.get(), script + '\n', "a channel");
    loop.run(read_line(channel.get()));
  }

  void someone(const std::string& script) {
    const ProgramResult result = loop.run(run_program({"sh", "-ec", script}, after(60s), {.cwd = folder.path()}));
    ASSERT_TRUE(result.status.ok()) << result.errors;
  }

  Inputs inputs() {
    return find_inputs(
        loop.run(sandbox->accesses()),
        {.ignored = {folder / "out/*.png"}, .temporary_folders = {folder / "tmp"}, .cwd = folder.path()});
  }

  std::string changes(const Inputs& then) const {
    std::vector<std::string> all;
    for (const FileStamp& file : then.files) {
      const std::string how = has_path_prefix(file.path, folder.path().native()) ? how_changed(file) : "";
      if (!how.empty()) all.push_back(fs::path(file.path).lexically_relative(folder.path()).string() + " " + how);
    }
    return join(all, "; ");
  }

  EventLoop loop;
  TemporaryFolder folder;
  std::unique_ptr<Sandbox> sandbox;
  UniqueFd channel;
  UniqueFd output;
};

struct Story {
  const char* name;
  const char* before;
  const char* warm_up;
  const char* later;
  const char* changes;
};

class InputStories : public InputsTest, public testing::WithParamInterface<Story> {};

INSTANTIATE_TEST_SUITE_P(
    , InputStories,
    testing::ValuesIn(std::vector<Story>{
        {"ReadByAChild", "echo a >f", "cat f", "echo b >f", "f has changed"},
        {"WrittenAgainUnchanged", "echo a >f", "cat f", "cp f g; mv g f", ""},
        {"NeverUsed", "echo a >f", "true", "echo b >f; touch g", ""},
        {"OnlyLookedAt", "echo a >f.py", "test -e f.py", "echo b >f.py", "f.py has changed"},
        {"SoughtAndMissing", "", "cat .env", "touch .env", ".env has appeared"},
        {"Listed", "mkdir d", "echo d/*", "touch d/plugin", "d has changed"},
        {"ListedButIgnored", "mkdir out", "echo out/*", "touch out/a.png out/.swap", ""},
        {"ReadThroughALink", "echo a >1; echo b >2; ln -s 1 l", "cat l", "ln -sf 2 l", "l has changed"},
        {"ResolvedLink", "touch 1 2; ln -s 1 l", "readlink l", "ln -sf 2 l", "l leads somewhere else"},
        {"EnteredThroughALink", "mkdir 1 2; ln -s 1 l", "cd l", "ln -sfn 2 l", "l has changed"},
        {"Log", "echo old >log", "test -e log; echo up >>log", "echo more >>log", ""},
        {"LogBesideCode", "touch a.py", "echo *; echo up >>a.log", "echo more >>a.log; touch a.log.1", ""},
        {"JournalAtItsFirstStart", "", "test -e j && cat j; : >>j", "echo entry >>j", "j has changed"},
        {"JournalInAListedFolder", "mkdir d", "echo d/*; : >>d/1.log", "echo entry >>d/1.log", "d/1.log has changed"},
        {"StateThatItSaved", "echo a >s", "cat s; echo b >t; mv t s", "echo c >s", "s has changed"},
        {"Cache", "mkdir .cache; touch .cache/k", "cat .cache/*", "echo a >.cache/k; touch .cache/l", ""},
        {"WeightsInACache", "mkdir .cache; touch .cache/w.pt", "cat .cache/*", "echo a >.cache/w.pt",
         ".cache/w.pt has changed"},
        {"Temporary", "mkdir tmp", "d=$(mktemp -dp tmp); echo a >$d/f; cat $d/f", "rm -r tmp/*", ""}}),
    [](const auto& run) { return run.param.name; });

TEST_P(InputStories, OnlyWhatAFreshStartWouldNoticeCounts) {
  someone(GetParam().before);
  start(GetParam().warm_up);
  const Inputs found = inputs();
  EXPECT_EQ(changes(found), "");
  someone(GetParam().later);
  EXPECT_EQ(changes(found), GetParam().changes);
}

TEST_F(InputsTest, AnInputThatOthersChangeDuringTheWarmUpIsRefused) {
  for (const char* change : {"echo longer >f", "rm f", "touch missing", "touch d/new", "rm d/old"}) {
    someone("rm -rf *; mkdir d; touch f d/old; touch -d yesterday d");
    start("cat f missing; echo d/*; touch d/own");
    EXPECT_NO_THROW(inputs());
    someone(change);
    EXPECT_ERROR(inputs(), "has changed since the worker started");
  }
}

TEST_F(InputsTest, AFileThatItWaitedForIsAnInputAsItAppeared) {
  start("test -e model");
  someone("echo a >model");
  worker("cat model");
  const Inputs found = inputs();
  someone("echo b >model");
  EXPECT_EQ(changes(found), "model has changed");
}

TEST_F(InputsTest, AFolderWithAFixedNameIsNotTemporary) {
  someone("mkdir tmp");
  start(
      "mkdir -m 700 tmp/database; mkdir tmp/run123456; mktemp -p tmp tmpXXXXXX; mktemp -dp tmp tmpXXXXXX; mktemp -dp "
      ".");
  const std::vector<std::string> temporary = inputs().temporary;
  EXPECT_EQ(temporary.size(), 2U);
  for (const std::string& path : temporary) EXPECT_TRUE(path.starts_with((folder / "tmp/tmp").native())) << path;
}

TEST_F(InputsTest, OnlyTheWorkersOwnChangesAreSavedState) {
  someone("mkdir queue; touch weights state queue/job");
  start("cat weights state queue/*");
  const std::vector<FileStamp> files = inputs().files;
  WriteWatcher writes(is_noise);
  writes.watch(sandbox->pid());
  const auto changed_by = [&](InputChange::By by) {
    writes.collect();
    std::vector<std::string> names;
    for (const InputChange& change : find_changes(files, writes, false)) {
      if (change.by == by) names.push_back(fs::path(change.path).filename());
    }
    return join(names, " ");
  };
  worker("echo served >>queue/app.log; rm queue/app.log; : >state");
  someone("echo new >weights");
  EXPECT_EQ(changed_by(InputChange::By::kOthers), "weights");
  EXPECT_TRUE(find_changes(files, writes, true).empty());
  worker("rm queue/job; echo entry >next; mv next state");
  EXPECT_EQ(changed_by(InputChange::By::kUnknown), "queue job");
  EXPECT_EQ(changed_by(InputChange::By::kWorker), "state");
}

}  // namespace
}  // namespace stoker

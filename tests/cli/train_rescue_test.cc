// What the train verb saves when its surroundings fail it.
#include <csignal>

#include "tests/cli/shell.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class TrainRescue : public ShellTest {
 protected:
  TrainRescue() { fs::copy("tests/cli/data", folder_.Path("")); }

  std::string Contents(const std::string& file) const { return ContentsOf(folder_.Path(file)); }
  bool IsPrivate(const std::string& file) const {
    return fs::status(folder_.Path(file)).permissions() ==
           (fs::perms::owner_read | fs::perms::owner_write);
  }

  const std::string train_ = "flatgrad train small_network.json --data pytorch_runs.npz ";
};

TEST_F(TrainRescue, SavesTheSameModelWhateverBecomesOfItsLogs) {
  ASSERT_EQ(Shell(train_ + "--epochs 5 -o plain.npz"), 0);
  for (const char* logs : {"> /dev/full", ">&-", "--metrics /dev/full", "--report /dev/full",
                           "--metrics pipe & timeout 60 cat pipe > read; wait $!"}) {
    EXPECT_EQ(Shell("rm -f pipe out.npz; mkfifo pipe; " + train_ + "--epochs 5 -o out.npz " + logs),
              0)
        << logs << err_;
    EXPECT_TRUE(Contents("out.npz") == Contents("plain.npz")) << logs;
  }
  EXPECT_EQ(std::ranges::count(Contents("read"), '\n'), 5);
}

TEST_F(TrainRescue, SavesElsewhereWhenTheOutputsFolderVanishes) {
  ASSERT_EQ(Shell(train_ + "--epochs 3000 -o plain.npz > /dev/null"), 0);
  folder_.Write("out.rescued.npz", "mine");
  // The run fills the pipe, and so waits until the folder is gone.
  EXPECT_EQ(Shell("mkdir gone; " + train_ +
                  "--epochs 3000 -o gone/out.npz | { read; rmdir gone; cat > /dev/null; }"),
            2);
  EXPECT_THAT(err_, HasSubstr("saved as ./out.rescued-2.npz"));
  EXPECT_TRUE(Contents("out.rescued-2.npz") == Contents("plain.npz"));
  EXPECT_EQ(Contents("out.rescued.npz"), "mine");
}

TEST_F(TrainRescue, SavesWhatAStoppedRunHasLearnt) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    folder_.Write("out.npz", "earlier");
    EXPECT_EQ(Shell(absl::StrCat("rm -f log *.unfinished.*; env --default-signal '" FLATGRAD_PROGRAM
                                 "' train small_network.json --data pytorch_runs.npz --batch 999 "
                                 "--epochs 99999999 -o out.npz > log & job=$!\n"
                                 "until grep -qs ^epoch log; do kill -0 $job || exit; done\n"
                                 "kill -",
                                 signal, " $job; wait $job")),
              128 + signal);
    EXPECT_THAT(err_, HasSubstr("saved as out.unfinished.npz"));
    EXPECT_EQ(Contents("out.npz"), "earlier");
    ASSERT_EQ(Shell(train_ + "--batch 999 --epochs $(grep -c ^epoch log) -o whole.npz"), 0);
    EXPECT_TRUE(Contents("out.unfinished.npz") == Contents("whole.npz"));
  }
}

TEST_F(TrainRescue, KeepsItsLogOutOfAModelOnStdout) {
  ASSERT_EQ(Shell(train_ + "-o plain.fg; " + train_ + "-o /dev/stdout | cat > piped.fg"), 0);
  EXPECT_TRUE(Contents("piped.fg") == Contents("plain.fg"));
}

TEST_F(TrainRescue, KeepsAFailedBatchPrivateAndReplacesNothingWithIt) {
  NamedTensors data = Load("pytorch_runs.npz");
  data["x"] = data["x"].Clone();
  data["x"].Set(0, NAN);
  Save("out.failed.npz", data);
  const std::string before = Contents("out.failed.npz");
  EXPECT_EQ(Shell("umask 022; flatgrad train small_network.json --data out.failed.npz -o out.fg"),
            2);
  EXPECT_THAT(err_, HasSubstr("flatgrad check out.failed.fg -i out.failed-2.npz"));
  EXPECT_TRUE(Contents("out.failed.npz") == before);
  EXPECT_TRUE(IsPrivate("out.failed-2.npz") && IsPrivate("out.failed.fg"));
}

TEST_F(TrainRescue, SavesTheBestEpochAndAFullReportAfterDivergence) {
  EXPECT_EQ(
      Shell(train_ + "--validate pytorch_runs.npz --keep-best --optimizer sgd --l2 1 --lr 0.01 "
                     "--schedule step --decay-factor 1e4 --epochs 50 --report page -o out.npz"),
      2);
  EXPECT_THAT(err_, HasSubstr("The model is saved as out.npz"));
  ASSERT_THAT(out_, HasSubstr("keeping the weights of epoch 1\n"));
  EXPECT_THAT(Contents("page"), HasSubstr("<tr><td>3<td>"));
  Shell(train_ + "--optimizer sgd --l2 1 --lr 0.01 -o first.npz");
  EXPECT_TRUE(Contents("out.npz") == Contents("first.npz"));
}

}  // namespace
}  // namespace flatgrad

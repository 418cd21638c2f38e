// The train verb as a process: beside PyTorch's results, under signals, on a full disk and on MPI.
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/random.h"
#include "tests/cli/shell.h"

namespace flatgrad {
namespace {

using ::testing::ContainsRegex;
using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

constexpr char kTrain[] = "train small_network.json --data pytorch_runs.npz --batch 8 ";

class TrainCommand : public ShellTest {
 protected:
  TrainCommand() {
    std::filesystem::copy("tests/cli/data", folder_.Path(""));
    std::filesystem::copy("tests/cli/two_hosts.sh", folder_.Path(""));
  }

  std::vector<double> WeightsIn(const std::string& file) const {
    std::vector<double> all;
    for (const auto& [name, tensor] : Load(file)) {
      for (const double value : tensor.ToDoubles()) all.push_back(value);
    }
    return all;
  }
  std::string Contents(const std::string& file) const { return ContentsOf(folder_.Path(file)); }

  // Shell that starts `command` as $job, and waits until it has replaced the checkpoint `run`.
  static std::string StartAndAwaitCheckpoint(const std::string& command) {
    return absl::StrCat(
        "old=$(cksum run 2>&1); ", command, " & job=$!\n",
        "while [[ $(cksum run 2>&1) == \"$old\" ]] && kill -0 $job; do sleep 0.002; done\n");
  }

  const std::string program_ = "'" FLATGRAD_PROGRAM "' ";
  const std::string train_ = kTrain;
};

TEST_F(TrainCommand, ItsCheckpointIsAModelThatNoOutputReplaces) {
  Do(absl::StrCat(kTrain, "--epochs 2 --lr 0.01 --lr '[ab]=0.1' --checkpoint run -o trained.npz"));
  EXPECT_THAT(Do("inspect run"), ContainsRegex("finished epochs +2"));
  Do("convert run loaded.npz");
  Do("convert small_network.json placed.npz --weights run");
  EXPECT_EQ(WeightsIn("loaded.npz"), WeightsIn("trained.npz"));
  EXPECT_EQ(WeightsIn("placed.npz"), WeightsIn("trained.npz"));
  ExpectBadInput("convert run run", {"also an input"});
}

TEST_F(TrainCommand, FollowsPyTorchFor100StepsWithEachOptimizerAndSchedule) {
  int runs = 0;
  for (const auto& [flags, wanted] : Load("pytorch_runs.npz")) {
    if (!flags.starts_with("--")) continue;
    Do(train_ + flags + " --epochs 20 --no-shuffle -o out.npz");
    EXPECT_THAT(WeightsIn("out.npz"), Pointwise(DoubleNear(1e-5), wanted.ToDoubles())) << flags;
    ++runs;
  }
  EXPECT_EQ(runs, 20);
}

TEST_F(TrainCommand, WritesMetricsAndAPage) {
  Do(train_ + "--epochs 2 --validation-split 0.2 --metrics m.jsonl --report page.html -o out.fg");
  EXPECT_THAT(out_, HasSubstr("30 samples, with 8 held out"));
  EXPECT_THAT(Contents("m.jsonl"),
              ::testing::MatchesRegex(
                  R"((\{"epoch": [12], "step": [48], "loss": [0-9.]+, "validation_loss": [0-9.]+, )"
                  R"("accuracy": [0-9.]+, "lr": 0.001, "seconds": [-0-9.e]+\})"
                  "\n){2}"));
  EXPECT_THAT(Contents("page.html"), ContainsRegex("<polyline .*validation, step 8"));
  ExpectBadInput(train_ + "--checkpoint ./out.fg -o out.fg", {"two of the run's files"});
  ExpectBadInput(train_ + "--checkpoint lost/run -o out.fg", {"lost/run"});
  ExpectBadInput(train_ + "--checkpoint m.jsonl -o out.fg", {"not a checkpoint"});
  ExpectBadInput(train_ + "--memory-limit lots -o out.fg", {"512M"});
  ExpectBadInput(train_ + "--memory-limit 0.1K -o out.fg", {"RESOURCE_EXHAUSTED"});
}

TEST_F(TrainCommand, SavesAStepThatIsNotFiniteForCheckToReplay) {
  NamedTensors data = Load("pytorch_runs.npz");
  data["x"] = data["x"].Clone();
  data["x"].Set(4 * 20, NAN);
  Save("spoilt.npz", data);
  EXPECT_EQ(Shell("flatgrad train small_network.json --data spoilt.npz --batch 8 --no-shuffle -o "
                  "\"it's.fg\""),
            2);
  EXPECT_THAT(err_, HasSubstr("\"loss\" is NaN at step 3"));
  EXPECT_THAT(folder_.List(), ::testing::Not(::testing::Contains("it's.fg")));
  EXPECT_EQ(Shell(err_.substr(err_.find("flatgrad check"))), 1) << err_;
  EXPECT_THAT(out_, HasSubstr("NaN"));
}

TEST_F(TrainCommand, EndsWithTheSameBitsAfterTwentyKills) {
  const std::string run = train_ + "--validation-split 0.2 --epochs 100000 ";
  const std::string resumable = program_ + run + "--checkpoint run --checkpoint-steps 1 ";
  for (int kill = 0; kill < 20; ++kill) {
    ASSERT_EQ(Shell(StartAndAwaitCheckpoint(resumable + "-o never.npz") +
                    absl::StrFormat("sleep 0.%04d; kill -KILL $job; wait $job",
                                    RandomBits(1, kill) % 100)),
              128 + SIGKILL)
        << err_;
  }
  for (const int signal : {SIGINT, SIGTERM}) {
    EXPECT_EQ(Shell(StartAndAwaitCheckpoint(program_ + run + "--checkpoint run -o never.npz") +
                    absl::StrCat("kill -", signal, " $job; wait $job")),
              128 + signal);
    ASSERT_THAT(out_, HasSubstr("stopped after step "));
  }
  std::string digits = out_.substr(out_.find("stopped after step ") + 19);
  digits = digits.substr(0, digits.find(';'));
  const std::string resumed = "resuming from run after step " + digits + "\n";
  std::erase(digits, ',');
  const std::string rest =
      absl::StrCat(train_, "--validation-split 0.2 --epochs ", std::stoi(digits) / 4 + 2);
  EXPECT_THAT(Do(rest + " --checkpoint run -o resumed.npz"), HasSubstr(resumed));
  Do(rest + " -o alone.npz");
  EXPECT_EQ(WeightsIn("resumed.npz"), WeightsIn("alone.npz"));
  EXPECT_THAT(folder_.List(), ::testing::Not(::testing::Contains("never.npz")));
}

TEST_F(TrainCommand, KeepsTheLastCheckpointWhenTheDiskIsFull) {
  Do(train_ + "--checkpoint run -o out.fg");
  const std::string good = Contents("run");
  const std::vector<std::string> files = folder_.List();
  EXPECT_EQ(Shell("ulimit -f 1; flatgrad " + train_ + "--checkpoint run --epochs 2 -o out.fg"), 2);
  EXPECT_THAT(err_, HasSubstr("warning: checkpoint run: cannot write"));
  EXPECT_TRUE(Contents("run") == good);
  EXPECT_THAT(folder_.List(), ::testing::UnorderedElementsAreArray(files));
}

// The file came from kTrain with "--optimizer adam --no-shuffle --epochs 7".
TEST_F(TrainCommand, ResumesFromACheckpointOfVersion1) {
  std::filesystem::copy("tests/releases/1/adam.ckpt", folder_.Path(""));
  EXPECT_THAT(Do(train_ + "--no-shuffle --epochs 20 --checkpoint adam.ckpt -o out.npz"),
              HasSubstr("after step 35"));
  EXPECT_THAT(
      WeightsIn("out.npz"),
      Pointwise(DoubleNear(1e-5), Load("pytorch_runs.npz").at("--optimizer adam").ToDoubles()));
}

class MpiCommand : public TrainCommand {
 protected:
  void SetUp() override {
    if (Shell("command -v mpirun && ls \"$(dirname " + program_ + ")\"/libflatgrad_mpi.so") != 0) {
      GTEST_SKIP() << "built without MPI";
    }
  }

  // Open MPI leaves memory behind, in plugins that it has unloaded and no suppression can name.
  std::string Rank() const { return " env ASAN_OPTIONS=detect_leaks=0 " + program_; }

  std::string OnOneHost(int ranks) const {
    return absl::StrCat(
        "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo "
        "--mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1 -n ",
        ranks, Rank());
  }

  void ExpectOneProcessResult(const std::string& launch, const std::string& flags) {
    ASSERT_EQ(Shell(launch + train_ + flags + " -o ranks.npz"), 0) << err_;
    EXPECT_EQ(std::vector<std::string>(absl::StrSplit(out_, "training ")).size(), 2) << out_;
    Do(train_ + flags + " -o alone.npz");
    EXPECT_THAT(WeightsIn("ranks.npz"), Pointwise(DoubleNear(1e-5), WeightsIn("alone.npz")));
  }
};

TEST_F(MpiCommand, MatchesOneProcessOnOneHost) {
  for (const int ranks : {2, 3}) ExpectOneProcessResult(OnOneHost(ranks), "--epochs 3 --lr 0.05");
}

TEST_F(MpiCommand, MatchesOneProcessAcrossTwoHosts) {
  if (Shell("PATH=$PATH:/usr/sbin; unshare --map-root-user --net ip link add one type veth peer "
            "name two") != 0) {
    GTEST_SKIP() << "cannot make network namespaces: " << err_;
  }
  for (const int ranks : {2, 3}) {
    ExpectOneProcessResult(absl::StrCat("./two_hosts.sh -n ", ranks, Rank()),
                           "--epochs 3 --lr 0.05");
  }
}

TEST_F(MpiCommand, EndsWhenARankIsLostAndResumesOnFewer) {
  EXPECT_NE(Shell(StartAndAwaitCheckpoint(OnOneHost(3) + train_ +
                                          "--epochs 100000 --checkpoint run -o never.npz") +
                  "set -- $(cat /proc/$job/task/*/children); kill -KILL $3; wait $job"),
            0);
  const size_t last = out_.rfind("epoch ");
  const int epochs = 3 + (last == std::string::npos ? 0 : std::stoi(out_.substr(last + 6)));
  const std::string rest = absl::StrCat(train_, "--epochs ", epochs);
  ASSERT_EQ(Shell(OnOneHost(2) + rest + " --checkpoint run -o ranks.npz"), 0) << err_;
  EXPECT_THAT(out_, HasSubstr("resuming from run"));
  Do(rest + " -o alone.npz");
  EXPECT_THAT(WeightsIn("ranks.npz"), Pointwise(DoubleNear(1e-5), WeightsIn("alone.npz")));
}

TEST_F(TrainCommand, NeedsMpiOnlyUnderMpirun) {
  ASSERT_EQ(Shell("cp " + program_ + "alone && ./alone " + train_ + "-o out.fg && ldd alone"), 0)
      << err_;
  EXPECT_THAT(out_, ::testing::Not(HasSubstr("libmpi")));
}

}  // namespace
}  // namespace flatgrad

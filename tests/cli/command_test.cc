// Runs the built command as a user does.
#include <cmath>

#include "absl/strings/str_replace.h"
#include "tests/cli/shell.h"

namespace flatgrad {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// y = x w, loss = sum(y y), and a second output that needs an input of its own.
constexpr char kModel[] = R"({
  "inputs": [{"name": "x", "dtype": "float32", "shape": [-1, 2]},
             {"name": "n=1", "dtype": "int8", "shape": [2]}],
  "parameters": [{"name": "layer/w", "dtype": "float32", "shape": [2], "values": [3, -1]}],
  "nodes": [{"op": "multiply", "inputs": ["x", "layer/w"], "outputs": ["layer/y"]},
            {"op": "multiply", "inputs": ["layer/y", "layer/y"], "outputs": ["squares"]},
            {"op": "reduce_sum", "inputs": ["squares"], "outputs": ["loss"]},
            {"op": "neg", "inputs": ["n=1"], "outputs": ["minus"]}],
  "outputs": ["layer/y", "minus"], "losses": ["loss"]})";

constexpr char kClassifier[] = R"({
  "inputs": [{"name": "x", "dtype": "float32", "shape": [1, 2]}],
  "parameters": [{"name": "body", "dtype": "float32", "shape": [2, 8], "initializer": "normal"},
                 {"name": "head.w", "dtype": "float32", "shape": [8, 5], "initializer": "uniform"},
                 {"name": "head.b", "dtype": "float32", "shape": [5], "initializer": "zeros"}],
  "nodes": [{"op": "matmul", "inputs": ["x", "body"], "outputs": ["h"]},
            {"op": "gemm", "inputs": ["h", "head.w", "head.b"], "outputs": ["logits"]},
            {"op": "softmax", "inputs": ["logits"], "outputs": ["p"]}],
  "outputs": ["p"]})";

Tensor Array(DType dtype, Shape shape, const std::vector<double>& values) {
  return Tensor::FromDoubles({dtype, std::move(shape)}, values);
}

class Command : public ShellTest {
 protected:
  Command() {
    folder_.Write("model.json", kModel);
    folder_.Write("classifier.json", kClassifier);
    Save("x.npy", {{"", Array(kFloat64, {1, 2}, {1, 2})}});
    Save("in.npz", {{"x", Array(kFloat32, {1, 2}, {1, 2})},
                    {"n=1", Array(kInt64, {2}, {5, -7})},
                    {"spare", Array(kBool, {}, {1})}});
    Save("points.npz", {{"x", Array(kFloat32, {5, 2}, {1, 0, -1, 0, 2, 1, -2, 1, 1, -1})},
                        {"labels", Array(kUInt8, {5}, {1, 0, 1, 0, 1})}});
  }

  std::vector<double> Saved(const std::string& name) const {
    return Load("out.npz").at(name).ToDoubles();
  }
  void WriteVariant(const std::string& from, const std::string& to) const {
    folder_.Write("variant.json", absl::StrReplaceAll(kModel, {{from, to}}));
  }
};

TEST_F(Command, ExplainsItself) {
  for (const std::string verb : {"run", "grad", "train", "bench", "convert", "inspect", "ops"}) {
    EXPECT_THAT(Do("--help"), HasSubstr("  " + verb));
    EXPECT_THAT(Do(verb + " --help"), HasSubstr("Examples:\n  flatgrad " + verb));
  }
  EXPECT_THAT(Do("--version"), ::testing::MatchesRegex("flatgrad [0-9.]+\n"));
}

TEST_F(Command, RefusesBadUsage) {
  ExpectBadInput("", {"verb"});
  ExpectBadInput("trian model.json", {"Did you mean \"train\""});
  ExpectBadInput("run", {"MODEL"});
  ExpectBadInput("run model.json --outptu y", {"Did you mean \"--output\""});
  ExpectBadInput("run model.json --threads 0", {"--threads", "from 1"});
  ExpectBadInput("run model.json -i in.npz -o ''", {"-o", "empty"});
  ExpectBadInput("bench model.json --seconds nan", {"--seconds"});
  ExpectBadInput("bench model.json --wrt x", {"--grad"});
  ExpectBadInput("grad model.json --loss loss --upstream x.npy", {"--loss", "--upstream"});
}

TEST_F(Command, RunsAndPrintsOrSaves) {
  EXPECT_EQ(Do("run model.json -i in.npz --threads 3"),
            "layer/y: float32[1,2]\n[[ 3, -2]]\nminus: int8[2]\n[-5, 7]\n");
  EXPECT_EQ(Do("run -i x.npy model.json --output 'layer/*' --output loss -o out.npz"), "");
  EXPECT_EQ(Load("out.npz").size(), 3);
  EXPECT_THAT(Saved("layer/w"), ElementsAre(3, -1));
  EXPECT_THAT(Saved("loss"), ElementsAre(13));
}

TEST_F(Command, AbridgesLargeResults) {
  Save("large.npy", {{"", Tensor::Zeros({kFloat32, {1000, 2}})}});
  EXPECT_EQ(
      Do("run model.json -i large.npy --output x"),
      "x: float32[1000,2]\n[[0, 0],\n [0, 0],\n [0, 0],\n ...,\n [0, 0],\n [0, 0],\n [0, 0]]\n");
}

TEST_F(Command, FeedsByNameInEveryForm) {
  Save("lr=0.1:a.npy", {{"", Array(kFloat32, {2}, {1, 2})}});
  Save("other.npz", {{"a", Array(kInt8, {2}, {8, 9})}, {"b", Array(kInt8, {2}, {1, 2})}});
  Save("unnamed.npz", {{"arr_0", Array(kUInt64, {2}, {1, 2})}});
  for (const std::string source :
       {"lr=0.1:a.npy", "n=1=lr=0.1:a.npy", "n=1=other.npz:b", "unnamed.npz",
        "in.npz -i n=1=unnamed.npz", "<(gzip <unnamed.npz)"}) {
    EXPECT_EQ(Do("run model.json --output minus -i " + source), "minus: int8[2]\n[-1, -2]\n");
  }
}

TEST_F(Command, UsesDefaultsAndOnlyWarnsOfLooseShapes) {
  WriteVariant(R"("shape": [2]}])", R"("shape": [2], "values": [4, 6]}])");
  EXPECT_THAT(Do("run variant.json -i x.npy"), HasSubstr("[-4, -6]"));
  WriteVariant(R"("losses")", R"("metadata": {"loose_shapes": "true"}, "losses")");
  EXPECT_THAT(Do("run variant.json --output minus -i x.npy"), HasSubstr("int8[1,2]"));
  EXPECT_THAT(err_, AllOf(HasSubstr("warning"), HasSubstr("float64[1,2]")));
}

TEST_F(Command, RefusesInputsThatDoNotFit) {
  ExpectBadInput("run model.json -o out.npz", {"model.json", "\"x\"", "\"n=1\""});
  ExpectBadInput("run model.json -i x.npy", {"x.npy", "NAME=FILE"});
  ExpectBadInput("run model.json -i X=x.npy", {"Did you mean \"x\""});
  ExpectBadInput("run model.json -i x=lost.npy", {"lost.npy", "No such file"});
  ExpectBadInput("run model.json --output minus -i x.npy", {"x.npy", "int8[2]", "float64[1,2]"});
  ExpectBadInput("run model.json -i in.npz --output los", {"Did you mean \"loss\""});
  ExpectBadInput("run model.json -i in.npz -o lost/out.npz", {"lost/out.npz"});
  ExpectBadInput("run model.json -i in.npz -o out.npy", {"out.npy", "one array"});
  for (const Tensor& lossy : {Array(kFloat32, {2}, {1, 0.5}), Array(kFloat32, {2}, {1, NAN}),
                              Array(kUInt8, {2}, {1, 200}), Array(kUInt64, {2}, {1, 0x1p64})}) {
    Save("lossy.npy", {{"", lossy}});
    ExpectBadInput("run model.json --output minus -i lossy.npy", {"lossy.npy", "element 1"});
  }
}

TEST_F(Command, DifferentiatesTheStoredLossOrAnyValue) {
  Do("grad model.json -i x.npy -o out.npz");
  EXPECT_THAT(Saved("layer/w"), ElementsAre(6, -8));
  Do("grad model.json -i in.npz --loss squares --wrt '*' -o out.npz");
  EXPECT_THAT(Saved("x"), ElementsAre(18, 4));
  EXPECT_THAT(Saved("layer/y"), ElementsAre(6, -4));
  EXPECT_THAT(Saved("loss"), ElementsAre(0));
  EXPECT_FALSE(Load("out.npz").contains("minus"));
  ExpectBadInput("grad model.json -i in.npz --wrt n=1", {"\"n=1\"", "int8"});
  ExpectBadInput("grad model.json -i in.npz --wrt minus", {"\"minus\"", "int8"});
  ExpectBadInput("grad model.json -i in.npz --loss minus", {"\"minus\"", "int8"});
}

TEST_F(Command, TakesUpstreamGradients) {
  Save("up.npz", {{"layer/y", Array(kFloat64, {1, 2}, {10, 100})}});
  Do("grad model.json -i in.npz --upstream up.npz --wrt x --wrt layer/y -o out.npz");
  EXPECT_THAT(Saved("x"), ElementsAre(30, -100));
  EXPECT_EQ(Load("out.npz").at("layer/y").dtype(), kFloat32);
  Do("grad model.json -i x.npy --output squares --upstream up.npz -o out.npz");
  EXPECT_THAT(Saved("layer/w"), ElementsAre(60, -800));
  ExpectBadInput("grad model.json -i in.npz --upstream points.npz", {"upstream", "\"layer/y\""});
  ExpectBadInput("grad model.json -i x.npy --output loss --upstream x.npy", {"one shape"});
}

TEST_F(Command, EmitsAGraphThatRunsAndDifferentiatesAgain) {
  Do("grad model.json --wrt x --emit first.fg");
  Do("run first.fg -i in.npz -o out.npz");
  EXPECT_EQ(Load("out.npz").size(), 3);
  EXPECT_THAT(Saved("x.grad"), ElementsAre(18, 4));
  Do("grad first.fg -i x.npy --loss x.grad --wrt x -o out.npz");
  EXPECT_THAT(Saved("x"), ElementsAre(18, 2));

  Do("grad model.json --output layer/y --upstream x.npy --wrt x --emit pulled.json");
  Do("run pulled.json -i x=x.npy -i layer/y.upstream=x.npy --output x.grad -o out.npz");
  EXPECT_THAT(Saved("x.grad"), ElementsAre(3, -2));
  ExpectBadInput("grad model.json -i x.npy -o new.npz --emit lost/first.fg", {"lost/first.fg"});
}

TEST_F(Command, BenchReportsItsFields) {
  for (const std::string mode : {"", "--grad --loss loss --wrt x"}) {
    EXPECT_THAT(Do("bench model.json -i in.npz --seconds 0.01 --json " + mode),
                ::testing::MatchesRegex(R"(\{"median_ms": [0-9.e-]+, "first_result_ms": [0-9.]+, )"
                                        R"("calls": [1-9][0-9]*, .*\}.)"));
  }
}

TEST_F(Command, BenchShowsAProfileOnlyIfItIsAskedTo) {
  const std::string bench = "bench model.json -i x.npy --output layer/y --seconds 0 ";
  EXPECT_THAT(Do(bench + "--profile"), AllOf(HasSubstr("(multiply)"), HasSubstr("\nmedian ")));
  EXPECT_THAT(Do(bench + "--profile --json"), HasSubstr(R"(, "profile": {"work_ms":)"));
  EXPECT_THAT(Do(bench + "--trace trace.json"), ::testing::StartsWith("median "));
  EXPECT_THAT(ContentsOf(folder_.Path("trace.json")), HasSubstr("(multiply)"));
}

TEST_F(Command, BenchPrintsTheProgramThatItTimes) {
  const std::string bench = "bench model.json -i x.npy --output layer/y --seconds 0 ";
  EXPECT_THAT(Do(bench), Not(HasSubstr("float32[1,2]")));
  const std::string printed = Do(bench + "--program");
  const std::string program = printed.substr(0, printed.find("\nmedian "));
  EXPECT_THAT(program, AllOf(HasSubstr("float32[1,2]"), HasSubstr("mul"), Not(HasSubstr("neg"))));
  const std::string escaped = absl::StrReplaceAll(program, {{"\n", "\\n"}, {"\"", "\\\""}});
  EXPECT_THAT(Do(bench + "--program --json"), HasSubstr(R"(, "program": ")" + escaped + "\"}\n"));
}

TEST_F(Command, ConvertsAndKeepsInitializersUnlessSeeded) {
  Do("convert classifier.json a.fg && flatgrad convert a.fg b.json --seed 1");
  EXPECT_THAT(Do("inspect a.fg"), HasSubstr("float32[2,8], from normal"));
  const std::string seeded = Do("run b.json -i x.npy");
  EXPECT_EQ(Do("run a.fg -i x.npy --seed 1"), seeded);
  EXPECT_NE(Do("run a.fg -i x.npy"), seeded);
  ExpectBadInput("convert model.json model.sdz", {"model.sdz", ".fg"});
  WriteVariant(R"(["minus"]})", R"(["minus"], "attrs": {"axis": 1}})");
  ExpectBadInput("convert variant.json out.fg", {"variant.json", "\"axis\""});
}

TEST_F(Command, SavesAGraphAndItsGradientsAsOnnx) {
  Do("convert classifier.json a.onnx --seed 1");
  EXPECT_EQ(Do("run a.onnx -i x.npy"), Do("run classifier.json -i x.npy --seed 1"));
  Do("grad model.json --emit both.fg && flatgrad grad model.json -i in.npz --emit both.onnx");
  EXPECT_EQ(Do("run both.onnx -i in.npz --output '*.grad'"),
            Do("run both.fg -i in.npz --output '*.grad'"));
}

TEST_F(Command, InspectsAndNamesEveryUnsupportedOp) {
  EXPECT_THAT(Do("inspect model.json"),
              AllOf(HasSubstr("layer/w  float32[2]"), HasSubstr("multiply    2"),
                    Not(HasSubstr("unsupp"))));
  EXPECT_THAT(Do("inspect model.json --nodes"), HasSubstr("\nlayer/y = multiply(x, layer/w)\n"));
  folder_.Write("odd.json", absl::StrReplaceAll(kModel, {{"neg", "nag"}, {"reduce_sum", "total"}}));
  EXPECT_THAT(Do("inspect odd.json --json"),
              AllOf(HasSubstr(R"({"inputs":[{"name":"x","dtype":"float32","shape":[-1,2]},)"),
                    HasSubstr(R"("losses":[{"name":"loss"}])"),
                    HasSubstr(R"("unsupported_ops":["nag","total"])")));
  EXPECT_THAT(Do("inspect odd.json"), ::testing::ContainsRegex("unsupported.*nag.*total"));
}

TEST_F(Command, DescribesOps) {
  EXPECT_THAT(Do("ops"), AllOf(HasSubstr(" floormod"), Not(HasSubstr("pack_matrix"))));
  EXPECT_THAT(Do("ops add_n"), HasSubstr("mergeadd_bp"));
  EXPECT_THAT(Do("ops --json"), HasSubstr(R"({"name":"threshold","type":"float")"));
  ExpectBadInput("ops flormod", {"Did you mean \"floormod\""});
}

TEST_F(Command, TheReferenceOfOpsIsCurrent) {
  EXPECT_TRUE(Do("ops --markdown") == ContentsOf("docs/ops.md"))
      << "Run: build/flatgrad ops --markdown > docs/ops.md";
}

TEST_F(Command, SurvivesAClosedPipeAndReportsAFullDisk) {
  EXPECT_EQ(Shell("exec 3> >(true); wait $!; flatgrad ops >&3"), 0) << err_;
  EXPECT_EQ(err_, "");
  ExpectBadInput("ops >/dev/full", {"standard output"});
}

TEST_F(Command, KeepsTheOldFileWhenTheDiskFills) {
  Save("large.npy", {{"", Tensor::Zeros({kFloat32, {1000, 2}})}});
  folder_.Write("out.npz", "precious");
  const std::vector<std::string> before = folder_.List();
  EXPECT_EQ(Shell("ulimit -f 1; flatgrad run model.json -i large.npy --output x -o out.npz"), 2);
  EXPECT_THAT(err_, HasSubstr("out.npz: cannot write"));
  EXPECT_EQ(ContentsOf(folder_.Path("out.npz")), "precious");
  EXPECT_THAT(folder_.List(), ::testing::UnorderedElementsAreArray(before));
  ExpectBadInput("convert model.json /dev/full", {"/dev/full", "No space"});
}

TEST_F(Command, TrainsOnWhenItsReaderLeaves) {
  EXPECT_EQ(
      Shell("exec 3> >(true); wait $!; flatgrad train model.json --data x.npy -o out.npz >&3"), 0);
  EXPECT_LT(Saved("layer/w").at(0), 3);
}

TEST_F(Command, ReplacesAModelInPlaceButNeverAnotherKindOfInput) {
  const std::string inputs = ContentsOf(folder_.Path("in.npz"));
  std::filesystem::create_symlink("in.npz", folder_.Path("link.npz"));
  for (const std::string start :
       {"run model.json -i", "grad model.json -i", "train model.json --data"}) {
    ExpectBadInput(start + " in.npz -o link.npz", {"link.npz", "also an input"});
  }
  std::filesystem::create_symlink("in.npz", folder_.Path("link.fg"));
  for (const std::string call :
       {"check model.json --report", "bench model.json --trace", "grad model.json --emit"}) {
    ExpectBadInput(call + " link.fg -i in.npz", {"also an input"});
  }
  ExpectBadInput("check model.json -i x.npy --against in.npz --report in.npz", {"also an input"});
  ExpectBadInput("grad model.json -i in.npz --emit both -o both", {"its own"});
  ExpectBadInput("run model.json -i in.npz -o ./model.json", {"also an input"});
  ExpectBadInput("grad model.json -i x.npy --output layer/y --upstream in.npz -o in.npz",
                 {"also an input"});
  Do("convert model.json weights.npz");
  ExpectBadInput("run model.json -i in.npz --weights weights.npz -o weights.npz",
                 {"also an input"});
  ExpectBadInput("train model.json --data in.npz --weights weights.npz --metrics weights.npz -o o",
                 {"also an input"});
  EXPECT_EQ(ContentsOf(folder_.Path("in.npz")), inputs);
  const std::string printed = Do("run model.json -i in.npz");
  Do("convert model.json model.json");
  EXPECT_EQ(Do("run model.json -i in.npz"), printed);
}

TEST_F(Command, NamesAGitLfsPointerWhereverItIsGiven) {
  folder_.Write("pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
  for (const char* arguments :
       {"inspect pointer", "run model.json -i pointer --output loss",
        "run model.json --weights pointer", "train model.json --data pointer -o out.fg"}) {
    ExpectBadInput(arguments, {"pointer: ", "git lfs pull"});
  }
}

TEST_F(Command, ReadsTheJsonFormAsEditorsSaveIt) {
  const std::string printed = Do("run model.json -i in.npz");
  for (const std::string saving : {"iconv -t UTF-16", "sed 's/$/\\r/'", "tr '\\n' '\\r'",
                                   "{ printf '\\xEF\\xBB\\xBF// é\\n'; cat; }",
                                   "{ printf '\\xFE\\xFF'; iconv -t UTF-16BE; }"}) {
    EXPECT_EQ(Shell(saving + " <model.json >'mon modèle (2).JSON'"), 0);
    EXPECT_EQ(Do("run 'mon modèle (2).JSON' -i in.npz"), printed) << saving;
  }
}

TEST_F(Command, TrainsOnATableAndAnswersWithNames) {
  folder_.Write(
      "mes données.csv",
      "Côtés\n\nx;y;côté\n100,5;1;droit\n-100;0;gauche, loin\n90;0;droit\n-80;1;gauche, loin\n");
  EXPECT_THAT(Do("train classifier.json --data 'mes données.csv' --validate 'mes données.csv' "
                 "--epochs 40 --lr 0.1 -o sides.json"),
              AllOf(HasSubstr("2 classes"), HasSubstr("accuracy 100.00%")));
  folder_.Write("new.csv", "y,x\n1,-95\n0,95\n");
  EXPECT_THAT(Do("run sides.json -i new.csv"),
              ::testing::MatchesRegex("gauche, loin .[0-9.]+%.\ndroit .[0-9.]+%.\n"));
  ExpectBadInput("run sides.json -i new.csv --memory-limit 10", {"RESOURCE_EXHAUSTED"});
  Do("run sides.json -i <(gzip <new.csv) -o out.csv");
  EXPECT_THAT(
      ContentsOf(folder_.Path("out.csv")),
      ::testing::MatchesRegex("côté,probability\n\"gauche, loin\",[0-9.]+\ndroit,[0-9.]+\n"));
  EXPECT_THAT(Do("grad sides.json -i <(head -4 'mes données.csv')"), HasSubstr("head.w"));
  ExpectBadInput("run sides.json -i new.csv -o new.csv", {"also an input"});
  ExpectBadInput("run sides.json -i x.npy -o x.csv", {"x.csv", ".npz"});
}

TEST_F(Command, TrainsAsIfTheHeldOutRowsWereNotThere) {
  const std::string kept = "x,y,side\n3,1,right\n-1,0,left\n2,0,right\n";
  folder_.Write("kept.csv", kept);
  folder_.Write("all.csv", kept + "-900,70,left\n");
  const std::string train = "train classifier.json --no-shuffle --optimizer sgd --data ";
  Do(train + "kept.csv -o kept.npz");
  Do(train + "all.csv --validation-split 0.25 -o all.npz");
  for (const auto& [name, weights] : Load("kept.npz")) {
    EXPECT_TRUE(weights.Identical(Load("all.npz").at(name))) << name;
  }
}

constexpr char kTune[] = "train classifier.json --data points.npz --attach cross-entropy ";

TEST_F(Command, FineTunesANewHeadAndLeavesTheRest) {
  const std::string tune =
      absl::StrCat(kTune, "--new-head 2 --train 'head.*' --epochs 30 --batch 3 --lr 0.1 ");
  EXPECT_THAT(Do(tune + "--validate points.npz -o tuned.fg"),
              ::testing::ContainsRegex("18 weights on 5 samples.*epoch 30/30 .* accuracy 100.00%"));
  EXPECT_EQ(err_, "");
  Do("run tuned.fg -i x.npy -o out.npz");
  EXPECT_GT(Saved("p").at(1), 0.5);
  const std::string predicted = Do("run tuned.fg -i x.npy");

  Do(tune + "--threads 3 -o tuned.safetensors");
  Do("convert classifier.json first.npz");
  EXPECT_TRUE(Load("tuned.safetensors").at("body").Identical(Load("first.npz").at("body")));
  EXPECT_EQ(Do("run classifier.json --new-head 2 --weights tuned.safetensors -i x.npy"), predicted);
  EXPECT_THAT(Do("run classifier.json --new-head 2 --weights first.npz -i x.npy"),
              HasSubstr("[1,2]"));
  ExpectBadInput("run classifier.json --weights tuned.safetensors", {"tuned.safetensors", "[8,5]"});
  ExpectBadInput("run classifier.json --weights in.npz", {"in.npz", "no parameter is named like"});
  Do("train tuned.fg --data points.npz -o tuned.fg");  // On the loss that it now stores.
}

TEST_F(Command, GivesEachSamplesGradientsOfAWeightedLossThatItHasStored) {
  Do("convert classifier.json scored.fg --attach cross-entropy --class-weights 1,1,1,1,0 "
     "--loss-weight 2");
  Save("labels.npy", {{"", Array(kInt64, {1}, {0})}});
  Do("grad scored.fg -i x=x.npy -i labels=labels.npy --wrt head.b --per-sample -o out.npz");
  EXPECT_THAT(Load("out.npz").at("head.b").shape(), ElementsAre(1, 5));
  const std::vector<double> gradient = Saved("head.b");
  Do("run classifier.json -i x.npy -o out.npz");
  const std::vector<double> p = Saved("p");
  EXPECT_NEAR(gradient[1], 2 * p[1], 1e-6);
  Do("grad classifier.json -i x.npy --jacobian --wrt head.b -o out.npz");
  EXPECT_NEAR(Saved("head.b").at(1), -p[0] * p[1], 1e-6);
  Do("grad scored.fg -i x=x.npy -i labels=labels.npy --wrt head.b --hessian -o out.npz");
  EXPECT_NEAR(Saved("head.b").at(1), -2 * p[0] * p[1], 1e-6);
  ExpectBadInput("convert classifier.json scored.fg --attach cross-entropy --class-weights 1,x",
                 {"--class-weights", "\"x\""});
  ExpectBadInput("convert classifier.json scored.npz --attach l1", {".fg"});
}

TEST_F(Command, TakesOneStepOfSgdAsGradSays) {
  Do("train model.json --data x.npy --optimizer sgd --lr 0.25 --no-shuffle -o out.npz");
  EXPECT_THAT(Saved("layer/w"), ElementsAre(3 - 6 * 0.25, -1 + 8 * 0.25));
  Save("y.npy", {{"", Array(kInt64, {1}, {4})}});
  Do("grad classifier.json -i x=x.npy -i y=y.npy --attach cross-entropy --labels y "
     "--freeze 'head.w' -o out.npz");
  std::vector<double> wanted = Saved("head.b");
  EXPECT_EQ(Load("out.npz").size(), 2);
  wanted[4] += 1;
  Do("run classifier.json -i x.npy -o out.npz");
  EXPECT_THAT(Saved("p"), ::testing::Pointwise(::testing::DoubleNear(1e-6), wanted));
}

TEST_F(Command, RefusesToTrainInVain) {
  const std::string tune = kTune;
  ExpectBadInput(tune + "-o lost/out.fg", {"lost/out.fg"});
  EXPECT_EQ(out_, "");
  ExpectBadInput(tune + "-o out.sdz", {"out.sdz", "cannot save a graph"});
  ExpectBadInput(tune + "--validate in.npz -o out.fg", {"--validate", "\"labels\""});
  ExpectBadInput(tune + "--freeze '*' -o out.fg", {"no float parameter"});
  ExpectBadInput(tune + "--labels y -o out.fg", {"\"y\"", "also hold \"labels\""});
  Save("high.npy", {{"", Array(kInt64, {5}, {1, 2, 3, 4, 5})}});
  ExpectBadInput(tune + "--data labels=high.npy -o out.fg", {"label 5", "5 classes"});
  ExpectBadInput("train classifier.json --data points.npz -o out.fg", {"--attach"});
}

TEST_F(Command, GivesProductsOfTheJacobianAndTheHessian) {
  Save("v.npz", {{"layer/w", Array(kFloat64, {2}, {1, 10})}});
  Do("grad model.json -i in.npz --jvp v.npz --output layer/y -o out.npz");
  EXPECT_THAT(Saved("layer/y"), ElementsAre(1, 20));
  Do("grad model.json -i in.npz --hvp v.npz -o out.npz --emit emitted.fg");
  EXPECT_THAT(Saved("layer/w"), ElementsAre(2, 80));
  Do("run emitted.fg -i x=x.npy -i layer/w.tangent=v.npz --output layer/w.hvp -o out.npz");
  EXPECT_THAT(Saved("layer/w.hvp"), ElementsAre(2, 80));
  ExpectBadInput("grad model.json -i in.npz --hvp v.npz --wrt x --wrt layer/w",
                 {"direction", "\"x\""});
  ExpectBadInput("grad model.json -i in.npz --hvp layer/w=x.npy", {"one shape"});
}

TEST_F(Command, BoundsALoopThatNeverEnds) {
  folder_.Write("endless.json", R"({"inputs": [{"name": "x"}], "outputs": ["y"],
    "nodes": [{"op": "while", "inputs": ["", "x"], "outputs": ["z", "y"],
               "attrs": {"cond": "sum", "body": "twice"}}],
    "functions": [{"name": "twice", "inputs": [{"name": "x"}], "outputs": ["x", "x"]},
                  {"name": "sum", "inputs": [{"name": "x"}], "outputs": ["s"],
                   "nodes": [{"op": "reduce_sum", "inputs": ["x"], "outputs": ["s"]}]}]})");
  for (const std::string verb : {"run", "grad --wrt x", "grad --wrt x --upstream x.npy"}) {
    ExpectBadInput(verb + " -i x.npy --max-iterations 50 endless.json", {"\"z\"", "50 iterations"});
  }
  folder_.Write("x.csv", "1,2\n3,4\n");
  ExpectBadInput("run -i x.csv --max-iterations 50 endless.json", {"\"z\"", "50 iterations"});
}

TEST_F(Command, RefusesAHugeLoopCountByDefault) {
  folder_.Write("long.json", R"({"inputs": [{"name": "x"}], "outputs": ["y"],
    "constants": [{"name": "n", "dtype": "int64", "shape": [], "values": [2000001]}],
    "nodes": [{"op": "while", "inputs": ["n", "x"], "outputs": ["y"], "attrs": {"body": "same"}}],
    "functions": [{"name": "same", "inputs": [{"name": "x"}], "outputs": ["x"]}]})");
  ExpectBadInput("run -i x.npy long.json", {"\"y\"", "2000000 iterations", "--max-iterations"});
}

TEST_F(Command, TrainsThePhysicsInformedSampleToItsKnownSolution) {
  std::vector<double> times(64);
  for (size_t index = 0; index < times.size(); ++index)
    times[index] = static_cast<double>(index) / 16;
  Save("t.npy", {{"", Array(kFloat32, {64, 1}, times)}});
  std::filesystem::copy("samples/oscillator.json", folder_.Path("sample.json"));
  Do("train sample.json --data t.npy --epochs 3000 --lr 0.01 --schedule cosine -o out.fg");
  Do("run out.fg -i t.npy -o out.npz");
  const std::vector<double> u = Saved("u");
  for (size_t index = 0; index < times.size(); ++index) {
    const double t = times[index];
    EXPECT_NEAR(u[index], std::exp(-t) * (std::cos(2 * t) + std::sin(2 * t) / 2), 1e-2);
  }
}

TEST_F(Command, TrainsTheSampleNetwork) {
  Tensor pictures = Tensor::Zeros({kUInt8, {10, 28, 28}});
  for (int i = 0; i < 10 * 28; ++i) pictures.Set(i / 28 * (784 + 28) + i % 28, 255);
  Save("rows.npz",
       {{"pictures", pictures}, {"labels", Array(kUInt8, {10}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9})}});
  std::filesystem::copy("samples/fashion_mnist.json", folder_.Path("sample.json"));
  EXPECT_THAT(Do("train sample.json --data rows.npz --validate rows.npz --epochs 20 -o out.fg"),
              HasSubstr("accuracy 100.00%"));
}

TEST_F(Command, ChecksAModelAndSavesWhatItFinds) {
  EXPECT_THAT(Do("check model.json -i x.npy --json"), HasSubstr(R"("faults": [])"));
  Do("grad model.json -i x.npy -o ours.npz");
  Do("check model.json -i x.npy --against ours.npz");
  EXPECT_EQ(Shell("flatgrad check model.json -i x.npy --against layer/y.grad=x.npy"), 1);
  EXPECT_THAT(out_, HasSubstr(R"(mismatch at node "squares")"));

  folder_.Write("sample.json", ContentsOf("samples/debugging/wrong_factor.json"));
  EXPECT_EQ(Shell("flatgrad check sample.json --report page.html --extract new/faults"), 1);
  EXPECT_THAT(ContentsOf(folder_.Path("page.html")), HasSubstr("second/out"));
  EXPECT_EQ(Shell("flatgrad check new/faults/fault-1.fg"), 1);
  EXPECT_THAT(out_, HasSubstr(R"(wrong_gradient at node "second/out")"));

  ExpectBadInput("check model.json --report none.html", {"no array", R"("x")"});
  ExpectBadInput("check sample.json --extract x.npy", {"x.npy", "folder"});
  ExpectBadInput("check model.json -i x.npy --against x.npy", {"NAME=FILE"});
}

}  // namespace
}  // namespace flatgrad

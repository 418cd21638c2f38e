#include "base/random.h"
#include "graph/stored_training.h"
#include "io/archives/zip.h"
#include "ops/vocabulary/vocabulary.h"
#include "tests/graph/helpers.h"
#include "tests/io/models/samediff/flat_model.h"

namespace flatgrad::importers::samediff {
namespace {

using namespace std::string_literals;

const NamedTensors& Fed() {
  static const NamedTensors kFed = {{"x", Tensor::FromDoubles({kFloat64, {1, 2}}, {1, 10})}};
  return kFed;
}

FlatModel Layer() {
  FlatModel model;
  model.AddInput("x");
  model.AddLeaf("w", VarType::Variable,
                Tensor::FromDoubles({kFloat64, {2, 3}}, {1, 2, 3, 4, 5, 6}));
  model.AddNodes("y = mmul x w");
  return model;
}

std::vector<double> YOf(std::string bytes) {
  return RunOutputs(ReadBytes(std::move(bytes)), {"y"}, Fed())[0].ToDoubles();
}

absl::Status StatusOf(std::string bytes) {
  return Guarded([&] { ReadBytes(std::move(bytes)); });
}

std::vector<std::string> OutputsOf(const Graph& graph) {
  std::vector<std::string> names;
  for (const ValueId output : graph.outputs) names.push_back(graph.NameOf(output));
  return names;
}

std::string BigEndian(uint64_t value, int bytes) {
  std::string text;
  while (bytes-- > 0) text.push_back(static_cast<char>(value >> (8 * bytes)));
  return text;
}

std::string Shard(const std::string& graph, const std::string& arrays = "",
                  const std::string& manifest = "") {
  return absl::StrCat("SDNB", BigEndian(1, 4), BigEndian(32 + graph.size() + arrays.size(), 8),
                      BigEndian(manifest.size(), 8), BigEndian(32, 8), graph, arrays, manifest);
}

std::string Archive(const std::vector<std::string>& shards) {
  std::vector<ZipEntry> entries = {{"notes.txt", {SharedBytes::Own("no shard")}}};
  for (const std::string& shard : shards) {
    entries.push_back({absl::StrCat("part", entries.size()), {SharedBytes::Own(shard)}});
  }
  std::string bytes;
  WriteZip(entries, [&](absl::string_view piece) { absl::StrAppend(&bytes, piece); });
  return bytes;
}

// A LinkedHashMap from "w" to a Pair of two Longs, as Java's ObjectOutputStream lays it out.
std::string JavaManifest(uint64_t offset, uint64_t bytes) {
  const auto text = [](const std::string& letters) {
    return BigEndian(letters.size(), 2) + letters;
  };
  const auto type = [&](const std::string& name, int flags, int count, const std::string& fields) {
    return absl::StrCat("r", text(name), BigEndian(7, 8), BigEndian(flags, 1), BigEndian(count, 2),
                        fields, "x");
  };
  const auto handle = [](int index) { return "q" + BigEndian(0x7E0000 + index, 4); };
  return absl::StrCat(
      "\xAC\xED\0\5s"s, type("java.util.LinkedHashMap", 2, 1, "Z" + text("accessOrder")),
      type("java.util.HashMap", 3, 2, "F" + text("loadFactor") + "I" + text("threshold")), "p",
      BigEndian(0x3F400000, 4), BigEndian(12, 4), "w\x08", BigEndian(16, 4), BigEndian(1, 4), "t",
      text("w"), "s",
      type("org.nd4j.common.primitives.Pair", 2, 2,
           "L" + text("key") + "t" + text("Ljava/lang/Object;") + "L" + text("value") + handle(5)),
      "ps", type("java.lang.Long", 2, 1, "J" + text("value")), type("java.lang.Number", 2, 0, ""),
      "p", BigEndian(offset, 8), "s", handle(7), BigEndian(bytes, 8), "x\0"s);
}

TEST(SameDiffReader, ReadsArraysInEitherOrder) {
  EXPECT_THAT(YOf(Layer().Bytes()), ElementsAre(41, 52, 63));
  EXPECT_THAT(YOf(Layer().Bytes(Layout::kColumnMajor)), ElementsAre(21, 43, 65));
}

TEST(SameDiffReader, TrainsOnlyFloatVariablesAndLetsAPlaceholderHaveAValue) {
  FlatModel model = Layer();
  model.variables[0].values = Fed().at("x");
  model.AddLeaf("step", VarType::Variable, Tensor::Scalar(kInt32, 3));
  model.AddLeaf("frozen", VarType::Constant, Tensor::Scalar(kFloat32, 3));
  const Graph graph = model.Read();
  EXPECT_THAT(graph.LeavesOf(LeafKind::kParameter), ElementsAre(graph.Find("w")));
  EXPECT_THAT(graph.LeavesOf(LeafKind::kInput), ElementsAre(graph.Find("x")));
  EXPECT_TRUE(graph.FindLeaf(graph.Find("x"))->data.Identical(Fed().at("x")));
}

TEST(SameDiffReader, OffersThePredictionAndNotTheLossAsItsOutput) {
  FlatModel model = Layer();
  model.AddInput("label");
  model.AddLeaf("one", VarType::Constant, Tensor::Scalar(kFloat64, 1));
  model.AddNodes("best places:int64 = top_k y i=[1]\n loss = mean_sqerr_loss best one label i=[3]");
  model.losses = {"loss"};
  const Graph graph = model.Read();
  EXPECT_THAT(OutputsOf(graph), ElementsAre("best"));
  EXPECT_THAT(graph.losses, ElementsAre(graph.Find("loss")));
}

TEST(SameDiffReader, NamesEveryUnsupportedOpAndRunsTheRest) {
  FlatModel model = Layer();
  model.AddNodes("a = cbow y\n b = pad a i=[7]\n c = ctc_beam b");
  const Graph graph = model.Read();
  EXPECT_THAT(runtime::Vocabulary(graph).UnknownOps(graph.Ancestors(graph.outputs)),
              ElementsAre("samediff::cbow", "samediff::ctc_beam",
                          "samediff::pad with 7 as integer argument 0"));
  EXPECT_THAT(YOf(model.Bytes()), ElementsAre(41, 52, 63));
}

TEST(SameDiffReader, NamesWhatIsInconsistent) {
  const auto with = [](absl::string_view nodes) {
    FlatModel model = Layer();
    model.AddNodes(nodes);
    return StatusOf(model.Bytes());
  };
  ExpectRefusal(with("z = tanh nothing"), {"node \"z\"", "no variable has the id (999, 0)"});
  ExpectRefusal(with("w = tanh y"), {"variable \"w\"", "same name"});
  ExpectRefusal(with("a = tanh b\n b = tanh a"), {"cycle"});
  ExpectRefusal(with("a = identity b\n b = identity a\n f t = switch a b"), {"cycle"});
  FlatModel model = Layer();
  model.losses = {"cost"};
  ExpectRefusal(StatusOf(model.Bytes()), {"loss \"cost\""});
  model = Layer();
  model.variables[1].values = {};
  ExpectRefusal(StatusOf(model.Bytes()), {"variable \"w\"", "no values"});
}

TEST(SameDiffReader, RefusesEveryCutAndSurvivesChangedBytes) {
  FlatModel model = Layer();
  model.AddNodes("p:bool = less y y\n f t = switch y p\n m = merge f t ^p");
  for (const std::string& bytes : {model.Bytes(), Shard(model.Bytes(Layout::kPlain))}) {
    constexpr size_t kPadding = 8;
    for (size_t size = 0; size + kPadding < bytes.size(); ++size) {
      EXPECT_FALSE(StatusOf(bytes.substr(0, size)).ok()) << size;
    }
    ExpectRefusal(StatusOf(bytes.substr(0, bytes.size() / 2)), {"cut"});
    int refused = 0;
    for (size_t at = 0; at < bytes.size(); ++at) {
      std::string changed = bytes;
      changed[at] = static_cast<char>(RandomBits(1, at));
      refused += StatusOf(changed).ok() ? 0 : 1;
    }
    EXPECT_GT(refused, std::ssize(bytes) / 4);
  }
}

TEST(SameDiffReader, TakesNoCustomOpForAPieceOfControlFlow) {
  for (const std::string op : {"switch", "merge", "enter", "exit", "carried", "loop"}) {
    FlatModel model = Layer();
    model.AddNodes("p:bool = less y y\n f t = switch y p\n z = " + op);
    model.nodes.back().type = OpType::Custom;
    EXPECT_EQ(std::ranges::count(model.Read().nodes, "samediff::" + op, &Node::op), 1) << op;
  }
}

TEST(SameDiffReader, RefusesTablesThatShareALongListBeforeItVerifiesThemAll) {
  flatbuffers::FlatBufferBuilder out;
  const std::vector names(1000, out.CreateString("x"));
  const std::vector variables(
      1000, schema::CreateFlatVariableDirect(out, 0, "x", 0, nullptr, 0, VarType::Array, &names));
  out.Finish(schema::CreateFlatGraphDirect(out, &variables));
  ExpectRefusal(StatusOf({reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize()}),
                {"fails verification"});
}

TEST(SameDiffArchive, ReadsShardsWithTheirArraysInsideOrAppended) {
  std::string arrays;
  const std::string graph = Layer().Bytes(Layout::kAppended, &arrays);
  for (const std::string& shard :
       {Shard(Layer().Bytes()), Shard(Layer().Bytes(Layout::kPlain)), Shard(graph, arrays)}) {
    EXPECT_THAT(YOf(shard), ElementsAre(41, 52, 63));
    EXPECT_THAT(YOf(Archive({shard})), ElementsAre(41, 52, 63));
  }
}

TEST(SameDiffArchive, FindsAnArrayThroughTheManifest) {
  const Tensor weights = Layer().variables[1].values;
  std::string graph = Layer().Bytes(Layout::kPlain);
  // Emptying the buffer leaves an array that only has a shape.
  const std::string arrays(weights.data<char>(), weights.bytes());
  graph.replace(graph.find(arrays) - 4, 4, 4, '\0');
  const std::string manifest = JavaManifest(32 + graph.size(), arrays.size());
  EXPECT_THAT(YOf(Archive({Shard(graph, arrays, manifest)})), ElementsAre(41, 52, 63));
  ExpectRefusal(StatusOf(Shard(graph, arrays, JavaManifest(1 << 20, arrays.size()))),
                {"variable \"w\""});
  ExpectRefusal(StatusOf(Shard(graph, arrays, "not Java")), {"manifest"});
}

TEST(SameDiffArchive, FindsAnUpdatersStateInTheShardOfItsVariable) {
  FlatModel graph = Layer();
  graph.training = R"({"updater": {"@class": "a.Nesterovs", "learningRate": 1, "momentum": 0.5}})";
  FlatModel weights = {.variables = {graph.variables[1]}};
  const Tensor velocity = std::exchange(graph.variables[1].values, {});
  weights.updater_states["w"] = {{"V", velocity}};
  const Graph read =
      ReadBytes(Archive({Shard(graph.Bytes()), Shard(weights.Bytes(Layout::kPlain))}));
  EXPECT_TRUE(StoredTrainingOf(read)->state.at("velocity").at("w").Identical(velocity));
}

TEST(SameDiffArchive, JoinsShardsInAnyOrderAndNamesAMissingOne) {
  FlatModel graph = Layer();
  const FlatModel weights = {.variables = {graph.variables[1]}};
  graph.variables[1].values = {};
  const std::string first = Shard(graph.Bytes());
  EXPECT_THAT(YOf(Archive({Shard(weights.Bytes(Layout::kPlain)), first})), ElementsAre(41, 52, 63));
  ExpectRefusal(StatusOf(Archive({first})), {"variable \"w\"", "shard is missing"});
  ExpectRefusal(StatusOf(Archive({})), {"holds no shard"});
}

}  // namespace
}  // namespace flatgrad::importers::samediff

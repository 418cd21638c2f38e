#include "io/models/model_file.h"

#include <bit>
#include <cmath>

#include "absl/strings/str_replace.h"
#include "base/random.h"
#include "flatbuffers/flexbuffers.h"
#include "graph/graph_builder.h"
#include "io/arrays/array_file.h"
#include "io/files/input_file.h"
#include "io/files/raw_tensor.h"
#include "io/models/fg/fg.h"
#include "io/models/fg/fg_layout.h"
#include "io/models/signature/signature_text.h"
#include "schema/graph_generated.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

using namespace std::string_literals;

constexpr char kVersion1[] = "tests/releases/1/small.fg";
constexpr char kVersion1Json[] = "tests/releases/1/small.json";

std::string Written(void (*write)(const Graph&, ByteSink), const Graph& graph) {
  std::string bytes;
  write(graph, [&](absl::string_view piece) { absl::StrAppend(&bytes, piece); });
  return bytes;
}

absl::StatusOr<Graph> Read(const std::string& bytes) { return ReadGraph(SharedBytes::Own(bytes)); }

std::vector<std::string> Names(const Graph& graph, absl::Span<const ValueId> values) {
  std::vector<std::string> names;
  for (const ValueId value : values) names.push_back(value == kNoValue ? "" : graph.NameOf(value));
  return names;
}

void ExpectSame(const Graph& got, const Graph& want) {
  EXPECT_EQ(got.name, want.name);
  EXPECT_EQ(got.metadata, want.metadata);
  EXPECT_EQ(Names(got, got.outputs), Names(want, want.outputs));
  EXPECT_EQ(Names(got, got.losses), Names(want, want.losses));
  for (const LeafKind kind : {LeafKind::kInput, LeafKind::kParameter, LeafKind::kConstant}) {
    ASSERT_EQ(Names(got, got.LeavesOf(kind)), Names(want, want.LeavesOf(kind)));
  }
  for (const Leaf& leaf : want.leaves) {
    const Leaf& twin = *got.FindLeaf(got.Find(want.NameOf(leaf.value)));
    EXPECT_TRUE(twin.dtype == leaf.dtype && twin.shape == leaf.shape &&
                twin.data.Identical(leaf.data) && twin.initializer == leaf.initializer)
        << want.NameOf(leaf.value);
  }
  ASSERT_EQ(got.nodes.size(), want.nodes.size());
  for (size_t i = 0; i < want.nodes.size(); ++i) {
    EXPECT_EQ(Describe(got.nodes[i]), Describe(want.nodes[i]));
    EXPECT_EQ(Names(got, got.nodes[i].inputs), Names(want, want.nodes[i].inputs));
    EXPECT_EQ(Names(got, got.nodes[i].outputs), Names(want, want.nodes[i].outputs));
    EXPECT_TRUE(got.nodes[i].attrs == want.nodes[i].attrs) << got.nodes[i].attrs.ToString();
  }
  ASSERT_EQ(got.functions.size(), want.functions.size());
  for (size_t i = 0; i < want.functions.size(); ++i)
    ExpectSame(got.functions[i], want.functions[i]);
}

void ExpectExactRoundTrips(GraphBuilder builder) {
  const Graph graph = ValueOrFail(std::move(builder).Build());
  ExpectSame(ValueOrFail(Read(Written(WriteFg, graph))), graph);
  ExpectSame(ValueOrFail(Read(Written(WriteFgJson, graph))), graph);
}

Tensor RandomBitPatterns(DType dtype, int64_t size) {
  Tensor tensor = Tensor::Uninitialized({dtype, {size}});
  for (int64_t i = 0; i < tensor.bytes(); ++i) {
    tensor.mutable_data<uint8_t>()[i] = RandomBits(size, i) % (dtype == kBool ? 2 : 256);
  }
  return tensor;
}

TEST(RoundTrip, KeepsEveryBitOfEveryDType) {
  GraphBuilder builder;
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    // Many small tensors, since one odd NaN sends a whole tensor to "bytes".
    for (int size = 0; size < 40; ++size) {
      builder.Constant(absl::StrCat(NameOf(dtype), "/", size), RandomBitPatterns(dtype, size));
    }
    builder.Parameter(NameOf(dtype), RandomBitPatterns(dtype, 3000));
    builder.Constant(absl::StrCat(NameOf(dtype), " edges"),
                     Tensor::FromDoubles({dtype, {2, 4}}, {-0.0, HUGE_VAL, -HUGE_VAL, std::nan(""),
                                                           5e-324, 1e-45, 0x1.fffffep127, 0x1p53}));
  }
  // The float whose shortest digits round to its neighbour when they are read as a double.
  builder.Constant("twice", Tensor::Scalar(kFloat32, 7.038531e-26F));
  builder.Constant("minus NaN", Tensor::Scalar(kFloat64, -std::nan("")));
  ExpectExactRoundTrips(std::move(builder));
}

TEST(RoundTrip, KeepsWhatInputsDeclareApartFromWhatTheyLeaveOpen) {
  const Tensor rows = Tensor::Zeros({kFloat32, {100, 2}});
  GraphBuilder builder;
  builder.Input("anything");
  builder.Parameter("waiting", {kFloat16, {3, 0}}, "normal");
  builder.Input("any shape", kBool);
  builder.Input("scalar", std::nullopt, Shape{});
  builder.Input("empty, with no default", kInt8, Shape{0});
  builder.Input("empty default", kInt8, Shape{0}, Tensor::Zeros({kInt8, {0}}));
  builder.Input("exact default", kFloat32, rows.shape(), rows);
  builder.Input("open default", std::nullopt, Shape{kAnySize, 2}, rows);
  ExpectExactRoundTrips(std::move(builder));
}

TEST(RoundTrip, KeepsAttributesAndTheirTypes) {
  const auto odd_nan = std::bit_cast<double>(0xFFF8000000000123U);
  GraphBuilder builder;
  builder.Apply("op", {}, "y",
                {{"bool", false},
                 {"int", int64_t{INT64_MIN}},
                 {"whole float", 2.0},
                 {"float", 0.1},
                 {"minus zero", -0.0},
                 {"nan", std::nan("")},
                 {"odd nan", odd_nan},
                 {"infinity", HUGE_VAL},
                 {"string", "NaN \"true\"\n\0."s},
                 {"values", true},
                 {"", Ints{}},
                 {"ints", Ints{1, -300, INT64_MAX}},
                 {"floats", std::vector<double>{1, 1e300, -HUGE_VAL, odd_nan}},
                 {"strings", std::vector<std::string>{"", "é", std::string(300, 'x')}}});
  ExpectExactRoundTrips(std::move(builder));
}

TEST(RoundTrip, KeepsOddNamesAndLeftOutOperands) {
  GraphBuilder builder;
  for (const std::string& name : {"entrée/x:0"s, "输出 😀"s, "\"\\\t'//"s, "a\0b"s, "\xFF"s}) {
    builder.AddNode("op", {"", builder.Input(name)}, {"", name + "'"}, {}, name);
    builder.SetMetadata(absl::StrReplaceAll(name, {{"\0"s, ""}}), name);
    builder.Output(name);
    builder.Loss(name + "'");
  }
  ExpectExactRoundTrips(std::move(builder));
}

TEST(Fg, StillOpensAVersion1File) {
  const Graph graph = ValueOrFail(LoadGraph(kVersion1));
  ExpectSame(graph, ValueOrFail(LoadGraph(kVersion1Json)));
  EXPECT_EQ(Written(WriteFgJson, graph), ContentsOf(kVersion1Json));
}

TEST(Fg, UsesLargeTensorsWhereTheyLie) {
  const SharedBytes file = ReadFile(kVersion1);
  const Tensor block = ValueOrFail(ReadGraph(file)).leaves.back().data;
  EXPECT_TRUE(block.data<char>() > file.view.begin() && block.data<char>() < file.view.end());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(block.data()) % 64, 0);
}

TEST(Fg, ReadsFromMisalignedMemory) {
  const SharedBytes shifted = SharedBytes::Own(" " + ContentsOf(kVersion1)).Part(1);
  ExpectSame(ValueOrFail(ReadGraph(shifted)), ValueOrFail(LoadGraph(kVersion1)));
}

TEST(Fg, RefusesEveryCutAndEveryFlipThatMatters) {
  const std::string whole = ContentsOf(kVersion1);
  const Graph graph = ValueOrFail(Read(whole));
  for (size_t at = 8; at < whole.size(); ++at) {
    ExpectRefusal(Read(whole.substr(0, at)).status(), {"cut short"});
    std::string damaged = whole;
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << at % 8));
    if (const auto read = Read(damaged); read.ok()) ExpectSame(*read, graph);  // It hit padding.
  }
}

TEST(Fg, VerifiesTheFlatBufferEvenIfItsChecksumMatches) {
  const std::string whole = ContentsOf(kVersion1);
  const size_t trailer_at = whole.size() - sizeof(FgTrailer);
  auto trailer = ScalarAt<FgTrailer>(whole, trailer_at);
  int malformed = 0;
  for (size_t at = 8; at < trailer.flatbuffer_bytes; ++at) {
    std::string damaged = whole.substr(0, trailer_at);
    damaged[at] = static_cast<char>(~damaged[at]);
    trailer.flatbuffer_checksum = FgChecksum({damaged.data(), trailer.flatbuffer_bytes});
    const absl::Status status = Read(absl::StrCat(damaged, BytesOfScalar(trailer))).status();
    malformed += status.message() == "it is not a well-formed .fg file" ? 1 : 0;
  }
  EXPECT_GT(malformed, trailer.flatbuffer_bytes / 4);  // Offsets and sizes fill most of it.
}

std::string WithTrailer(absl::string_view flatbuffer) {
  return absl::StrCat(flatbuffer,
                      BytesOfScalar(FgTrailer{flatbuffer.size(), FgChecksum(flatbuffer)}));
}

TEST(Fg, RefusesNodesThatAllShareOneLongListBeforeItVerifiesThem) {
  constexpr size_t kCount = 2000;
  flatbuffers::FlatBufferBuilder out;
  const auto inputs = out.CreateVector(std::vector(kCount, out.CreateString("x")));
  const auto nodes = out.CreateVector(std::vector(kCount, schema::CreateNode(out, 0, inputs)));
  schema::GraphBuilder graph(out);
  graph.add_nodes(nodes);
  schema::FinishGraphBuffer(out, graph.Finish());
  const auto* start = reinterpret_cast<const char*>(out.GetBufferPointer());
  ExpectRefusal(Read(WithTrailer({start, out.GetSize()})).status(), {"unfolds"});
}

// A graph of one node, with these attributes.
absl::StatusOr<Graph> ReadWithAttrs(const std::vector<uint8_t>& attrs) {
  flatbuffers::FlatBufferBuilder out;
  const auto name = out.CreateString("y");
  const auto outputs = out.CreateVector(&name, 1);
  out.ForceVectorAlignment(attrs.size(), 1, sizeof(double));
  const auto node = schema::CreateNode(out, name, 0, outputs, out.CreateVector(attrs));
  const auto nodes = out.CreateVector(&node, 1);
  schema::GraphBuilder graph(out);
  graph.add_nodes(nodes);
  schema::FinishGraphBuffer(out, graph.Finish());
  return Read(WithTrailer({reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize()}));
}

TEST(Fg, ReadsAttributesThatShareTheirStrings) {
  const std::vector<std::string> words(200, "same");
  flexbuffers::Builder flex(0, flexbuffers::BUILDER_FLAG_SHARE_ALL);
  flex.Map([&] {
    flex.Vector("words", [&] {
      for (const std::string& word : words) flex.String(word);
    });
  });
  flex.Finish();
  EXPECT_EQ(ValueOrFail(ReadWithAttrs(flex.GetBuffer())).nodes[0].attrs, (Attrs{{"words", words}}));
}

TEST(Fg, RefusesAttributesThatAllShareOneLongListBeforeItVerifiesThem) {
  constexpr int kCount = 2000;
  flexbuffers::Builder flex;
  flex.Vector([&] {
    flex.Vector([&] {
      for (int i = 0; i < kCount; ++i) flex.Int(i);
    });
    for (int i = 0; i < kCount; ++i) flex.ReuseValue(flex.LastValue());
  });
  flex.Finish();
  ExpectRefusal(ReadWithAttrs(flex.GetBuffer()).status(), {"unfolds"});
}

TEST(Fg, RefusesAListThatHoldsItself) {
  constexpr uint8_t kList = flexbuffers::FBT_VECTOR << 2;
  ExpectRefusal(ReadWithAttrs({1, 0, kList, 2, kList, 1}).status(), {"well-formed"});
}

TEST(Fg, RefusesKeysThatAreOutOfOrder) {
  Graph graph;
  graph.metadata = {{"first", "1"}, {"second", "2"}};
  std::string bytes = Written(WriteFg, graph);
  bytes.resize(ScalarAt<FgTrailer>(bytes, bytes.size() - sizeof(FgTrailer)).flatbuffer_bytes);
  EXPECT_TRUE(Read(WithTrailer(bytes)).ok());
  ExpectRefusal(Read(WithTrailer(absl::StrReplaceAll(bytes, {{"first", "third"}}))).status(),
                {"metadata is damaged"});
}

TEST(Json, LoadsAsWindowsEditorsSaveIt) {
  const std::string text = absl::StrReplaceAll(ContentsOf(kVersion1Json), {{"\n", "\r\n"}});
  ExpectSame(ValueOrFail(Read("\xEF\xBB\xBF\r\n" + text)), ValueOrFail(LoadGraph(kVersion1)));
}

TEST(Json, LoadsAsPythonWritesIt) {
  const Graph graph = ValueOrFail(Read(R"({
    "inputs": [{"name": "\u00e9\ud83d\ude00 NaN", "dtype": null, "shape": null}], "losses": null,
    "constants": [{"name": "c", "dtype": "float32", "shape": [3], "values": [NaN, Infinity, -Infinity]},
                  {"name": "mask", "dtype": "bool", "shape": [2], "values": [true, false]}],
    "nodes": [{"op": "f", "outputs": ["y"], "name": null,
               "attrs": {"a": NaN, "b": [Infinity, -Infinity, 1], "c": null, "d": 1e-05}}]})"));
  EXPECT_EQ(graph.NameOf(graph.leaves[0].value), "é😀 NaN");
  EXPECT_FALSE(graph.leaves[0].dtype || graph.leaves[0].shape);
  EXPECT_THAT(graph.leaves[1].data.ToDoubles(), ElementsAre(testing::IsNan(), HUGE_VAL, -HUGE_VAL));
  EXPECT_THAT(graph.leaves[2].data.ToDoubles(), ElementsAre(1, 0));
  EXPECT_EQ(graph.nodes[0].attrs.ToString(), "a=nan b=[inf,-inf,1] d=1e-05");
}

TEST(Json, NamesTheTensorAndTheCauseOfAMistakeInIt) {
  const std::pair<std::string, std::string> mistakes[] = {
      {R"("dtype": "float32", "shape": [2, 3], "values": [1, 2])", "needs 6 values, but has 2"},
      {R"("dtype": "int8", "shape": [1099511627776, 1099511627776], "values": [1])", "too large"},
      {R"("dtype": "int8", "shape": [2], "values": [1, 128])", "element 1 is 128"},
      {R"("dtype": "uint64", "shape": [], "ints": [-1])", "uint64 cannot hold"},
      {R"("dtype": "int64", "shape": [], "uints": [9223372036854775808])", "int64 cannot hold"},
      {R"("dtype": "int32", "shape": [], "values": [1.5])", "int32 cannot hold"},
      {R"("dtype": "int32", "shape": [], "values": [NaN])", "int32 cannot hold"},
      {R"("dtype": "bool", "shape": [], "values": [2])", "bool cannot hold"},
      {R"("dtype": "float16", "shape": [], "values": [70000])", "float16 cannot hold"},
      {R"("dtype": "int64", "shape": [], "values": [9007199254740993])", "under \"ints\""},
      {R"("dtype": "float32", "shape": [1], "bytes": [0, 60])", "size of float16[1]"},
      {R"("dtype": "float32", "shape": [], "values": [1], "ints": [1])", "more than one"},
      {R"("dtype": "flaot32", "shape": [], "values": [1])", "Did you mean \"float32\"?"},
      {R"("dtype": "float32", "shape": [-1], "values": [1])", "negative"},
      {R"("dtype": "float32", "values": [1])", "no \"shape\""},
      {R"("dtype": "float32", "shape": [])", "no \"values\""},
      {R"("dtype": "float32", "shape": [], "initializer": "ones")", "only a parameter"}};
  for (const auto& [fields, cause] : mistakes) {
    ExpectRefusal(Read(R"({"constants": [{"name": "c", )" + fields + "}]}").status(),
                  {"constant \"c\"", cause});
  }
}

TEST(Json, NamesTheLineOrNodeAndTheCauseOfOtherMistakes) {
  const auto expect = [](const std::string& text, const std::vector<std::string>& words) {
    ExpectRefusal(Read(text).status(), words);
  };
  const auto with_attrs = [](const std::string& attrs) {
    return R"({"nodes": [{"op": "f", "outputs": ["y"], "attrs": )" + attrs + "}]}";
  };
  expect("{\n\n\"ouputs\": []}", {"line 3", "unknown field: ouputs", "Did you mean \"outputs\"?"});
  expect("{\"outputs\": [\n", {"line 2", "cut short"});
  expect("{\n\"name\": \"caf\xE9\"}", {"line 2", "UTF-8"});
  expect("{\n\"name\": “net”}", {"line 2", "curly quote"});
  expect("\xFF\xFE{\0}"s, {"line 1", "UTF-16"});
  expect(R"({"constants": [{"values": [[1]]}]})", {"line 1", "flat"});
  expect(R"({"version": 2})", {"version 2", "newer"});
  expect(R"({"nodes": [{"op": "f"}]})", {"nodes[0]", "no \"outputs\""});
  expect(R"({"functions": [{"name": "f", "nodes": [{"outputs": ["z"]}]}]})",
         {"function \"f\": node \"z\"", "no \"op\""});
  expect(with_attrs("[1]"), {"node \"y\"", "must be an object"});
  expect(with_attrs(R"({"pads": [[1, 2]]})"), {"node \"y\"", "\"pads\"", "flat list"});
  expect(with_attrs(R"({"seed": 18446744073709551615})"), {"\"seed\"", "does not fit in int64"});
  expect(with_attrs(std::string(100'000, '[')), {"depth"});
}

TEST(Json, RefusesEveryCutFile) {
  const std::string whole = ContentsOf(kVersion1Json);
  for (size_t size = 1; size < whole.size() - 1; ++size) {
    ASSERT_FALSE(Read(whole.substr(0, size)).ok()) << size;
  }
}

TEST(StoredSignature, IsRefusedIfItNestsDeeplyOrItsIntegersAreNone) {
  const auto read = [](const std::string& signature) {
    Graph graph;
    graph.metadata["onnx.flatgrad.data"] = signature;
    return Guarded([&] { TakeSignatureFromMetadata(graph); });
  };
  ExpectRefusal(read(absl::StrCat(R"({"inputs":)", std::string(200'000, '['),
                                  std::string(200'000, ']'), "}")),
                {"deeper than the limit of 64"});
  EXPECT_TRUE(read(R"({"text": {"longest": 512}})").ok());
  for (const char* number : {"1e300", "2.5", "18446744073709551615"}) {
    ExpectRefusal(read(absl::StrCat(R"({"text": {"longest":)", number, "}}")), {"no integer"});
  }
}

TEST(SaveGraph, ChoosesTheFormByExtensionAndMayReplaceItsOwnSource) {
  const ScratchFolder folder;
  const std::string path = folder.Write("model", ContentsOf(kVersion1));
  const Graph graph = ValueOrFail(LoadGraph(path));
  ASSERT_TRUE(SaveGraph(graph, path).ok());
  ASSERT_TRUE(SaveGraph(graph, path + ".json").ok());
  EXPECT_TRUE(LooksLikeFg(ContentsOf(path)));
  EXPECT_EQ(ContentsOf(path + ".json"), ContentsOf(kVersion1Json));
  ExpectSame(ValueOrFail(LoadGraph(path)), graph);
}

TEST(LoadGraph, SaysWhatAFileIsIfItIsNoModel) {
  const ScratchFolder folder;
  const auto expect = [](const std::string& path, const std::string& cause) {
    ExpectRefusal(LoadGraph(path).status(), {path + ": ", cause});
  };
  expect(folder.Path("missing"), "No such file");
  expect(folder.Path(""), "folder");
  expect(folder.Write("a", ""), "empty");
  expect(folder.Write("ort", "\x18...ORTM"), "Use the .onnx file");
  expect(folder.Write("b", "version https://git-lfs.github.com/spec/v1\n"), "Git LFS");
  expect(folder.Write("c", "<!DOCTYPE html>"), "web page");
  expect(folder.Write("d", "hello"), "not a model");
  expect("tests/io/fixtures/plain.npy", "file of arrays (.npy)");
  expect("tests/io/fixtures/dtypes.safetensors", "file of arrays (.safetensors)");
  ExpectRefusal(LoadArrayFile(kVersion1).status(), {kVersion1, "it is a model"});
}

}  // namespace
}  // namespace flatgrad

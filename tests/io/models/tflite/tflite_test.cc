// The right answers are LiteRT's, as data/record.py recorded them. Other models are edits of those.
#include "graph/signature.h"
#include "io/arrays/array_file.h"
#include "io/models/model_file.h"
#include "io/models/tflite/file/elements.h"
#include "io/models/tflite/writer.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/heads/new_head.h"
#include "runtime/transform/values/feed.h"
#include "tests/fuzz/seeds.h"
#include "tests/graph/helpers.h"
#include "tests/support/checks.h"

namespace flatgrad::importers::tflite {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

struct Recording {
  SharedBytes model;
  NamedTensors arrays;  // Its inputs and its results.
};

const std::map<std::string, Recording>& Recordings() {
  static const auto* const kAll = [] {
    auto* all = new std::map<std::string, Recording>;
    const ZipReader archive(InputFile::Open("tests/io/models/tflite/data/litert.zip"));
    for (size_t index = 0; index < archive.names().size(); index += 2) {
      const std::string& name = archive.names()[index];
      (*all)[name.substr(0, name.rfind('.'))] = {
          archive.Read(index),
          OrRefuse(ReadArrays(archive.Read(index + 1), [](auto) { return true; }))};
    }
    return all;
  }();
  return *kAll;
}

Graph Read(const std::string& name) { return OrRefuse(ReadGraph(Recordings().at(name).model)); }

NamedTensors InputsOf(const Graph& graph, const std::string& name) {
  NamedTensors inputs;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) continue;
    const std::string& input = graph.NameOf(leaf.value);
    inputs[input] = leaf.data ? leaf.data : Recordings().at(name).arrays.at(input);
  }
  return inputs;
}

Tensor ValueOf(const Graph& graph, const std::string& value, const NamedTensors& fed) {
  return runtime::SessionEvaluator().Prepare(graph, {graph.Find(value)})(fed)[0];
}

SharedBytes Edited(const std::string& name, absl::FunctionRef<void(File&, SubGraphT&)> edit) {
  File file(Recordings().at(name).model, "");
  edit(file, *file.model.subgraphs[0]);
  std::string bytes;
  WriteModel(file, file.Attachments(),
             [&](absl::string_view piece) { absl::StrAppend(&bytes, piece); });
  testing::KeepSeed("tflite", bytes);
  return SharedBytes::Own(bytes);
}

Graph WrittenBack(const Graph& graph) {
  const ScratchFolder folder;
  WriteTfliteWeights(graph, runtime::SessionEvaluator(), folder.Path("new.tflite"));
  return OrRefuse(LoadGraph(folder.Path("new.tflite")));
}

void ExpectNear(const Tensor& got, const Tensor& want, double tolerance) {
  ASSERT_EQ(got.type(), want.type());
  for (int64_t i = 0; i < want.size(); ++i)
    ASSERT_NEAR(got.DoubleAt(i), want.DoubleAt(i), tolerance) << "at " << i;
}

TEST(Tflite, GivesLiteRtsResults) {
  EXPECT_GT(Recordings().size(), 90U);
  for (const auto& [name, recording] : Recordings()) {
    SCOPED_TRACE(name);
    testing::KeepSeed("tflite", recording.model.view);
    const Graph graph = Read(name);
    const std::vector<Tensor> results = testing::RunPlan(graph, InputsOf(graph, name));
    for (size_t index = 0; index < results.size(); ++index) {
      const std::string& output = graph.NameOf(graph.outputs[index]);
      if (output.ends_with(".dequantized")) continue;
      const Tensor& want = recording.arrays.at(output);
      if (graph.Find(output + ".dequantized") != kNoValue) {
        ExpectNear(results[index], want, 1);  // LiteRT rounds twice.
      } else {
        // It also rounds the input of a product with dynamic-range weights.
        EXPECT_TRUE(testing::Close(results[index], want,
                                   name.ends_with("dynamic") ? 0.02
                                   : IsFloat(want.dtype())   ? 2e-5
                                                             : 0));
      }
    }
  }
}

TEST(Tflite, GivesGradientsThatMatchDifferences) {
  for (const char* name :
       {"lstm plain", "lstm coupled peepholes projection norms", "two_way_rnn merged",
        "three_steps_of SVDF", "L2_POOL_2D", "transposed_conv_3d same", "DYNAMIC_UPDATE_SLICE",
        "GATHER on axis 2 with batch axes 1", "branch taken", "COMPLEX_ABS"}) {
    SCOPED_TRACE(name);
    Graph graph = Read(name);
    NamedTensors fed = InputsOf(graph, name);
    for (Leaf& leaf : graph.leaves) {
      if (leaf.dtype != kFloat32) continue;
      Tensor& data = leaf.data ? leaf.data : fed[graph.NameOf(leaf.value)];
      data = data.Cast(*(leaf.dtype = kFloat64));
      if (leaf.kind == LeafKind::kInput) fed[graph.NameOf(leaf.value)] = data;
    }
    testing::ExpectGradientsMatchDifferences(graph, fed);
  }
}

TEST(Tflite, GoesOnFromAStateThatIsFed) {
  const Graph graph = Read("variable_in_a_loop");
  NamedTensors fed = InputsOf(graph, "variable_in_a_loop");
  const Tensor once = fed["total"] = ValueOf(graph, "total.next", fed);
  const Tensor twice = testing::RunPlan(graph, fed)[0];
  for (int64_t i = 0; i < 3; ++i)
    EXPECT_NEAR(twice.DoubleAt(i), once.DoubleAt(i) + 4 * fed["t1_4"].DoubleAt(i), 1e-5);
}

TEST(Tflite, NamesPortsByTheirSignatures) {
  const Graph graph =
      OrRefuse(ReadGraph(Edited("classifier float32", [](File& file, SubGraphT& main) {
        for (const char* key : {"other", "serving_default"}) {
          auto& entry = *file.model.signatures.emplace_back(std::make_unique<schema::EntryT>());
          entry.key = key;
          *entry.inputs.emplace_back(std::make_unique<schema::NamedTensorT>()) = {
              {}, "x", static_cast<uint32_t>(main.inputs[0])};
          *entry.outputs.emplace_back(std::make_unique<schema::NamedTensorT>()) = {
              {}, "y", static_cast<uint32_t>(main.outputs[0])};
        }
      })));
  EXPECT_THAT(graph.outputs, ElementsAre(graph.Find("y"), graph.Find("other/y")));
  EXPECT_THAT(graph.LeavesOf(LeafKind::kInput),
              ElementsAre(graph.Find("x"), graph.Find("other/x")));
  // They share their weights, but the two layers do not share their zeros.
  EXPECT_THAT(graph.LeavesOf(LeafKind::kParameter), SizeIs(4));
}

TEST(Tflite, ReadsScalingAndLabels) {
  const Graph graph = Read("classifier int8");
  const std::optional<PictureInput>& picture = graph.signature().preparation.picture;
  ASSERT_TRUE(picture);
  EXPECT_EQ(picture.value_or(PictureInput()).dtype, kInt8);
  EXPECT_THAT(picture.value_or(PictureInput()).scaling.deviation, ::testing::Each(127.5 / 128));
  const OutputMeaning& scores = graph.signature().ports.outputs.at(graph.NameOf(graph.outputs[1]));
  EXPECT_THAT(scores.classes.value_or(Stated<std::vector<std::string>>()).value,
              ElementsAre("north", "east", "south", "west"));
}

TEST(Tflite, WritesWhatTheGraphComputes) {
  for (const char* name :
       {"classifier float32", "classifier float16", "classifier dynamic", "classifier int8",
        "classifier uint8", "integer_lstm", "sparse_blocks", "weights_of_4_bits", "branch taken"}) {
    SCOPED_TRACE(name);
    Graph graph = Read(name);
    const NamedTensors fed = InputsOf(graph, name);
    const Tensor before = testing::RunPlan(graph, fed).back();
    EXPECT_TRUE(testing::RunPlan(WrittenBack(graph), fed).back().Identical(before));
    NamedTensors weights = runtime::WeightsOf(graph);
    for (auto& [key, tensor] : weights)
      tensor = testing::RandomTensor(tensor.type(), std::hash<std::string>()(key), -0.8, 0.8);
    runtime::SetWeights(graph, weights);
    const Tensor after = testing::RunPlan(graph, fed).back();
    EXPECT_FALSE(after.Identical(before));
    const Graph again = WrittenBack(graph);
    ExpectNear(testing::RunPlan(again, fed).back(), after,
               0.01);  // A bias is rounded only in the file.
    EXPECT_EQ(runtime::WeightsOf(again).size(), weights.size());
  }
}

TEST(Tflite, WidensAScaleForABiasThatWouldOverflow) {
  Graph graph = Read("classifier int8");
  NamedTensors weights = runtime::WeightsOf(graph);
  for (auto& [key, tensor] : weights)
    tensor = testing::RandomTensor(tensor.type(), 1, tensor.rank() == 1 ? 1e6 : 0,
                                   tensor.rank() == 1 ? 2e6 : 0);
  runtime::SetWeights(graph, weights);
  for (const auto& [key, tensor] : runtime::WeightsOf(WrittenBack(graph)))
    EXPECT_TRUE(testing::Close(tensor, weights.at(key), 1e-6));
}

TEST(Tflite, WritesANewHead) {
  for (const char* name :
       {"classifier float32", "classifier float16", "classifier int8", "classifier uint8"}) {
    SCOPED_TRACE(name);
    Graph graph = Read(name);
    runtime::ReplaceHead(graph, graph.outputs.back(), 3, /*seed=*/1, runtime::SessionEvaluator());
    const Graph again = WrittenBack(graph);
    const Tensor scores = testing::RunPlan(again, InputsOf(graph, name)).back();
    EXPECT_EQ(scores.shape(), (Shape{1, 3}));
    EXPECT_TRUE(
        testing::Close(scores, testing::RunPlan(graph, InputsOf(graph, name)).back(), 1e-6));
    const auto& classes =
        again.signature().ports.outputs.at(again.NameOf(again.outputs.back())).classes;
    EXPECT_THAT(classes.value_or(Stated<std::vector<std::string>>()).value,
                ElementsAre("0", "1", "2"));
  }
}

TEST(Tflite, RefusesToLoseWhatItDoesNotKnow) {
  Graph graph = Read("classifier float32");
  graph.AppendLeaf(LeafKind::kParameter, "extra", Tensor::Scalar(kFloat32, 1));
  ExpectRefusal(Guarded([&] { WrittenBack(graph); }), {"no place for \"extra\""});
  ExpectRefusal(Guarded([&] { RequireTfliteWritable(graph, runtime::SessionEvaluator()); }),
                {"no place for \"extra\""});
  graph.source = nullptr;
  ExpectRefusal(Guarded([&] { WrittenBack(graph); }), {"only with new weights"});
}

TEST(Tflite, RefusesOnlyTheRunThatNeedsAnUnknownOp) {
  const Graph graph = OrRefuse(ReadGraph(Edited("classifier float32", [](File& file, SubGraphT&) {
    *file.model.codes.back() = {{}, 32, "FlexMystery"};
  })));
  const NamedTensors fed = InputsOf(graph, "classifier float32");
  ExpectRefusal(Guarded([&] { testing::RunPlan(graph, fed); }), {"tflite::CUSTOM/FlexMystery"});
  EXPECT_EQ(ValueOf(graph, graph.NameOf(graph.nodes.back().inputs[0]), fed).shape(), (Shape{1, 4}));
}

TEST(Tflite, RefusesDamage) {
  const auto refusal = [](const char* name, absl::FunctionRef<void(File&, SubGraphT&)> edit) {
    return std::string(ReadGraph(Edited(name, edit)).status().message());
  };
  EXPECT_THAT(refusal("SOFTMAX", [](File&, SubGraphT&) {}), IsEmpty());
  EXPECT_THAT(refusal("SOFTMAX", [](File& file, SubGraphT&) { file.model.version = 4; }),
              HasSubstr("version 4"));
  EXPECT_THAT(refusal("SOFTMAX", [](File&, SubGraphT& main) { main.operators[0]->inputs = {7}; }),
              HasSubstr("tensor 7"));
  EXPECT_THAT(refusal("SOFTMAX", [](File&, SubGraphT& main) { main.inputs = {}; }),
              HasSubstr("before anything writes it"));
  EXPECT_THAT(refusal("SOFTMAX", [](File&, SubGraphT& main) { main.tensors[0]->shape.resize(33); }),
              HasSubstr("limit of 32 axes"));
  EXPECT_THAT(refusal("CONV_2D", [](File&, SubGraphT& main) { main.tensors.back()->shape = {7}; }),
              HasSubstr("bytes"));
  EXPECT_THAT(refusal("weights_of_4_bits",
                      [](File&, SubGraphT& main) { main.tensors[1]->quantization->axis = 1; }),
              HasSubstr("3 scales for axis 1"));
  EXPECT_THAT(refusal("sparse_blocks",
                      [](File&, SubGraphT& main) {
                        main.tensors[0]->sparsity->levels[1]->indices.AsIndices8()->values[2] = 2;
                      }),
              HasSubstr("sparse form"));
  EXPECT_THAT(refusal("sparse_blocks",
                      [](File&, SubGraphT& main) {
                        main.tensors[0]->shape = {4, 1 << 30};
                      }),
              HasSubstr("over the limit"));
  EXPECT_THAT(refusal("composite",
                      [](File&, SubGraphT& main) {
                        main.operators[0]->more_options.AsComposite()->subgraph = 0;
                      }),
              HasSubstr("call themselves"));
  const SharedBytes whole = Recordings().at("CONV_2D").model;
  for (size_t size = 8; size + 8 < whole.view.size(); size += 16) {
    ExpectRefusal(ReadGraph(whole.Part(0, size)).status(), {"cut short"});
  }
}

TEST(Tflite, RefusesOperatorsThatEachCopyALongList) {
  const SharedBytes bytes = Edited("SOFTMAX", [](File&, SubGraphT& main) {
    constexpr int kScales = 1 << 15;
    ArrayT& result = *main.tensors[main.outputs[0]];
    result.type = Type::Int8;
    result.shape = {kScales};
    SetGrid({Tensor::Zeros({kFloat32, {kScales}}), Tensor::Zeros({kInt8, {}}), 0}, result);
    main.operators[0]->inputs.resize(2000, main.outputs[0]);
    main.inputs.push_back(main.outputs[0]);
  });
  ExpectRefusal(ReadGraph(bytes).status(), {"scales and options expand to more than the limit"});
}

TEST(Tflite, PassesOverLabelsThatWouldFillTheMemory) {
  const File file(Recordings().at("classifier float32").model, "");
  const auto has_classes = [&](size_t blank_lines) {
    std::vector<ZipEntry> attachments = file.Attachments();
    for (ZipEntry& entry : attachments)
      entry.pieces.push_back(SharedBytes::Own(std::string(blank_lines, '\n')));
    std::string bytes;
    WriteModel(file, attachments, [&](absl::string_view piece) { absl::StrAppend(&bytes, piece); });
    const Graph graph = OrRefuse(ReadGraph(SharedBytes::Own(bytes)));
    return graph.signature().ports.outputs.at(graph.NameOf(graph.outputs[0])).classes.has_value();
  };
  EXPECT_TRUE(has_classes(1000));
  EXPECT_FALSE(has_classes(3 << 20));
}

TEST(Tflite, ReadsBuffersFromAFileBesideIt) {
  const ScratchFolder folder;
  folder.Write("weights.bin", std::string("....\0\0\x80\x3f\0\0\0\x40", 12));
  const auto load = [&](const char* path) {
    schema::ModelT model;
    model.version = 3;
    model.external_files.emplace_back(std::make_unique<schema::ExternalFileT>())->name = path;
    *model.external_buffers.emplace_back(std::make_unique<schema::ExternalBufferT>()) = {
        {}, 9, 0, 4, 8};
    SubGraphT& main = *model.subgraphs.emplace_back(std::make_unique<SubGraphT>());
    main.outputs = {0};
    main.tensors.emplace_back(std::make_unique<ArrayT>())->shape = {2};
    main.tensors[0]->external_buffer = 9;
    flatbuffers::FlatBufferBuilder builder;
    FinishModelBuffer(builder, schema::Model::Pack(builder, &model));
    return LoadGraph(
        folder.Write("model.tflite",
                     {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()}));
  };
  EXPECT_THAT(testing::RunPlan(ValueOrFail(load("weights.bin")), {})[0].ToDoubles(),
              ElementsAre(1, 2));
  ExpectRefusal(load("../weights.bin").status(), {"outside the model's folder"});
}

}  // namespace
}  // namespace flatgrad::importers::tflite

#include "graph/origin.h"

#include "runtime/debug/check.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "tests/io/models/onnx/module/exports.h"

namespace flatgrad {
namespace {

using ::testing::HasSubstr;

constexpr char kTorch[] = "/env/site-packages/torch/";

class Origins : public Exported {
 protected:
  Origins() { Input({2}, {1, -1}); }

  void AddTraced(const std::string& op, const Names& inputs, const std::string& traceback) {
    onnx::NodeProto& node = Add("n", op, inputs, "y");
    AddProperty(node, 9, "pkg.torch.onnx.name_scopes", "['', 'blocks.0', 'blocks.0.act', 'log']");
    AddProperty(node, 9, "pkg.torch.onnx.stack_trace", traceback);
  }

  // With the user's line inside one of PyTorch's, and that inside another of the user's.
  void AddUsual(const std::string& op = "Log", const Names& inputs = {"x"}) {
    AddTraced(
        op, inputs,
        absl::StrCat("File \"/torch/net.py\", line 18, in forward\n    x = block(x)\n",
                     "  File \"/torch/net.py\", line 10, in forward\n    h = s.act(\"x\")\n",
                     "  File \"", kTorch, "nn/modules/activation.py\", line 143, in forward\n",
                     "    return F.log(input)"));
  }

  static Origin First(const Graph& graph) {
    return graph.nodes.at(0).origin ? *graph.nodes[0].origin : Origin();
  }

  const Origin usual_ = {"blocks.0.act", "/torch/net.py:10", "h = s.act(\"x\")"};
};

TEST_F(Origins, AreTheInnermostLineOutsidePyTorch) {
  AddUsual();
  EXPECT_EQ(First(Load()), usual_);
}

TEST_F(Origins, AreALineOfPyTorchIfThereIsNoOther) {
  AddTraced("Log", {"x"},
            "File \"C:\\site-packages\\torch\\a.py\", line 2, in forward\n    f(x)\n"
            "  File \"C:\\site-packages\\torch\\b.py\", line 3, in forward\n    g(x)");
  EXPECT_EQ(First(Load()), (Origin{"blocks.0.act", "C:\\site-packages\\torch\\b.py:3", "g(x)"}));
}

TEST_F(Origins, ComeFromTheTracersStackUpToTheExport) {
  onnx::NodeProto& node = Add("/layer1/layer1.0/act/Log", "Log", {"x"}, "y");
  const std::string inner = absl::StrCat(kTorch, "nn/functional.py(1721): log\n");
  const std::string outer =
      absl::StrCat(kTorch, "jit/_trace.py(131): wrapper\nexport.py(5): <module>\n");
  node.set_doc_string(inner + "my (old)/net.py(10): forward\n" + outer);
  EXPECT_EQ(First(Load()), (Origin{"layer1.0.act", "my (old)/net.py:10"}));
  node.set_doc_string(inner + outer);
  EXPECT_EQ(First(Load()).source, absl::StrCat(kTorch, "nn/functional.py:1721"));
  node.set_doc_string("The logarithm (natural): of x");
  EXPECT_EQ(First(Load()), (Origin{"layer1.0.act"}));
}

TEST_F(Origins, ComeFromTheMarkedLineOfAScript) {
  Add("Log_0", "Log", {"x"}, "y")
      .set_doc_string(
          "  File \"net.py\", line 11\n    h = x\n    g = (h *\n         ~~~\n"
          "      2).log()\n      ~ <--- HERE\n    return g\n");
  EXPECT_EQ(First(Load()), (Origin{"", "net.py:11", "g = (h *"}));
}

TEST_F(Origins, AreLayersOnlyInAFileFromTensorFlow) {
  Add("StatefulPartitionedCall/model/dense_1/Log", "Log", {"x"}, "y");
  EXPECT_EQ(Load().nodes[0].origin, nullptr);
  model_.set_producer_name("tf2onnx");
  EXPECT_EQ(First(Load()), (Origin{"model.dense_1"}));
}

TEST_F(Origins, AreCutShortAndHarmlessInATerminal) {
  AddTraced("Log", {"x"}, "File \"\x1b[2J" + std::string(100'000, 'a') + ".py\", line 7, in f");
  const std::string words = Describe(Load().nodes[0]);
  EXPECT_LT(words.size(), 600);
  EXPECT_THAT(words, HasSubstr(" at \\x1b[2J"));
  EXPECT_THAT(words, HasSubstr("a.py:7)"));
}

TEST_F(Origins, SurviveEveryFormat) {
  AddUsual();
  const Graph graph = Load();
  const ScratchFolder folder;
  for (const char* name : {"origins.fg", "origins.json"}) {
    const std::string path = folder.Path(name);
    ASSERT_TRUE(SaveGraph(graph, path).ok());
    const Origin without_folder = {usual_.module, "net.py:10", usual_.code};
    EXPECT_EQ(First(ValueOrFail(LoadGraph(path))), without_folder) << name;
  }
  EXPECT_EQ(First(WrittenAndRead(graph)), usual_);
}

TEST_F(Origins, PassToPartners) {
  AddUsual();
  Graph graph = Load();
  runtime::AppendGradients(graph, runtime::SeedsFor(graph.outputs), {graph.Find("x")});
  const auto partner = std::ranges::find(graph.nodes, "log_bp", &Node::op);
  ASSERT_NE(partner, graph.nodes.end());
  EXPECT_EQ(partner->origin, graph.nodes[0].origin);
}

TEST_F(Origins, AreNamedByFindings) {
  AddUsual();
  const Graph graph = Load();
  const CheckResult result = ValueOrFail(Check(graph, graph.outputs, {{"x", x_}}));
  ASSERT_EQ(result.faults.size(), 1);
  EXPECT_EQ(result.faults[0].origin, usual_);
  EXPECT_EQ(First(*result.faults[0].reproduction), usual_);
  EXPECT_THAT(result.Text(), HasSubstr("node \"n\" (log in \"blocks.0.act\" at /torch/net.py:10)\n"
                                       "  > h = s.act(\"x\")\n"));
  EXPECT_THAT(result.Json(), HasSubstr("\"source\": \"/torch/net.py:10\""));
}

TEST_F(Origins, AreNamedByErrors) {
  AddFloats(model_, "w", {3}, {1, 2, 3});
  AddUsual("Add", {"x", "w"});
  const Graph graph = Load();
  EXPECT_THAT(std::string(Check(graph, graph.outputs, {{"x", x_}}).status().message()),
              HasSubstr("(add in \"blocks.0.act\" at /torch/net.py:10): cannot broadcast"));
}

}  // namespace
}  // namespace flatgrad

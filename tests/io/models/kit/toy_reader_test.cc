// A whole reader on the kit, for a format that is made up here: its container, its table, and the
// loop over its nodes. The results are worked out by hand.
#include <gmock/gmock.h>

#include "io/models/kit/rules.h"
#include "tests/graph/helpers.h"
#include "tests/support/checks.h"

namespace flatgrad::importers {
namespace {

using ::testing::ElementsAre;
using Names = std::vector<std::string>;

// The container. As in TFLite, each subgraph has names of its own, and may store weights.

struct ToyNode {
  std::string op;
  Names inputs;
  Names outputs;
  Attrs options;
  std::map<std::string, int> subgraphs;  // By their places in the model.
};

struct ToyGraph {
  Names inputs;
  std::map<std::string, double> weights;
  std::vector<ToyNode> nodes;
  Names outputs;
};

using ToyModel = std::vector<ToyGraph>;  // The first is the model itself.

// The table.

Value Affine(ForeignNode& node) {
  if (node.Take("saturate")) Unsupported("saturation");
  return node[0] * node.TakeRequired("scale").AsFloat() + node.Take("shift", 0.0).AsFloat();
}

Values SumAndDifference(ForeignNode& node) { return {node[0] + node[1], node[0] - node[1]}; }

Body ReadLoopBody(ForeignNode& node, const char* attribute) {
  const Subgraph subgraph = node.TakeSubgraph(attribute, node.inputs.size());
  return node.draft.AddBody(attribute, [&](Body& body) {
    for (size_t i = 0; i <= node.inputs.size(); ++i) {
      body.inputs.push_back(node.draft.AddInput(node.Fresh("input")));
    }
    body.outputs = subgraph.read({body.inputs.begin() + 1, body.inputs.end()});
  });
}

void While(ForeignNode& node) {
  Values operands = {Value()};  // No limit.
  Append(operands, node.inputs);
  node.AddControl("while", operands, node.outputs,
                  {ReadLoopBody(node, "cond"), ReadLoopBody(node, "body")});
}

constexpr Rule<> kRules[] = {
    {"MUL PRODUCT", "multiply"},
    {"LEAKY", "leaky_relu", [](ForeignNode& node) { node.Rename("slope", "alpha"); }},
    {"BELOW_TEN", +[](Value x) { return x < 10; }},
    {"HYPOT", +[](Value x, Value y) { return Sqrt(x * x + y * y); }},
    {"AFFINE", Affine},
    {"BUTTERFLY", SumAndDifference},
    {"WHILE", "", While},
};

// The reader.

class ToyReader {
 public:
  explicit ToyReader(ToyModel model) : model_(std::move(model)) { rules_.Add("toy", kRules); }

  Graph Read() {
    Values inputs;
    for (const std::string& name : model_[0].inputs) {
      inputs.push_back(draft_.AddInput(draft_.Named(name), kFloat64));
    }
    for (const Value y : AddGraph(model_[0], inputs)) draft_.graph.outputs.push_back(y.id);
    return draft_.Finish();
  }

 private:
  Values AddGraph(const ToyGraph& graph, const Values& inputs) {
    std::map<std::string, Value> values;
    for (size_t i = 0; i < inputs.size(); ++i) values[graph.inputs[i]] = inputs[i];
    const auto values_of = [&](const Names& names) {
      Values list;
      for (const std::string& name : names) {
        if (!values.contains(name)) values[name] = draft_.Fresh(name);
        list.push_back(values[name]);
      }
      return list;
    };
    for (const auto& [name, weight] : graph.weights) {
      draft_.AddStored(values_of({name})[0], LeafKind::kParameter,
                       Tensor::Scalar(kFloat64, weight));
    }
    for (const ToyNode& toy : graph.nodes) {
      ForeignNode node(draft_);
      node.name = toy.outputs[0];
      node.inputs = values_of(toy.inputs);
      node.outputs = values_of(toy.outputs);
      Translate(rules_.Find("toy", toy.op), "toy", toy.op, node, [&] {
        node.attrs = toy.options;
        for (const auto& [name, place] : toy.subgraphs) {
          const ToyGraph& inner = model_[place];
          node.subgraphs[name] = {inner.inputs,
                                  [&](const Values& x) { return AddGraph(inner, x); }};
        }
      });
    }
    return values_of(graph.outputs);
  }

  const ToyModel model_;
  Rulebook<> rules_;
  Allowance names_{4096, [](uint64_t limit) { Refuse("its names take over ", limit, " bytes"); }};
  Draft draft_{names_};
};

// The tests.

absl::StatusOr<Graph> Read(ToyModel model) {
  return Guarded([&] { return ToyReader(std::move(model)).Read(); });
}

absl::StatusOr<Graph> ReadOneNode(ToyNode node) {
  const Names outputs = node.outputs;
  return Read({{{"x"}, {}, {std::move(node)}, outputs}});
}

// Also holds the gradients against finite differences.
std::vector<double> ResultsAt(const Graph& graph, double x) {
  const NamedTensors fed = {{"x", Tensor::Scalar(kFloat64, x)}};
  testing::ExpectGradientsMatchDifferences(graph, fed);
  std::vector<double> results;
  for (const Tensor& y : testing::ExpectPlanMatchesReference(graph, fed, 1e-12)) {
    results.push_back(y.DoubleAt(0));
  }
  return results;
}

TEST(ImportersKit, FollowsEveryKindOfRow) {
  const Graph graph = OrRefuse(Read({{{"x"},
                                      {{"w", 4}},
                                      {{"HYPOT", {"x", "w"}, {"h"}},
                                       {"BUTTERFLY", {"x", "h"}, {"sum", "gap"}},
                                       {"LEAKY", {"gap"}, {"leaked"}, {{"slope", 0.25}}},
                                       {"AFFINE", {"sum"}, {"y"}, {{"scale", 2}, {"shift", 1}}},
                                       {"PRODUCT", {"y", "leaked"}, {"z"}}},
                                      {"h", "leaked", "y", "z"}}}));
  EXPECT_THAT(ResultsAt(graph, 3), ElementsAre(5, -0.5, 17, -8.5));
  // Errors and profiles name the file's nodes.
  for (const Node& node : graph.nodes) {
    EXPECT_THAT(node.name, ::testing::AnyOf("h", "sum", "leaked", "y", "z"));
  }
}

TEST(ImportersKit, MakesSubgraphsFunctionsWhoseWeightsTrain) {
  const Graph graph =
      OrRefuse(Read({{{"x"}, {}, {{"WHILE", {"x"}, {"y"}, {}, {{"cond", 1}, {"body", 2}}}}, {"y"}},
                     {{"x"}, {}, {{"BELOW_TEN", {"x"}, {"y"}}}, {"y"}},
                     {{"x"}, {{"w", 3}}, {{"MUL", {"x", "w"}, {"y"}}}, {"y"}}}));
  EXPECT_THAT(ResultsAt(graph, 0.5), ElementsAre(13.5));
  EXPECT_THAT(ResultsAt(graph, 11), ElementsAre(11));
  EXPECT_EQ(graph.nodes.size(), 1);
  EXPECT_EQ(graph.functions.size(), 2);
  EXPECT_THAT(graph.LeavesOf(LeafKind::kParameter), ElementsAre(graph.Find("w")));
}

TEST(ImportersKit, KeepsWhatItCannotTranslateAsANode) {
  const auto op_of = [](ToyNode node) { return OrRefuse(ReadOneNode(node)).nodes.back().op; };
  EXPECT_EQ(op_of({"WARP", {"x"}, {"y"}}), "toy::WARP");
  EXPECT_EQ(op_of({"AFFINE", {"x"}, {"y"}, {{"saturate", true}}}), "toy::AFFINE(saturation)");
  EXPECT_EQ(op_of({"BELOW_TEN", {"x", "x"}, {"y"}}), "toy::BELOW_TEN(2 inputs)");
  EXPECT_EQ(op_of({"BUTTERFLY", {"x", "x"}, {"a", "b", "c"}}), "toy::BUTTERFLY(3 outputs)");
  EXPECT_EQ(op_of({"BUTTERFLY", {"x", "x"}, {"a"}, {{"k", 1}}}), "toy::BUTTERFLY(attribute k)");
  EXPECT_EQ(op_of({"MUL", {"x", "x"}, {"y"}, {}, {{"g", 0}}}), "toy::MUL(attribute g)");
}

TEST(ImportersKit, RefusesADamagedModelInItsOwnNames) {
  ExpectRefusal(ReadOneNode({"AFFINE", {"x"}, {"y"}}).status(),
                {"node \"y\" (AFFINE): attribute \"scale\" is missing"});
  ExpectRefusal(ReadOneNode({"HYPOT", {"x"}, {"y"}}).status(), {"(HYPOT): input 1 is missing"});
  ExpectRefusal(ReadOneNode({"MUL", {"x", "u"}, {"y"}}).status(), {"\"u\", which nothing defines"});
  ExpectRefusal(ReadOneNode({"HYPOT", {"x", "x"}, {std::string(1000, 'y')}}).status(),
                {"names take over 4096 bytes"});
}

TEST(ImportersKit, ListsEachNameOfARow) {
  Rulebook<> rules;
  rules.Add("toy", absl::MakeConstSpan(kRules, 2));
  EXPECT_THAT(rules.Names([](auto family, auto& op, auto&) { return absl::StrCat(family, op); }),
              ElementsAre("toyLEAKY", "toyMUL", "toyPRODUCT"));
  EXPECT_EQ(rules.Find("other", "MUL"), nullptr);
}

}  // namespace
}  // namespace flatgrad::importers

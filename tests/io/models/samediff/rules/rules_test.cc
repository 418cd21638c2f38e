#include "io/models/samediff/rules/rules.h"

#include <set>

#include "absl/strings/str_split.h"
#include "graph/metadata.h"
#include "ops/language/registry.h"
#include "tests/graph/helpers.h"
#include "tests/io/models/samediff/flat_model.h"
#include "tests/support/checks.h"
#include "tests/support/sample.h"

namespace flatgrad::importers::samediff {
namespace {

struct Use {
  std::string line;
  OpType type;
  std::string op;
  testing::Sample sample;
};

OpType TypeNamed(absl::string_view name) {
  return *std::ranges::find(schema::EnumValuesOpType(), name, [](OpType type) {
    return absl::string_view(schema::EnumNameOpType(type));
  });
}

// data/make_samples.py describes the lines.
Use ParseUse(absl::string_view line) {
  const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(' ', 2));
  return {std::string(line), TypeNamed(parts[0]), parts[1],
          testing::ParseSample(parts[2], kFloat64).value()};
}

std::vector<Use> AllUses() {
  const std::string text = ContentsOf("tests/io/models/samediff/data/samples.txt");
  std::vector<Use> uses;
  for (const auto line : absl::StrSplit(text, '\n', absl::SkipEmpty()))
    uses.push_back(ParseUse(line));
  return uses;
}

FlatModel ModelOf(const Use& use) {
  FlatModel model;
  TestNode node = {.op = use.op, .type = use.type, .attrs = use.sample.attrs};
  for (const Tensor& input : use.sample.inputs) {
    node.inputs.push_back(absl::StrCat("x", node.inputs.size()));
    model.AddLeaf(node.inputs.back(), VarType::Variable, input);
  }
  for (const Tensor& result : use.sample.results) {
    node.outputs.push_back(absl::StrCat("y", node.outputs.size()));
    model.variables.push_back({node.outputs.back(), VarType::Array, result.dtype()});
  }
  model.nodes = {node};
  return model;
}

std::vector<Tensor> ResultsOf(const FlatModel& model) {
  return RunOutputs(model.Read(), model.nodes[0].outputs);
}

TEST(SameDiffRules, GiveWhatPyTorchAndNumPyGive) {
  for (const Use& use : AllUses()) {
    SCOPED_TRACE(use.line);
    const auto results = Guarded([&] { return ResultsOf(ModelOf(use)); });
    EXPECT_TRUE(results.ok()) << results.status();
    for (size_t i = 0; results.ok() && i < results->size(); ++i) {
      const Tensor& wanted = use.sample.results[i];
      EXPECT_TRUE(testing::Close((*results)[i], wanted, IsFloat(wanted.dtype()) ? 3e-6 : 0))
          << "output " << i;
    }
  }
}

// Lists, control flow and random ops have tests of their own.
TEST(SameDiffRules, AllHaveASample) {
  const Rules rules;
  std::set<std::pair<const Spelling<Translation>*, Partner>> sampled;
  for (const Use& use : AllUses()) {
    const Rules::Match match = rules.Find(use.type, use.op, 0);
    sampled.emplace(match.spelling, match.backward);
  }
  for (const std::string& name : rules.Names()) {
    const std::vector<std::string> parts =
        absl::StrSplit(name, absl::ByAnyChar(" ()"), absl::SkipEmpty());
    const OpType type = parts.size() > 1 ? TypeNamed(parts[1]) : OpType::Custom;
    const Rules::Match match = rules.Find(type, parts[0], 0);
    if (match.role >= Role::kRandom || parts[0].starts_with("dropout")) continue;
    EXPECT_TRUE(sampled.contains({match.spelling, match.backward})) << name;
  }
}

TEST(SameDiffRules, RefuseOrRunANodeThatLacksAnInputOrAnArgument) {
  int refused = 0;
  for (const Use& use : AllUses()) {
    FlatModel fewer_inputs = ModelOf(use);
    if (!use.sample.inputs.empty()) fewer_inputs.nodes[0].inputs.pop_back();
    FlatModel no_arguments = ModelOf(use);
    no_arguments.nodes[0].attrs = {};
    for (const FlatModel& model : {fewer_inputs, no_arguments}) {
      const absl::Status status = Guarded([&] { ResultsOf(model); });
      if (!status.ok()) ExpectRefusal(status, {"node \"y0\""});
      refused += status.ok() ? 0 : 1;
    }
  }
  EXPECT_GT(refused, 400);
}

// That those which are found also give the right results is for the tests of ops and of rules.
TEST(SameDiffRules, LeaveNoneOfLibnd4jsNamesWithoutAnOpOrAReason) {
  const Rules rules;
  const std::string names = ContentsOf("tests/io/models/samediff/data/libnd4j_names.txt");
  int known = 0;
  int declined = 0;
  for (const auto name : absl::StrSplit(names, absl::ByAnyChar(" \n"), absl::SkipEmpty())) {
    if (ops::BuiltinOps().Resolve(name) || rules.Find(OpType::Custom, name, 0).spelling) {
      ++known;
      continue;
    }
    const FlatModel model = ModelOf(ParseUse(absl::StrCat("Custom ", name, " [1] -> [1]")));
    ExpectRefusal(Guarded([&] { ResultsOf(model); }), {absl::StrCat(name, "\": it ")});
    ++declined;
  }
  EXPECT_EQ(known, 482);
  EXPECT_EQ(declined, 32);
}

TEST(SameDiffRules, FindAnOpWithoutANameByItsNumber) {
  EXPECT_EQ(HashOfName("add"), -5176033361941572836);
  const Rules rules;
  EXPECT_EQ(rules.Find(OpType::Custom, "", HashOfName("crelu_bp")).name, "crelu_bp");
  EXPECT_EQ(rules.Find(OpType::Custom, "new_synonym", HashOfName("matmul")).name, "matmul");
  EXPECT_EQ(rules.Find(OpType::TransformStrict, "", 29).name, "tanh");
  EXPECT_EQ(rules.Find(OpType::Logic, "", 30).role, Role::kSwitch);
}

TEST(SameDiffRules, ReduceNothingForComputedAxesThatTurnOutEmpty) {
  FlatModel model = ModelOf(ParseUse("ReduceSame reduce_max [2]{3,4} int32[0] -> [2]"));
  model.variables[1].kind = VarType::Placeholder;
  const NamedTensors fed = {{"x1", std::exchange(model.variables[1].values, {})}};
  EXPECT_THAT(RunOutputs(model.Read(), {"y0"}, fed)[0].ToDoubles(), ElementsAre(3, 4));
}

TEST(SameDiffRules, DrawFromTheRightDistributions) {
  const std::tuple<const char*, double, double> kinds[] = {
      {"randomuniform int64[1]{9999} t=[1,4]", 2.5, 0.75},
      {"randomuniform int64[1]{9999} []{-6} []{0}", -3, 3},
      {"random_normal int64[1]{9999} t=[1,2]", 1, 4},
      {"random_bernoulli int64[1]{9999} t=[0.2]", 0.2, 0.16},
      {"random_exponential int64[1]{9999} t=[2]", 0.5, 0.25},
      {"random_gamma int64[1]{9999} []{3} []{2}", 1.5, 0.75},
      {"random_gamma int64[1]{29999} []{0.5}", 0.5, 0.5},
      {"random_poisson int64[1]{9999} []{3}", 3, 3},
      {"random_poisson int64[1]{9999} []{90}", 90, 90},
      {"random_multinomial float32[2,1]{0,1.0986123} int32[]{9999}", 0.75, 0.1875},
      {"random_shuffle [2]{1,5}", 3, 4},
      {"random_crop [4]{1,5,1,5} int64[1]{2}", 3, 4}};
  for (const auto& [text, mean, variance] : kinds) {
    FlatModel model = ModelOf(ParseUse(absl::StrCat("Custom ", text, " -> []")));
    model.AddNodes("mean variance = moments y0");
    const Graph graph = model.Read();
    EXPECT_TRUE(graph.metadata.contains(metadata::kRandomKey));
    const std::vector<Tensor> moments = RunOutputs(graph, {"mean", "variance"});
    EXPECT_NEAR(moments[0].DoubleAt(0), mean, 0.04 * std::sqrt(variance)) << text;
    EXPECT_NEAR(moments[1].DoubleAt(0), variance, 0.1 * variance) << text;
  }
}

TEST(SameDiffRules, GiveTheMeanOfADropoutOutsideTraining) {
  EXPECT_EQ(
      ResultsOf(ModelOf(ParseUse("Random dropout_inverted []{8} t=[0.75] -> []")))[0].DoubleAt(0),
      8);
  EXPECT_EQ(ResultsOf(ModelOf(ParseUse("Random dropout []{8} t=[0.75] -> []")))[0].DoubleAt(0), 6);
}

}  // namespace
}  // namespace flatgrad::importers::samediff

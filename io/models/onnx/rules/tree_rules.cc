// The three tree ensembles of ai.onnx.ml, which all become a tree_ensemble.
#include <algorithm>
#include <cmath>

#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

// By the numbers that both TreeEnsemble and our op use.
constexpr absl::string_view kTests[] = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE",
                                        "BRANCH_GT",  "BRANCH_EQ", "BRANCH_NEQ"};
constexpr int64_t kEqual = 4;
constexpr int64_t kMember = 6;
constexpr int64_t kBranchColumns = 5;

// A list of numbers, under any of the forms that the three ops give one.
Tensor TakeNumbers(OnnxNode& node, const std::string& name) {
  for (const std::string& attr : {name, name + "_as_tensor"}) {
    Tensor tensor = node.TakeTensor(attr);
    if (!tensor) continue;
    node.model.tensor_allowance.Spend(tensor.size() * sizeof(double));  // Its place in a Forest.
    return tensor;
  }
  const Attr list = node.Take(name, Ints{});
  return list.type() == AttrType::kInts ? IntsTensor(list) : FloatsTensor(list);
}

// The same with one number for each of `count` items, or zeros if it is optional and left out.
Tensor TakeColumn(OnnxNode& node, const std::string& name, int64_t count, bool optional = false) {
  Tensor column = TakeNumbers(node, name);
  if (optional && column.size() == 0) return Tensor::Zeros({kInt64, {count}});
  Require(column.size() == count, name, " has ", column.size(), " numbers, but needs ", count);
  return column;
}

// The operands of tree_ensemble.
struct Forest {
  Ints branches;
  std::vector<double> splits;
  Ints roots;
  Tensor leaves;
  std::string aggregate = "SUM";
  int64_t target_count = 0;
  Ints targets;  // If each leaf has just its own.

  void AddBranch(IntSpan branch, double split) {
    branches.insert(branches.end(), branch.begin(), branch.end());
    splits.push_back(split);
  }

  // A few bytes can declare any number of targets. Boosted trees each score one class, so a row for
  // all would be nearly empty. Two stay together for ScoreBothClasses.
  void StartLeaves(OnnxNode& node, TensorType type, bool one_weight_each) {
    target_count = type.shape[1];
    Require(target_count > 0, "it has ", target_count, " targets");
    CheckShape(type.shape);
    if (one_weight_each && target_count > 2 && type.shape[0] > 0) {
      node.model.tensor_allowance.Spend(target_count * SizeOf(type.dtype));  // One row's scores.
      targets.resize(type.shape[0]);
      type.shape[1] = 1;
    }
    node.model.tensor_allowance.Spend(type.bytes());
    leaves = Tensor::Zeros(type);
    if (aggregate != "MIN" && aggregate != "MAX") return;
    for (int64_t i = 0; i < leaves.size(); ++i)
      leaves.Set(i, aggregate == "MIN" ? HUGE_VAL : -HUGE_VAL);
  }

  void AddWeight(int64_t leaf, int64_t target, double weight) {
    Require(target >= 0 && target < target_count, "a leaf names target ", target, " of ",
            target_count);
    if (!targets.empty()) targets[leaf] = target;
    const int64_t at = targets.empty() ? leaf * target_count + target : leaf;
    const double old = leaves.DoubleAt(at);
    leaves.Set(at, aggregate == "MIN"   ? std::min(old, weight)
                   : aggregate == "MAX" ? std::max(old, weight)
                                        : old + weight);
  }

  // Adds the node, and returns its scores.
  Value Score(OnnxNode& node) const {
    Require(node.inputs.size() == 1, "it must have one input");
    const int64_t count = std::ssize(splits);
    std::vector<Value> operands = {
        node[0], node.Constant(IntsTensor(branches).Reshaped({count, kBranchColumns}), "branches"),
        node.Constant(Tensor::FromDoubles({kFloat64, {count}}, splits), "splits"),
        node.IntsConstant(roots, "roots"), node.Constant(leaves, "leaves")};
    Attrs attrs = {{"aggregate", aggregate == "AVERAGE" ? "SUM" : aggregate}};
    if (!targets.empty()) {
      operands.push_back(node.IntsConstant(targets, "targets"));
      attrs.Set("target_count", target_count);
    }
    const Value sums = Apply("tree_ensemble", operands, attrs);
    return aggregate == "AVERAGE" ? sums / node.IntConstant(std::ssize(roots), "trees") : sums;
  }
};

// Makes the node itself the last step from the scores.
void Transform(OnnxNode& node, Value scores, absl::string_view transform) {
  node.op = transform == "NONE"       ? "identity"
            : transform == "SOFTMAX"  ? "softmax"
            : transform == "LOGISTIC" ? "sigmoid"
                                      : "transform_scores";
  if (node.op == "transform_scores") node.attrs.Set("post_transform", std::string(transform));
  node.inputs = {scores};
}

absl::string_view TakeChoice(OnnxNode& node, absl::string_view name, int fallback,
                             absl::Span<const absl::string_view> choices) {
  const int64_t choice = node.Take(name, fallback).AsInt();
  Require(choice >= 0 && choice < std::ssize(choices), name, " cannot be ", choice);
  return choices[choice];
}

// The older ops list branches and leaves together, named by tree and number, with each tree's root
// first. `kind` is "target" or "class".
Forest TakeListedForest(OnnxNode& node, const std::string& kind, int64_t targets) {
  const std::vector<std::string> modes = node.TakeRequired("nodes_modes").AsStrings();
  const auto column = [&](const char* name, bool optional = false) {
    return TakeColumn(node, absl::StrCat("nodes_", name), std::ssize(modes), optional);
  };
  const Tensor trees = column("treeids");
  const Tensor numbers = column("nodeids");
  Forest forest = {.aggregate = node.Take("aggregate_function", "SUM").AsString()};
  absl::flat_hash_map<std::pair<int64_t, int64_t>, int64_t> links;
  int64_t leaf_count = 0;
  for (int64_t i = 0; i < std::ssize(modes); ++i) {
    const int64_t link = modes[i] == "LEAF" ? ~leaf_count++ : i - leaf_count;
    links[{trees.IntAt(i), numbers.IntAt(i)}] = link;
    if (i == 0 || trees.IntAt(i) != trees.IntAt(i - 1)) forest.roots.push_back(link);
  }
  const auto link_to = [&](const Tensor& tree, const Tensor& number, int64_t i) {
    const auto found = links.find({tree.IntAt(i), number.IntAt(i)});
    if (found == links.end()) Refuse("tree ", tree.IntAt(i), " has no node ", number.IntAt(i));
    return found->second;
  };

  const Tensor features = column("featureids");
  const Tensor splits = column("values");
  const Tensor nan_passes = column("missing_value_tracks_true", /*optional=*/true);
  const Tensor if_true = column("truenodeids");
  const Tensor if_false = column("falsenodeids");
  column("hitrates", /*optional=*/true);
  for (int64_t i = 0; i < std::ssize(modes); ++i) {
    if (modes[i] == "LEAF") continue;
    const auto* test = std::ranges::find(kTests, modes[i]);
    if (test == std::end(kTests)) Unsupported("mode ", modes[i]);
    forest.AddBranch({features.IntAt(i), test - kTests, nan_passes.IntAt(i),
                      link_to(trees, if_true, i), link_to(trees, if_false, i)},
                     splits.DoubleAt(i));
  }

  const Tensor weights = TakeNumbers(node, kind + "_weights");
  const Tensor leaf_trees = TakeColumn(node, kind + "_treeids", weights.size());
  const Tensor leaf_numbers = TakeColumn(node, kind + "_nodeids", weights.size());
  const Tensor leaf_targets = TakeColumn(node, kind + "_ids", weights.size());
  Ints weighted(weights.size());
  std::vector<bool> has_weight(leaf_count);
  bool one_weight_each = true;
  for (int64_t i = 0; i < weights.size(); ++i) {
    const int64_t leaf = weighted[i] = ~link_to(leaf_trees, leaf_numbers, i);
    if (leaf < 0) continue;
    one_weight_each = one_weight_each && !has_weight[leaf];
    has_weight[leaf] = true;
  }
  forest.StartLeaves(node, {kFloat32, {leaf_count, targets}}, one_weight_each);
  for (int64_t i = 0; i < weights.size(); ++i) {
    if (weighted[i] >= 0) forest.AddWeight(weighted[i], leaf_targets.IntAt(i), weights.DoubleAt(i));
  }
  return forest;
}

Value WithBase(Value scores, const Tensor& base) {
  if (base.size() == 0) return scores;
  return scores + WriterOf(scores).Constant(base.Cast(kFloat32), "base_values");
}

// With two classes, the leaves may score just one, which then stands for the second. The first is
// its complement if the scores are probabilities, and else its negative. Returns the new base.
Tensor ScoreBothClasses(Forest& forest, const Tensor& base, bool transformed) {
  bool probabilities = !transformed;
  for (int64_t i = 0; i < forest.leaves.size(); i += 2) {
    const double score = forest.leaves.DoubleAt(i) + forest.leaves.DoubleAt(i + 1);
    probabilities = probabilities && score >= 0;
    forest.leaves.Set(i, -score);
    forest.leaves.Set(i + 1, score);
  }
  const double start = base.size() == 0 ? 0 : base.DoubleAt(base.size() - 1);
  return Tensor::FromDoubles({kFloat32, {2}}, {(probabilities ? 1 : 0) - start, start});
}

void TreeEnsemble(OnnxNode& node) {
  const Tensor tests = TakeNumbers(node, "nodes_modes");
  const auto column = [&](const std::string& name, bool optional = false) {
    return TakeColumn(node, "nodes_" + name, tests.size(), optional);
  };
  const auto links = [&](const std::string& side) {
    const Tensor numbers = column(side + "nodeids");
    const Tensor is_leaf = column(side + "leafs");
    Ints list(tests.size());
    for (int64_t i = 0; i < tests.size(); ++i) {
      list[i] = is_leaf.IntAt(i) != 0 ? ~numbers.IntAt(i) : numbers.IntAt(i);
    }
    return list;
  };
  const Tensor features = column("featureids");
  const Tensor splits = column("splits");
  const Tensor nan_passes = column("missing_value_tracks_true", /*optional=*/true);
  const Ints if_true = links("true");
  const Ints if_false = links("false");
  column("hitrates", /*optional=*/true);
  Forest forest = {.roots = node.TakeRequired("tree_roots").AsInts(),
                   .aggregate = std::string(TakeChoice(node, "aggregate_function", 1,
                                                       {"AVERAGE", "SUM", "MIN", "MAX"}))};
  for (int64_t i = 0; i < tests.size(); ++i) {
    const bool is_set = tests.IntAt(i) == kMember;
    forest.AddBranch({features.IntAt(i), is_set ? kEqual : tests.IntAt(i), nan_passes.IntAt(i),
                      if_true[i], if_false[i]},
                     is_set ? NAN : splits.DoubleAt(i));
  }
  // A set's own branch equals nothing, and leads into a chain with a test for each member.
  const Tensor members = TakeNumbers(node, "membership_values");
  for (int64_t i = 0, next = 0; i < tests.size(); ++i) {
    if (tests.IntAt(i) != kMember) continue;
    const int64_t last_link = (i + 1) * kBranchColumns - 1;
    for (; next < members.size() && !std::isnan(members.DoubleAt(next)); ++next) {
      const int64_t rest = std::exchange(forest.branches[last_link], std::ssize(forest.splits));
      forest.AddBranch({features.IntAt(i), kEqual, 0, if_true[i], rest}, members.DoubleAt(next));
    }
    ++next;
  }

  const Tensor weights = TakeNumbers(node, "leaf_weights");
  const Tensor targets = TakeColumn(node, "leaf_targetids", weights.size());
  forest.StartLeaves(node,
                     {weights.dtype(), {weights.size(), node.TakeRequired("n_targets").AsInt()}},
                     /*one_weight_each=*/true);
  for (int64_t i = 0; i < weights.size(); ++i) {
    forest.AddWeight(i, targets.IntAt(i), weights.DoubleAt(i));
  }
  const Value scores = forest.Score(node);
  Transform(node, scores,
            TakeChoice(node, "post_transform", 0,
                       {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"}));
}

void TreeEnsembleRegressor(OnnxNode& node) {
  const Forest forest = TakeListedForest(node, "target", node.TakeRequired("n_targets").AsInt());
  const Value scores = forest.Score(node);
  Transform(node, WithBase(scores, TakeNumbers(node, "base_values")),
            node.Take("post_transform", "NONE").AsString());
}

void TreeEnsembleClassifier(OnnxNode& node) {
  Require(node.outputs.size() == 2, "it must have two outputs");
  const Ints labels = TakeClassLabels(node, "TreeEnsembleClassifier", "classlabels_int64s");
  const Attr* classes = node.attrs.Find("class_ids");
  const Ints scored = classes == nullptr ? Ints{} : classes->AsInts();
  const bool one_score =
      labels.size() == 2 && std::ranges::adjacent_find(scored, std::not_equal_to()) == scored.end();
  Forest forest = TakeListedForest(node, "class", std::ssize(labels));
  const std::string transform = node.Take("post_transform", "NONE").AsString();
  Tensor base = TakeNumbers(node, "base_values");
  if (one_score)
    base = ScoreBothClasses(forest, base, transform != "NONE" && transform != "PROBIT");
  const Value scores = WithBase(forest.Score(node), base);
  Transform(node, scores, transform);
  const Value best = Apply("argmax", {scores}, {{"axis", 1}});
  node.AddNode("gather", {node.IntsConstant(labels, "labels"), best}, {node.outputs[0]});
  node.outputs.erase(node.outputs.begin());
}

constexpr OnnxRule kRules[] = {
    {"TreeEnsemble", "", TreeEnsemble},
    {"TreeEnsembleClassifier", "", TreeEnsembleClassifier},
    {"TreeEnsembleRegressor", "", TreeEnsembleRegressor},
};

}  // namespace

RuleTable TreeRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format

#include "runtime/transform/heads/text_classifier.h"

#include "absl/strings/match.h"
#include "base/refusal.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// Short texts, all of token 0.
Tensor TrialTokens(const Graph& graph) {
  const Leaf& leaf = *graph.FindLeaf(graph.Find(graph.signature().preparation.text->tokens));
  Shape shape = leaf.shape.value_or(Shape{kAnySize, kAnySize});
  std::ranges::replace(shape, kAnySize, 2);
  return Tensor::Zeros({leaf.dtype.value_or(kInt64), shape});
}

std::vector<TensorType> TypesOf(const Graph& graph, absl::Span<const ValueId> values,
                                const Evaluator& evaluator) {
  const std::string& name = graph.signature().preparation.text->tokens;
  return evaluator.TypesOf(graph, values, {{name, TrialTokens(graph)}});
}

// Whether it has scores for each token, which the tokens after it leave exactly as they are.
bool LooksOnlyBack(const Graph& graph, const TextInput& text, const Evaluator& evaluator) {
  const Evaluator::Trial trial = evaluator.Prepare(graph, {graph.Find(text.next_token)});
  Tensor tokens = TrialTokens(graph);
  const Tensor before = trial({{text.tokens, tokens}})[0];
  if (before.rank() != 3 || before.size() == 0) return false;
  if (tokens.shape()[1] > 1) tokens.Set(1, 1);
  const Tensor after = trial({{text.tokens, tokens}})[0];
  const int64_t bytes = before.shape()[2] * SizeOf(before.dtype());
  return BytesOf(before).substr(0, bytes) == BytesOf(after).substr(0, bytes);
}

bool IsNamedLikeFeatures(absl::string_view name) {
  return std::ranges::any_of(std::array{"hidden", "embed", "pool", "feature"},
                             [&](const char* word) { return absl::StrContains(name, word); });
}

// A model that fills in masked words, or tags them, has scores for each token. Its features are
// what its last layer reads.
ValueId BeforeScores(const Graph& graph, ValueId value) {
  if (!absl::StrContains(graph.NameOf(value), "logits")) return value;
  const Walk walk(graph);
  ValueId product = walk.Skip(value, {OpKind::kCopyOrCast});
  if (const Node* bias = walk.MadeBy(product, {"add"})) {
    product = walk.StoredBehind(bias->inputs[0]) != nullptr ? OperandOf(*bias, 1) : bias->inputs[0];
  }
  const Node* layer = product == kNoValue ? nullptr : walk.MadeBy(product, {"matmul"});
  Require(layer != nullptr, Quoted(graph.NameOf(value)),
          " has scores for each token, and not for a ",
          "text. Name the value that holds the tokens' features with --to.");
  return layer->inputs[0];
}

ValueId AppendMeanOfTokens(Graph& graph, ValueId features, const std::string& mask) {
  const auto add = [&](const char* op, ValueIds operands, const char* name, Attrs attrs = {}) {
    return graph.Append(op, std::move(operands), absl::StrCat("pooling/", name), std::move(attrs));
  };
  if (mask.empty()) return add("reduce_mean", {features}, "mean", {{"axes", Ints{1}}});
  const ValueId seen =
      add("expand_dims", {add("cast", {graph.Find(mask)}, "mask", {{"dtype", kFloat32}})}, "seen",
          {{"axes", Ints{2}}});
  const ValueId sum =
      add("reduce_sum", {add("multiply", {features, seen}, "tokens")}, "sum", {{"axes", Ints{1}}});
  const ValueId one =
      graph.AppendLeaf(LeafKind::kConstant, "pooling/one", Tensor::Scalar(kFloat32, 1));
  graph.EditSignature().tensors.by_name[graph.NameOf(one)] = {Role::kFrozen,
                                                              {Authority::kUser, "a new head"}};
  const ValueId count = add("reduce_sum", {seen}, "count", {{"axes", Ints{1}}});
  return add("divide", {sum, add("maximum", {count, one}, "divisor")}, "mean");
}

}  // namespace

void RecheckLanguageModel(Graph& graph, const Evaluator& evaluator) {
  const TextInput* text = graph.signature().preparation.text.get();
  if (text == nullptr || text->next_token.empty() || !text->caches.empty() ||
      text->basis.authority != Authority::kGuess ||
      Guarded([&] { return LooksOnlyBack(graph, *text, evaluator); }).value_or(true)) {
    return;
  }
  auto encoder = std::make_shared<TextInput>(*text);
  encoder->next_token.clear();
  encoder->basis.evidence = "its scores depend on later tokens";
  graph.EditSignature().preparation.text = std::move(encoder);
}

std::optional<TextOutput> FindTextOutput(const Graph& graph, const std::string& name,
                                         const Evaluator& evaluator) {
  const TextInput* text = graph.signature().preparation.text.get();
  if (text == nullptr || !text->next_token.empty()) return std::nullopt;
  const std::vector<ValueId> values = name.empty() ? graph.outputs : FindValues(graph, {name});
  const auto types = Guarded([&] { return TypesOf(graph, values, evaluator); });
  if (!types.ok()) return std::nullopt;  // It needs other inputs too.
  std::optional<TextOutput> found;
  int best = 0;
  for (size_t at = 0; at < values.size(); ++at) {
    const auto& [dtype, shape] = (*types)[at];
    if (!IsFloat(dtype) || shape.empty() || shape.size() > 3) continue;
    const bool is_head =
        shape.size() == 1 || (shape.size() == 2 && !IsNamedLikeFeatures(graph.NameOf(values[at])));
    const int merit = is_head ? 3 : static_cast<int>(shape.size()) - 1;
    // The tokens' features come first, and a pooler's, which has no telling name, after them.
    const bool is_pooler = is_head && best == 2 &&
                           !absl::StrContains(graph.NameOf(values[at]), "logits") &&
                           shape.back() == (*types)[0].shape.back();
    if (merit <= best || is_pooler) continue;
    best = merit;
    found = {shape.size() == 3 ? BeforeScores(graph, values[at]) : values[at], is_head};
  }
  return found;
}

std::vector<ValueId> AppendClassifier(Graph& graph, ValueId features, int64_t classes,
                                      const Evaluator& evaluator) {
  Require(classes > 0, "a head needs at least one class.");
  const TensorType type = TypesOf(graph, {features}, evaluator)[0];
  if (type.dtype != kFloat32) {
    features = graph.Append("cast", {features}, "pooling/wide", {{"dtype", kFloat32}});
  }
  if (type.shape.size() == 3) {
    features = AppendMeanOfTokens(graph, features, graph.signature().preparation.text->mask);
  }
  const std::vector<ValueId> head = {
      graph.AppendLeaf(LeafKind::kParameter, "classifier.weight",
                       Tensor::Zeros({kFloat32, {classes, type.shape.back()}})),
      graph.AppendLeaf(LeafKind::kParameter, "classifier.bias",
                       Tensor::Zeros({kFloat32, {classes}}))};
  graph.outputs = {
      graph.Append("gemm", {features, head[0], head[1]}, "logits", {{"transpose_b", true}})};
  Signature& signature = graph.EditSignature();
  for (const ValueId value : head) {
    signature.tensors.by_name[graph.NameOf(value)] = {Role::kTrains,
                                                      {Authority::kUser, "a new head"}};
  }
  DescribeFromNodes(graph);
  return head;
}

}  // namespace flatgrad::runtime

#include "flatgrad/runtime/train/fixed_batch.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "flatgrad/runtime/autodiff/differentiate.h"
#include "flatgrad/runtime/train/descendants.h"
#include "flatgrad/runtime/train/optimizer.h"
#include "flatgrad/runtime/train/trial.h"
#include "flatgrad/runtime/walk.h"

namespace flatgrad::runtime {
namespace {

// Larger slices keep the kernels busy as they are, and the trial would take twice their memory.
constexpr int64_t kLargestBatchToFree = 16;
// Of a tensor's norm. Float32 sums in another order differ by far less; a mismatch only costs
// speed.
constexpr double kTolerance = 1e-3;

double Norm(absl::Span<const double> values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

bool Agree(absl::Span<const double> got, absl::Span<const double> wanted, double slack = 0) {
  if (got.size() != wanted.size()) return false;
  double squares = 0;
  for (size_t i = 0; i < got.size(); ++i) squares += (got[i] - wanted[i]) * (got[i] - wanted[i]);
  return std::sqrt(squares) <= kTolerance * Norm(wanted) + slack;
}

std::optional<LossTerms> AppendUnreduced(Graph& graph, ValueId loss) {
  const Walk walk(graph);
  loss = walk.Skip(loss, {"identity"});
  if (const Node* node = walk.MadeBy(loss, {"reduce_mean", "reduce_sum"})) {
    if (OperandOf(*node, 1) != kNoValue || !AttrOr(*node, "axes", Ints{}).AsInts().empty() ||
        AttrOr(*node, "noop_if_no_axes", false).AsBool()) {
      return std::nullopt;
    }
    LossTerms terms{.terms = node->inputs[0],
                    .summed = walk.MadeBy(loss, {"reduce_sum"}) != nullptr};
    terms.counted = graph.Append("ones_like", {terms.terms}, "loss/counted");
    return terms;
  }
  const Node* found = walk.MadeBy(loss, {"softmax_cross_entropy", "nll_loss", "mean_squared_error",
                                         "sigmoid_cross_entropy", "binary_cross_entropy"});
  if (found == nullptr || OperandOf(*found, 2) != kNoValue) return std::nullopt;
  Node node = *found;
  LossTerms terms{.summed = AttrOr(node, "reduction", "mean").AsString() != "mean"};
  node.attrs.Set("reduction", "none");
  terms.terms = graph.Append(node.op, node.inputs, "loss/terms", node.attrs);
  graph.nodes.back().name = node.name;
  if (const Attr* ignored = node.attrs.Find("ignore_index")) {
    const ValueId label = graph.AppendLeaf(LeafKind::kConstant, "loss/ignored",
                                           Tensor::FromInts({kInt64, {}}, {ignored->AsInt()}));
    terms.counted = graph.Append("not_equals", {node.inputs[1], label}, "loss/counted");
  } else {
    terms.counted = graph.Append("ones_like", {terms.terms}, "loss/counted");
  }
  return terms;
}

// Shifts the batch by one sample, which brings in a new neighbour as well.
bool FollowSamples(const Graph& graph, ValueId terms, const Dataset& data, int64_t batch) {
  const NamedTensors samples = data.Spread(batch + 1);
  const Trial trial(graph, {terms});
  const std::vector<double> before = trial.On(PartOf(samples, 0, batch))[0].ToDoubles();
  const std::vector<double> after = trial.On(PartOf(samples, 1, batch))[0].ToDoubles();
  if (before.size() % batch != 0) return false;
  const size_t each = before.size() / batch;
  return Agree(absl::MakeSpan(after).first(before.size() - each),
               absl::MakeSpan(before).subspan(each));
}

// The reshapes, among the ancestors of `end`, of data that comes from the samples to a shape that
// does not.
std::vector<size_t> BakedReshapes(const Graph& graph, ValueId end, const Dataset& data) {
  const Walk walk(graph);
  const std::vector<bool> needed = graph.Ancestors({end});
  const std::vector<bool> sampled = SampledValues(graph, data);
  const auto is_sampled = [&](ValueId value) { return value != kNoValue && sampled[value]; };
  std::vector<size_t> reshapes;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (!ProducesAny(node, needed) || !ReadsAny(node, sampled)) continue;
    if (walk.MadeBy(node.outputs[0], {"reshape"}) != nullptr && !is_sampled(OperandOf(node, 1))) {
      reshapes.push_back(index);
    }
  }
  return reshapes;
}

Graph WithFreeReshapes(Graph graph, ValueId end, const Dataset& data, int64_t batch) {
  const std::vector<size_t> reshapes = BakedReshapes(graph, end, data);
  if (reshapes.empty()) return graph;
  std::vector<ValueId> results;
  for (const size_t index : reshapes) results.push_back(graph.nodes[index].outputs[0]);
  const std::vector<TensorType> types = TypesOf(graph, results, data.Spread(batch));
  for (size_t at = 0; at < reshapes.size(); ++at) {
    Shape shape = types[at].shape;
    if (shape.empty() || shape[0] % batch != 0) continue;
    shape[0] = -1;
    Node& node = graph.nodes[reshapes[at]];
    node.inputs.resize(1);
    node.attrs = {{"shape", shape}};
  }
  return graph;
}

// Gives the terms, and then the gradients of their sum.
Trial GradientTrial(Graph graph, ValueId terms, absl::Span<const ValueId> trained) {
  std::vector<ValueId> outputs = AppendGradients(graph, SeedsFor({terms}), trained);
  outputs.insert(outputs.begin(), terms);
  return {std::move(graph), std::move(outputs), trained};
}

bool JoinsHalves(absl::Span<const Tensor> whole, absl::Span<const Tensor> first,
                 absl::Span<const Tensor> second) {
  // Two halves that give the same terms could not tell one sample from another.
  if (first[0].Identical(second[0])) return false;
  std::vector<double> terms = first[0].ToDoubles();
  for (const double term : second[0].ToDoubles()) terms.push_back(term);
  if (!Agree(whole[0].ToDoubles(), terms)) return false;
  // A gradient that is zero but for rounding, as of a bias before a softmax, is judged by the
  // others.
  double largest = 0;
  for (const Tensor& gradient : whole.subspan(1)) {
    largest = std::max(largest, Norm(gradient.ToDoubles()));
  }
  for (size_t index = 1; index < whole.size(); ++index) {
    std::vector<double> sum = first[index].ToDoubles();
    std::ranges::transform(sum, second[index].ToDoubles(), sum.begin(), std::plus());
    if (!Agree(whole[index].ToDoubles(), sum, 1e-6 * largest)) return false;
  }
  return true;
}

}  // namespace

std::optional<LossTerms> AppendLossTerms(Graph& graph, absl::Span<const ValueId> losses,
                                         const Dataset& data, int64_t batch) {
  if (losses.size() != 1) return std::nullopt;
  const std::optional<LossTerms> terms = AppendUnreduced(graph, losses[0]);
  if (terms && batch > 1 && !FollowSamples(graph, terms->terms, data, batch)) return std::nullopt;
  return terms;
}

bool FreeBatch(Graph& graph, const LossTerms& loss, absl::Span<const ValueId> trained,
               const Dataset& data, int64_t batch) {
  if (batch > kLargestBatchToFree) return false;
  Graph freed = WithFreeReshapes(graph, loss.terms, data, batch);
  const NamedTensors samples = data.Spread(2 * batch);
  const absl::StatusOr<std::vector<Tensor>> whole =
      Guarded([&] { return GradientTrial(freed, loss.terms, trained).On(samples); });
  if (!whole.ok()) return false;
  const Trial original = GradientTrial(graph, loss.terms, trained);
  if (!JoinsHalves(*whole, original.On(PartOf(samples, 0, batch)),
                   original.On(PartOf(samples, batch, batch)))) {
    return false;
  }
  graph = std::move(freed);
  return true;
}

SliceLoss AppendSliceLoss(Graph& graph, absl::Span<const ValueId> losses,
                          const std::optional<LossTerms>& terms, int64_t batch) {
  SliceLoss slice{.mask = AppendInput(graph, "loss/mask")};
  const auto sum = [&](ValueId value) { return graph.Append("reduce_sum", {value}, "loss/sum"); };
  const auto masked_sum = [&](ValueId value) {
    const ValueId rows =
        graph.Append("reshape", {value}, "loss/rows", {{"shape", Ints{batch, -1}}});
    return sum(graph.Append("multiply", {rows, slice.mask}, "loss/masked"));
  };
  if (terms) {
    slice.total = masked_sum(terms->terms);
    slice.count = masked_sum(terms->counted);
    return slice;
  }
  slice.count = sum(slice.mask);
  ValueId loss = sum(losses[0]);
  for (const ValueId other : losses.subspan(1)) {
    loss = graph.Append("add", {loss, sum(other)}, "loss/sum");
  }
  slice.total = graph.Append("multiply", {loss, slice.count}, "loss/weighted");
  return slice;
}

}  // namespace flatgrad::runtime

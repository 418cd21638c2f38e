#include "runtime/transform/batches/pooled_loss.h"

#include "graph/signature.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

ValueId AppendIsZero(Graph& graph, ValueId value) {
  return graph.Append("equals", {value, graph.Append("zeros_like", {value}, "loss/zero")},
                      "loss/is_zero");
}

// What each label of a cross-entropy counts for. The loss itself refuses one that is no class.
ValueId AppendLabelCounts(Graph& graph, const Node& node) {
  const ValueId labels = graph.Append("cast", {node.inputs[1]}, "loss/labels", {{"dtype", kInt64}});
  ValueId counts = graph.Append("ones_like", {labels}, "loss/counts");
  if (const Attr* ignored = node.attrs.Find("ignore_index")) {
    const ValueId label = graph.AppendLeaf(LeafKind::kConstant, "loss/ignored",
                                           Tensor::FromInts({kInt64, {}}, {ignored->AsInt()}));
    counts = graph.Append("not_equals", {labels, label}, "loss/counts");
  }
  counts = AppendWide(graph, counts);
  if (const ValueId own = OperandOf(node, 3); own != kNoValue)
    counts = graph.Append("multiply", {counts, own}, "loss/counts");
  const ValueId weights = OperandOf(node, 2);
  if (weights == kNoValue) return counts;
  const ValueId classes = graph.Append("size", {weights}, "loss/classes");
  const ValueId places = graph.Append("floormod", {labels, classes}, "loss/places");
  return graph.Append("multiply",
                      {counts, graph.Append("gather", {weights, places}, "loss/weights")},
                      "loss/counts");
}

// In proportion to what each term of a weighted mean counts for.
ValueId AppendCounts(Graph& graph, const Walk& walk, const Node& node) {
  if (walk.Is(node, {OpKind::kClassLoss}) && OperandOf(node, 1) != kNoValue) {
    return AppendLabelCounts(graph, node);
  }
  if (node.inputs.size() != 3) {
    return AppendWide(graph, graph.Append("ones_like", {node.inputs[0]}, "loss/counts"));
  }
  const ValueId weights = node.inputs[1];
  return AppendWide(
      graph, AttrOr(node, "reduction", "").AsString() == "by_weight"
                 ? weights
                 : graph.Append("boolean_not", {AppendIsZero(graph, weights)}, "loss/counts"));
}

}  // namespace

bool IsBakedMean(const Pool& pool) {
  const bool sums = pool.node.op.starts_with("reduce_")
                        ? pool.node.op != "reduce_mean"
                        : AttrOr(pool.node, "reduction", "") == Attr("sum");
  return pool.reduction == Reduction::kMean && sums;
}

ValueId AppendNumber(Graph& graph, double number, DType dtype) {
  return graph.AppendLeaf(LeafKind::kConstant, "loss/number", Tensor::Scalar(dtype, number));
}

ValueId AppendWide(Graph& graph, ValueId value) {
  return graph.Append("cast", {value}, "loss/wide", {{"dtype", kFloat64}});
}

ValueId AppendQuotient(Graph& graph, ValueId x, ValueId y) {
  const ValueId one = graph.Append("ones_like", {y}, "loss/one");
  const ValueId divisor = graph.Append("where", {AppendIsZero(graph, y), one, y}, "loss/divisor");
  return graph.Append("divide", {x, divisor}, "loss/quotient");
}

ValueId AppendOwnTotal(Graph& graph, const Pool& pool, ValueId share) {
  const ValueId value = AppendWide(graph, pool.value);
  switch (pool.reduction.value_or(Reduction::kSum)) {
    case Reduction::kSum:
      return value;
    case Reduction::kShape:
      return graph.Append("narrow", {value}, "loss/rows", {{"count", 1}});
    default:
      return graph.Append("multiply", {value, pool.count == kNoValue ? share : pool.count},
                          "loss/total");
  }
}

PooledLoss::PooledLoss(Graph& graph, std::vector<ValueId> losses, const std::vector<bool>& sampled,
                       absl::Span<const ValueId> weights)
    : graph_(graph), losses_(std::move(losses)) {
  const std::vector<bool> trains = Descendants(graph, weights);
  const Walk walk(graph);
  FindPools(sampled);
  for (Pool& pool : pools_) {
    pool.trains = ReadsAny(pool.node, trains) && !walk.Is(pool.node, {OpKind::kSizes});
    if (pool.reduction != Reduction::kWeightedMean) continue;
    pool.counts = AppendCounts(graph, walk, pool.node);
    pool.count = graph.Append("reduce_sum", {pool.counts}, "loss/count");
  }
  GuardEmptyMeans();
}

void PooledLoss::FindPools(const std::vector<bool>& sampled) {
  const auto& reductions = graph_.signature().ports.reductions;
  const Walk walk(graph_);
  std::vector<bool> is_pool(graph_.value_count());
  std::vector<bool> sees_samples = sampled;  // Other than through a pool.
  for (const Node& node : graph_.nodes) {
    for (const ValueId output : node.outputs) {
      if (output == kNoValue || !sampled[output]) continue;
      is_pool[output] =
          reductions.contains(graph_.NameOf(output)) && walk.Is(node, {absl::string_view(node.op)});
      sees_samples[output] = !is_pool[output] && ReadsAny(node, sees_samples);
    }
  }
  std::vector<bool> needed(graph_.value_count());
  std::vector<ValueId*> unknown;
  for (ValueId& loss : losses_) {
    if (sees_samples[loss]) {
      unknown.push_back(&loss);
    } else {
      needed[loss] = true;
    }
  }
  for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
    if (!ProducesAny(*node, needed)) continue;
    const ValueId value = node->outputs[0];
    if (value != kNoValue && is_pool[value]) {
      pools_.push_back({value, reductions.at(graph_.NameOf(value)).value, *node});
      continue;
    }
    MarkOperands(*node, needed);
  }
  for (ValueId* loss : unknown) {
    *loss = graph_.Append("reduce_sum", {*loss}, "loss/sum");
    pools_.push_back({*loss, std::nullopt, graph_.nodes.back()});
  }
}

std::vector<Node> PooledLoss::Tail() const {
  std::vector<ValueId> values;
  for (const Pool& pool : pools_) values.push_back(pool.value);
  const std::vector<bool> is_pool = Marked(graph_, values);
  const std::vector<bool> follows = Descendants(graph_, values);
  std::vector<bool> needed = Marked(graph_, losses_);
  std::vector<Node> tail;
  for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
    if (!ProducesAny(*node, needed) || ProducesAny(*node, is_pool) || !ReadsAny(*node, follows)) {
      continue;
    }
    tail.push_back(*node);
    MarkOperands(*node, needed);
  }
  std::ranges::reverse(tail);
  return tail;
}

void PooledLoss::GuardEmptyMeans() {
  std::vector<ValueId> values;
  for (const Pool& pool : pools_) {
    const ValueId mean = pool.value;
    values.push_back(pool.count == kNoValue
                         ? mean
                         : graph_.Append("where",
                                         {AppendIsZero(graph_, pool.count),
                                          graph_.Append("zeros_like", {mean}, "loss/zero"), mean},
                                         "loss/counted"));
  }
  // A masked mean is a quotient whose divisor pools data alone.
  std::vector<bool> is_count(graph_.value_count());
  std::vector<bool> trains(graph_.value_count());
  for (const Pool& pool : pools_) (pool.trains ? trains : is_count)[pool.value] = true;
  const Walk walk(graph_);
  Rebuild(values, [&](const Node& node) {
    const ValueId divisor = walk.Is(node, {"divide"}) ? OperandOf(node, 1) : kNoValue;
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      trains[output] = ReadsAny(node, trains);
      is_count[output] = ReadsAny(node, is_count) && !trains[output];
    }
    const bool is_masked_mean = divisor != kNoValue && is_count[divisor];
    divides_by_data_ |= is_masked_mean;
    return is_masked_mean;
  });
}

void PooledLoss::Substitute(absl::Span<const ValueId> values) {
  Rebuild(values, [](const Node&) { return false; });
}

void PooledLoss::Rebuild(absl::Span<const ValueId> values,
                         absl::FunctionRef<bool(const Node&)> may_be_empty) {
  std::vector<Node> tail = Tail();
  absl::flat_hash_map<ValueId, ValueId> renewed;
  for (size_t index = 0; index < pools_.size(); ++index) {
    const ValueId old = std::exchange(pools_[index].value, values[index]);
    if (old != values[index]) renewed[old] = values[index];
  }
  for (Node& node : tail) {
    const bool is_guarded = may_be_empty(node);
    const ValueIds before = node.inputs;
    for (ValueId& input : node.inputs) {
      if (renewed.contains(input)) input = renewed[input];
    }
    if (is_guarded) {  // 0 / 0 becomes 0 / 1.
      const ValueId is_empty = graph_.Append(
          "boolean_and",
          {AppendIsZero(graph_, node.inputs[0]), AppendIsZero(graph_, node.inputs[1])},
          "loss/empty");
      const ValueId one = graph_.Append("ones_like", {node.inputs[1]}, "loss/one");
      node.inputs[1] = graph_.Append("where", {is_empty, one, node.inputs[1]}, "loss/divisor");
    }
    if (node.inputs == before) continue;
    for (ValueId& output : node.outputs) {
      if (output == kNoValue) continue;
      const ValueId copy = graph_.AddUnique(std::string(graph_.NameOf(output)));
      renewed[std::exchange(output, copy)] = copy;
    }
    graph_.nodes.push_back(std::move(node));
  }
  for (ValueId& loss : losses_) {
    if (renewed.contains(loss)) loss = renewed[loss];
  }
}

bool PooledLoss::IsAffineIn(absl::FunctionRef<bool(const Pool&)> chosen) const {
  std::vector<bool> varies(graph_.value_count());
  for (const Pool& pool : pools_) varies[pool.value] = chosen(pool);
  const Walk walk(graph_);
  for (const Node& node : Tail()) {
    const auto varying = std::ranges::count_if(
        node.inputs, [&](ValueId input) { return input != kNoValue && varies[input]; });
    const bool lends_dtype = walk.Is(node, {"cast_like"}) && !varies[node.inputs[0]];
    if (varying == 0 || lends_dtype) continue;
    const bool only_first = varying == 1 && node.inputs[0] != kNoValue && varies[node.inputs[0]];
    const bool is_affine =
        walk.Is(node, {OpKind::kSum, OpKind::kJoin}) ||
        (varying == 1 && walk.Is(node, {"multiply"})) ||
        (only_first && walk.Is(node, {OpKind::kCopyOrCast, "as_float", "reshape", "squeeze",
                                      "expand_dims", "divide", "reduce_sum", "reduce_mean"}));
    if (!is_affine) return false;
    if (node.outputs[0] != kNoValue) varies[node.outputs[0]] = true;
  }
  return true;
}

bool PooledLoss::IsSum(const Evaluator& evaluator,
                       absl::FunctionRef<NamedTensors()> example) const {
  const auto is_sum = [&](const Pool& pool) {
    if (pool.reduction) return pool.reduction == Reduction::kSum;
    return !evaluator.TypesOf(graph_, {pool.node.inputs[0]}, example())[0].shape.empty();
  };
  return !pools_.empty() && std::ranges::all_of(pools_, is_sum) &&
         IsAffineIn([](const Pool&) { return true; });
}

void PooledLoss::TreatAsMean() {
  losses_ = {AppendSum()};
  pools_ = {{losses_[0], Reduction::kMean, graph_.nodes.back(), /*trains=*/true}};
}

ValueId PooledLoss::AppendCount() const {
  if (pools_.size() == 1) return pools_[0].count;
  if (pools_.size() != 2 || !divides_by_data_) return kNoValue;
  const Pool& mask = pools_[pools_[0].trains ? 1 : 0];
  if (mask.reduction != Reduction::kSum) return kNoValue;
  return graph_.Append("reduce_norm1", {AppendWide(graph_, mask.value)}, "loss/count");
}

ValueId PooledLoss::AppendSum() const {
  ValueIds sums;
  for (const ValueId loss : losses_) {
    sums.push_back(graph_.Append("reduce_sum", {AppendWide(graph_, loss)}, "loss/sum"));
  }
  return graph_.Append("mergeadd", sums, "loss/whole");
}

}  // namespace flatgrad::runtime

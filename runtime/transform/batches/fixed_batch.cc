#include "runtime/transform/batches/fixed_batch.h"

#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/batches/sample_layout.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// Larger slices keep the kernels busy as they are, and the trial would take twice their memory.
constexpr int64_t kLargestBatchToFree = 16;

// A size or a shape has no terms: padding only scales it.
bool IsSize(const Pool& pool) { return pool.node.op == "size" || pool.node.op == "shape_of"; }

// What the pool's node reduces.
ValueId AppendTerms(Graph& graph, const Pool& pool) {
  if (IsSize(pool) || pool.node.op.starts_with("reduce_")) return pool.node.inputs[0];
  Attrs attrs = pool.node.attrs;
  attrs.Set("reduction", "none");
  const ValueId terms = graph.Append(pool.node.op, pool.node.inputs, "loss/terms", attrs);
  graph.nodes.back().name = pool.node.name;
  return terms;
}

// The reshapes, among the ancestors of `ends`, of data that comes from the samples to a shape that
// does not.
std::vector<size_t> BakedReshapes(const Graph& graph, absl::Span<const ValueId> ends,
                                  const SampleSource& data) {
  const Walk walk(graph);
  const std::vector<bool> needed = graph.Ancestors(ends);
  const std::vector<bool> sampled = SampledValues(graph, data.first_sample());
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

bool JoinsHalves(absl::Span<const Tensor> whole, absl::Span<const Tensor> first,
                 absl::Span<const Tensor> second, size_t totals) {
  // A gradient that is zero but for rounding, as of a bias before a softmax, is judged by the
  // others.
  double largest = 0;
  for (const Tensor& gradient : whole.subspan(totals)) {
    largest = std::max(largest, Norm(gradient.ToDoubles()));
  }
  bool differ = false;  // Two halves that give the same could not tell samples apart.
  for (size_t index = 0; index < whole.size(); ++index) {
    if (first[index].shape() != second[index].shape()) return false;
    differ |= !first[index].Identical(second[index]);
    std::vector<double> sum = first[index].ToDoubles();
    std::ranges::transform(sum, second[index].ToDoubles(), sum.begin(), std::plus());
    if (!Agree(whole[index].ToDoubles(), sum, index < totals ? 0 : 1e-6 * largest)) return false;
  }
  return differ;
}

// `count` samples from all over the data. If those have to repeat, they do not do so in a cycle,
// since a batch that is only reordered shows nothing of how its samples see each other.
NamedTensors Varied(const SampleSource& data, int64_t count) {
  if (count <= data.size()) return data.Spread(count);
  Ints samples = Iota(count);
  for (int64_t& sample : samples) sample = std::min(sample, data.size() - 1);
  return data.Take(samples);
}

ValueId AppendReshape(Graph& graph, ValueId value, Ints shape) {
  return graph.Append("reshape", {value}, "slice/rows", {{"shape", std::move(shape)}});
}

// 0, 1, ..., count - 1.
ValueId AppendIota(Graph& graph, int64_t count) {
  return graph.AppendLeaf(LeafKind::kConstant, "slice/places",
                          Tensor::FromInts({kInt64, {count}}, Iota(count)));
}

}  // namespace

FixedBatch::FixedBatch(PooledLoss& loss, const PartInputs& inputs, absl::Span<const ValueId> norms,
                       absl::Span<const ValueId> scores, const SampleSource& data,
                       const Evaluator& evaluator, int64_t batch)
    : loss_(loss),
      graph_(loss.graph()),
      inputs_(inputs),
      norms_(norms.begin(), norms.end()),
      data_(data),
      evaluator_(evaluator),
      batch_(batch) {
  std::vector<Pool>& pools = loss.pools();
  for (const Pool& pool : pools) laid_.push_back({AppendTerms(graph_, pool)});
  for (const ValueId each : scores) laid_.push_back({each == kNoValue ? inputs.samples : each});
  const Walk walk(graph_);
  for (const ValueId norm : norms) laid_.push_back({graph_.nodes[walk.IndexOf(norm)].inputs[0]});
  FindLayouts();
  // In a model for one sample, any reduction may be one over that sample's own elements.
  splits_ = batch > 1 || (loss.IsAffineIn([](const Pool& pool) { return pool.trains; }) &&
                          std::ranges::all_of(
                              pools, [](const Pool& pool) { return pool.reduction.has_value(); }));
  for (size_t index = 0; index < pools.size(); ++index) {
    splits_ &= IsSize(pools[index]) || laid_[index].outer.has_value();
    if (!pools[index].reduction) pools[index].reduction = Reduction::kSum;
  }
}

int64_t FixedBatch::OuterOfScores(size_t index) const {
  return laid_[loss_.pools().size() + index].outer.value_or(1);
}

// Shifts the batch by one sample, which brings in a new neighbour as well.
void FixedBatch::FindLayouts() {
  std::vector<ValueId> values;
  for (Laid& laid : laid_) {
    values.push_back(laid.value);
    if (batch_ == 1) laid.outer = 1;
  }
  if (batch_ == 1) return;
  const NamedTensors samples = Varied(data_, batch_ + 1);
  const Evaluator::Trial trial = evaluator_.Prepare(graph_, values);
  const std::vector<Tensor> before = trial(inputs_.Feed(graph_, samples, 0, batch_));
  const std::vector<Tensor> after = trial(inputs_.Feed(graph_, samples, 1, batch_));
  std::vector<Ints> outers;
  int64_t usual = 1;  // Terms that are all equal fit every layout, and take that of the others.
  for (size_t index = 0; index < laid_.size(); ++index) {
    outers.push_back(OutersThatShift(before[index], after[index], batch_));
    if (outers.back().size() == 1 && index < loss_.pools().size()) usual = outers.back()[0];
  }
  for (size_t index = 0; index < laid_.size(); ++index) {
    laid_[index].shape = before[index].shape();
    if (outers[index].empty()) continue;
    laid_[index].outer = std::ranges::count(outers[index], usual) > 0 ? usual : outers[index][0];
  }
}

Graph FixedBatch::WithFreeReshapes(absl::Span<const ValueId> ends,
                                   const NamedTensors& example) const {
  Graph graph = graph_;
  const std::vector<size_t> reshapes = BakedReshapes(graph, ends, data_);
  if (reshapes.empty()) return graph;
  std::vector<ValueId> results;
  for (const size_t index : reshapes) results.push_back(graph.nodes[index].outputs[0]);
  const std::vector<TensorType> types = evaluator_.TypesOf(graph, results, example);
  for (size_t at = 0; at < reshapes.size(); ++at) {
    Shape shape = types[at].shape;
    if (shape.empty() || shape[0] % batch_ != 0) continue;
    shape[0] = -1;
    Node& node = graph.nodes[reshapes[at]];
    node.inputs.resize(1);
    node.attrs = {{"shape", shape}};
  }
  return graph;
}

bool FixedBatch::Free(absl::Span<const ValueId> trained) {
  // A batch norm's statistics are those of a whole batch only if that runs at once.
  if (splits_ ? batch_ > kLargestBatchToFree && norms_.empty() : batch_ == 1) return false;
  std::vector<ValueId> totals;
  std::vector<ValueId> seeds;
  for (Pool pool : loss_.pools()) {
    if (IsBakedMean(pool)) pool.reduction = Reduction::kSum;
    totals.push_back(AppendOwnTotal(graph_, pool, inputs_.samples));
    if (pool.trains) seeds.push_back(totals.back());
  }
  const NamedTensors samples = Varied(data_, 2 * batch_);
  const NamedTensors first = inputs_.Feed(graph_, samples, 0, batch_);
  Graph freed = WithFreeReshapes(totals, first);
  const auto with_gradients = [&](Graph graph) {
    std::vector<ValueId> values = Joined(totals, AppendGradients(graph, SeedsFor(seeds), trained));
    return evaluator_.Prepare(std::move(graph), std::move(values), trained);
  };
  const absl::StatusOr<std::vector<Tensor>> whole = Guarded([&] {
    const NamedTensors both = inputs_.Feed(graph_, samples, 0, 2 * batch_);
    evaluator_.TypesOf(freed, loss_.losses(), both);
    return with_gradients(freed)(both);
  });
  if (!whole.ok()) return false;
  const Evaluator::Trial original = with_gradients(graph_);
  if (!JoinsHalves(*whole, original(first), original(inputs_.Feed(graph_, samples, batch_, batch_)),
                   totals.size())) {
    return false;
  }
  graph_ = std::move(freed);
  std::vector<ValueId> values;
  for (const Pool& pool : loss_.pools()) {
    values.push_back(IsBakedMean(pool) ? Rescaled(pool.value, BatchSize(), inputs_.samples)
                                       : pool.value);
  }
  loss_.Substitute(values);
  return true;
}

void FixedBatch::MaskPadding() {
  if (!splits_) return loss_.TreatAsMean();
  if (batch_ == 1) return;
  std::vector<ValueId> values;
  for (size_t index = 0; index < loss_.pools().size(); ++index) {
    values.push_back(WithoutPadding(loss_.pools()[index], laid_[index]));
  }
  loss_.Substitute(values);
}

ValueId FixedBatch::BatchSize() const { return AppendNumber(graph_, static_cast<double>(batch_)); }

// value * times / over, in the value's dtype.
ValueId FixedBatch::Rescaled(ValueId value, ValueId times, ValueId over) const {
  const ValueId product =
      graph_.Append("multiply", {AppendWide(graph_, value), times}, "slice/more");
  return graph_.Append("cast_like", {AppendQuotient(graph_, product, over), value}, "slice/scaled");
}

// As [outer, batch, rest], with zeros for the padding.
ValueId FixedBatch::Masked(ValueId value, int64_t outer) const {
  const ValueId rows = AppendReshape(graph_, value, {outer, batch_, -1});
  const ValueId places = AppendReshape(graph_, AppendIota(graph_, batch_), {batch_, 1});
  const ValueId is_real = graph_.Append("less", {places, inputs_.samples}, "slice/real");
  return graph_.Append("where", {is_real, rows, graph_.Append("zeros_like", {rows}, "slice/zeros")},
                       "slice/masked");
}

ValueId FixedBatch::WithoutPadding(Pool& pool, const Laid& terms) const {
  if (pool.node.op == "size") return Rescaled(pool.value, inputs_.samples, BatchSize());
  if (pool.node.op == "shape_of") {
    const ValueId rows = graph_.Append("narrow", {pool.value}, "slice/size", {{"count", 1}});
    const ValueId rest = graph_.Append("narrow", {pool.value}, "slice/sizes",
                                       {{"start", 1}, {"count", std::ssize(terms.shape) - 1}});
    return graph_.Append("concat", {Rescaled(rows, inputs_.samples, BatchSize()), rest},
                         "slice/shape");
  }
  const int64_t outer = terms.outer.value_or(1);
  Node node = pool.node;
  if (!node.op.starts_with("reduce_")) {
    node = {
        .op = pool.reduction == Reduction::kSum || IsBakedMean(pool) ? "reduce_sum" : "reduce_mean",
        .inputs = {kNoValue}};
  }
  node.inputs[0] = AppendReshape(graph_, Masked(terms.value, outer), terms.shape);
  const ValueId value = graph_.Append(node.op, node.inputs, "slice/pool", node.attrs);
  if (pool.reduction == Reduction::kSum) return value;
  if (pool.count == kNoValue) return Rescaled(value, BatchSize(), inputs_.samples);
  pool.count = graph_.Append("reduce_sum", {Masked(pool.counts, outer)}, "slice/count");
  return Rescaled(value, graph_.Append("size", {pool.counts}, "slice/terms"), pool.count);
}

// A batch norm runs on the real samples alone, and the padding then repeats their results.
bool FixedBatch::HidePaddingFromNorms(Graph& training) const {
  size_t next = 0;
  bool hides_all = true;
  for (Node& node : std::exchange(training.nodes, {})) {
    if (next == norms_.size() || std::ranges::count(node.outputs, norms_[next]) == 0) {
      training.nodes.push_back(std::move(node));
      continue;
    }
    const Laid& x = laid_[laid_.size() - norms_.size() + next++];
    const int64_t rank = std::ssize(x.shape);
    int64_t axis = 0;
    while (axis < rank &&
           (x.shape[axis] % batch_ != 0 || ElementCount(IntSpan(x.shape).first(axis)) != x.outer)) {
      ++axis;
    }
    if (axis == rank || axis == (AttrOr(node, "axis", 1).AsInt() + rank) % rank) {
      hides_all = false;
      training.nodes.push_back(std::move(node));
      continue;
    }
    const auto apply = [&](const char* op, ValueIds operands, Attrs attrs = {}) {
      return training.Append(op, std::move(operands), "slice/norm", std::move(attrs));
    };
    const int64_t rows_of_a_sample = x.shape[axis] / batch_;
    const ValueId each = AppendNumber(training, static_cast<double>(rows_of_a_sample));
    const ValueId count =
        apply("cast", {apply("multiply", {inputs_.samples, each})}, {{"dtype", kInt64}});
    node.inputs[0] = apply("slice", {x.value, kNoValue, AppendReshape(training, count, {1})},
                           {{"starts", Ints{0}}, {"axes", Ints{axis}}});
    const ValueId places = apply("floormod", {AppendIota(training, x.shape[axis]), count});
    const ValueId real = training.AddUnique("slice/normalized");
    const ValueId result = std::exchange(node.outputs[0], real);
    training.nodes.push_back(node);
    training.nodes.push_back(
        {node.name, "gather", {real, places}, {result}, {{"axis", axis}}, node.origin});
  }
  return hides_all;
}

}  // namespace flatgrad::runtime

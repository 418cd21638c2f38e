#include "runtime/transform/batches/part_loss.h"

#include <algorithm>
#include <cmath>
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {
namespace {

// Of the parts' magnitudes. Rounding in float32 is far less, and 16-bit floats have three digits.
constexpr double kTolerance = 1e-3;
constexpr double kHalfTolerance = 1e-2;

// Whether `whole` is the sum of the others, each times its factor. A number that is not finite
// tells nothing, and is the first step's to report.
bool IsSumOf(const Tensor& whole, const Tensor& a, const Tensor& b, double tolerance,
             double a_factor = 1, double b_factor = 1) {
  if (whole.shape() != a.shape() || whole.shape() != b.shape()) return false;
  double error = 0;
  double magnitude = 0;
  for (int64_t i = 0; i < whole.size(); ++i) {
    const double x = a_factor * a.DoubleAt(i);
    const double y = b_factor * b.DoubleAt(i);
    error += std::abs(x + y - whole.DoubleAt(i));
    magnitude += std::abs(x) + std::abs(y);
  }
  return !(error > tolerance * magnitude);
}

class Joiner {
 public:
  Joiner(Graph& graph, ValueId share) : graph_(graph), share_(share) {}

  // The pool of the whole batch. If it `stands_in`, only its mean over the parts is that.
  ValueId Join(const Pool& pool, const TensorType& type, bool stands_in) {
    if (stands_in && pool.reduction == Reduction::kMean) return pool.value;
    const bool is_shape = pool.reduction == Reduction::kShape;
    const ValueId own = AppendOwnTotal(graph_, pool, share_);
    ValueId whole = Apply("divide", own, share_);
    if (!stands_in) {
      // The sum over all parts, with the gradient that it has through this one.
      const ValueId total = Total(own, is_shape ? Shape{1} : type.shape);
      const ValueId fixed = graph_.Append("stop_gradient", {whole}, "loss/fixed");
      whole = pool.trains ? Apply("add", total, Apply("subtract", whole, fixed)) : total;
    }
    if (pool.count != kNoValue) whole = AppendQuotient(graph_, whole, Total(pool.count, {}));
    whole = graph_.Append("cast", {whole}, "loss/joined",
                          {{"dtype", IsHalf(type.dtype) ? kFloat32 : type.dtype}});
    if (!is_shape) return whole;
    const ValueId rest = graph_.Append("narrow", {pool.value}, "loss/sizes",
                                       {{"start", 1}, {"count", type.size() - 1}});
    return Apply("concat", whole, rest);
  }

  PartLoss Finish(ValueId loss) {
    part_.loss = Apply("multiply", loss, share_);
    if (!own_totals_.empty()) part_.own_totals = graph_.Append("concat", own_totals_, "loss/own");
    return part_;
  }

 private:
  ValueId Apply(const char* op, ValueId x, ValueId y) {
    return graph_.Append(op, {x, y}, "loss/part");
  }

  // The sum of `own` over all parts, which the first pass finds.
  ValueId Total(ValueId own, const Shape& shape) {
    if (own_totals_.empty()) part_.totals = AppendInput(graph_, "loss/totals");
    const int64_t count = ElementCount(shape);
    own_totals_.push_back(graph_.Append("reshape", {own}, "loss/own", {{"shape", Ints{count}}}));
    const ValueId flat = graph_.Append("narrow", {part_.totals}, "loss/total",
                                       {{"start", part_.total_count}, {"count", count}});
    part_.total_count += count;
    return graph_.Append("reshape", {flat}, "loss/total", {{"shape", shape}});
  }

  Graph& graph_;
  const ValueId share_;
  PartLoss part_;
  ValueIds own_totals_;
};

}  // namespace

bool PoolsAddUp(PooledLoss& loss, const PartInputs& inputs, absl::Span<const ValueId> weights,
                const SampleSource& data, const Evaluator& evaluator) {
  Graph graph = loss.graph();
  const bool has_halves = std::ranges::any_of(graph.nodes, [](const Node& node) {
    const Attr* dtype = node.attrs.Find("dtype");
    return dtype != nullptr && (*dtype == kFloat16 || *dtype == kBFloat16);
  });
  const double tolerance = has_halves ? kHalfTolerance : kTolerance;
  std::vector<ValueId> outputs;
  for (const Pool& pool : loss.pools()) {
    outputs.push_back(AppendOwnTotal(graph, pool, inputs.samples));
    outputs.push_back(pool.count == kNoValue ? inputs.samples : pool.count);
  }
  const Evaluator::Trial trial = evaluator.Prepare(graph, std::move(outputs), weights);
  const NamedTensors batch = data.Spread(5);
  const std::vector<Tensor> whole = trial(inputs.Feed(graph, batch, 0, 5));
  const std::vector<Tensor> a = trial(inputs.Feed(graph, batch, 0, 2));
  const std::vector<Tensor> b = trial(inputs.Feed(graph, batch, 2, 3));
  for (size_t at = 0; at < whole.size(); ++at) {
    std::optional<Reduction>& reduction = loss.pools()[at / 2].reduction;
    if (!reduction && IsSumOf(whole[at], a[at], b[at], tolerance, 2.0 / 5, 3.0 / 5)) {
      reduction = Reduction::kMean;
      continue;
    }
    if (!IsSumOf(whole[at], a[at], b[at], tolerance)) return false;
    if (!reduction) reduction = Reduction::kSum;
  }
  return true;
}

std::vector<ValueId> AppendShares(Graph& graph, absl::Span<const ValueId> losses, ValueId share) {
  std::vector<ValueId> shares;
  if (losses.size() == 1) return shares;
  for (const ValueId loss : losses) {
    const ValueId sum = graph.Append("reduce_sum", {AppendWide(graph, loss)}, "loss/sum");
    shares.push_back(graph.Append("multiply", {sum, share}, "loss/term"));
  }
  return shares;
}

PartLoss AppendPartLoss(PooledLoss loss, const PartInputs& inputs, const NamedTensors& example,
                        const Evaluator& evaluator) {
  std::vector<ValueId> values;
  for (const Pool& pool : loss.pools()) values.push_back(pool.value);
  const std::vector<TensorType> types = evaluator.TypesOf(loss.graph(), values, example);
  const bool is_affine = loss.IsAffineIn([](const Pool& pool) { return pool.trains; });
  Joiner joiner(loss.graph(), inputs.share);
  for (size_t index = 0; index < values.size(); ++index) {
    const Pool& pool = loss.pools()[index];
    values[index] = joiner.Join(pool, types[index], is_affine && pool.trains);
  }
  loss.Substitute(values);
  PartLoss part = joiner.Finish(loss.AppendSum());
  part.terms = AppendShares(loss.graph(), loss.losses(), inputs.share);
  return part;
}

}  // namespace flatgrad::runtime

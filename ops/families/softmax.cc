// Softmax and its relatives, along one axis.
#include "ops/primitives/softmax.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

// A scalar counts as one element along axis 0, as in PyTorch.
Ints AxisOf(const Call& call) {
  const int64_t axis = call.Int("axis");
  if (call[0].rank() == 0 && (axis == 0 || axis == -1)) return {};
  Ints axes = {call[0].Axis(axis)};
  while (call.Bool("through_last") && axes.back() + 1 < call[0].rank()) {
    axes.push_back(axes.back() + 1);
  }
  return axes;
}

Expr SumAlong(const Call& call, Expr terms) { return Sum(terms, AxisOf(call), /*keep_dims=*/true); }

Expr BelowLargest(const Call& call) {
  return call[0] - Max(call[0], AxisOf(call), /*keep_dims=*/true);
}

Expr ExpandSoftmax(const Call& call) {
  const Expr powers = Exp(BelowLargest(call));
  return powers / SumAlong(call, powers);
}

Expr ExpandLogSoftmax(const Call& call) {
  const Expr shifted = BelowLargest(call);
  return shifted - Log(SumAlong(call, Exp(shifted)));
}

Exprs SoftmaxBp(const Backward& b) {
  const Expr y = b.output();
  return {Chain(b.upstream() - SumAlong(b, Chain(b.upstream(), y)), y)};
}

Exprs LogSoftmaxBp(const Backward& b) {
  return {b.upstream() - Chain(SumAlong(b, b.upstream()), Exp(b.output()))};
}

Expr Hardmax(const Call& call) {
  const Expr x = call[0];
  const Ints axis = AxisOf(call);
  if (axis.empty() || x.size() == 0) return Full(x, x.type(), 1);
  const int64_t count = ElementCount(Permuted(x.shape(), axis));
  const int64_t outer = ElementCount(IntSpan(x.shape()).first(axis[0]));
  const Expr first = Apply("argmax", {Reshape(x, {outer, count, -1})}, {{"axis", 1}});
  const Expr values = Constant(x, Tensor::FromInts({x.dtype(), {2}}, {0, 1}));
  return Reshape(Apply("onehot", {first, IntConstant(x, count), values}, {{"axis", 1}}), x.shape());
}

// Nothing unless the axis runs along rows. Regions serve the other axes.
std::optional<primitives::Softmax> OnRows(const Call& call, bool logarithm) {
  const Expr x = call[0];
  const Ints axis = AxisOf(call);
  if (x.size() == 0 || axis.empty() || DenseStrides(x.shape())[axis.back()] != 1) return {};
  const primitives::Softmax softmax = {{}, ElementCount(Permuted(x.shape(), axis)), logarithm};
  return Supports(softmax, x) ? std::optional(softmax) : std::nullopt;
}

template <bool kLogarithm>
Exprs Fast(const Call& call) {
  const auto softmax = OnRows(call, kLogarithm);
  return softmax ? Emit(*softmax, {call[0]}) : Exprs();
}

template <bool kLogarithm>
Exprs FastBp(const Backward& b) {
  const auto softmax = OnRows(b, kLogarithm);
  return softmax ? Emit(primitives::SoftmaxBp{{}, softmax->columns, kLogarithm},
                        {b.output(), b.upstream()})
                 : Exprs();
}

}  // namespace

void AddSoftmaxOps(OpRegistry& registry) {
  registry.Add({
      .name = "softmax",
      .doc = "exp(x) over its sum along the axis, without overflow. An entry of -inf gets 0, "
             "but a row of nothing else gets NaN. With through_last, the axes from that one on "
             "count as one.",
      .inputs = {"x"},
      .attrs = {{"axis", -1}, {"through_last", false}},
      .expand = ExpandSoftmax,
      .bp = SoftmaxBp,
      .fast = Fast<false>,
      .fast_bp = FastBp<false>,
      .samples = {"[2]{0,1} -> [2]{0.2689414213699951,0.7310585786300049}", "[3,19]",
                  "[2,5,3] axis=1",
                  "[1,2,2]{3,3,3,3} axis=1 through_last=true -> [1,2,2]{0.25,0.25,0.25,0.25}",
                  "[2,5,1] axis=1", "[] -> []{1}", "[0,3]", "[3,0]",
                  "[3]{1000,-inf,1000} kink -> [3]{0.5,0,0.5} <- [3]{0,0,0}",
                  "[2]{-inf,-inf} kink -> [2]{nan,nan}"},
      .rejects = {{"[2,3] axis=2", "no axis 2"}},
  });
  registry.Add({
      .name = "log_softmax",
      .doc = "The logarithm of softmax, which stays finite where softmax rounds to 0.",
      .inputs = {"x"},
      .attrs = {{"axis", -1}, {"through_last", false}},
      .expand = ExpandLogSoftmax,
      .bp = LogSoftmaxBp,
      .fast = Fast<true>,
      .fast_bp = FastBp<true>,
      .samples = {"[2]{0,1} -> [2]{-1.3132616875182228,-0.31326168751822286}", "[3,19]",
                  "[2,5,3] axis=0", "[0,3]",
                  "[3]{1000,-inf,0} kink -> [3]{0,-inf,-1000} <- [3]{-2,1,1}"},
  });
  registry.Add({
      .name = "hardmax",
      .doc = "1 at the first maximum along the axis, and 0 elsewhere. A NaN wins.",
      .inputs = {"x"},
      .attrs = {{"axis", -1}, {"through_last", false}},
      .no_gradient = true,
      .expand = Hardmax,
      .samples = {"[2,3]{1,3,3,2,nan,5} -> [2,3]{0,1,0,0,1,0}",
                  "[2,2]{1,4,2,3} axis=0 -> [2,2]{0,1,1,0}", "[2,0]",
                  "[2,2]{1,2,4,4} axis=0 through_last=true -> [2,2]{0,0,1,0}"},
  });
}

}  // namespace flatgrad::ops

// Running sums and products along an axis.
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/scan.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

using primitives::ScanOp;

// Operands are in the form of AroundAxis, and not empty.
Expr ScanLines(ScanOp op, bool reverse, ExprSpan operands) {
  return Apply("scan_lines", operands, {{"op", static_cast<int>(op)}, {"reverse", reverse}});
}

// Moves each line one step on in the direction of a scan, and starts it with `first`.
Expr Delayed(Expr x, bool reverse, double first) {
  const Expr start = FullAlong(x, 2, 1, first);
  const Expr rest = Slice(x, 2, reverse ? 1 : 0, x.dim(2) - 1);
  return reverse ? Concat({rest, start}, 2) : Concat({start, rest}, 2);
}

// With y[i] = y[i-1] * a[i] + b[i], the gradient t of b follows t[i] = t[i+1] * a[i+1] + g[i], an
// affine scan the other way, and that of a is t[i] * y[i-1]. Nothing is divided, so zeros are
// exact.
Exprs ScanLinesBp(const Backward& b) {
  const auto op = static_cast<ScanOp>(b.Int("op"));
  const bool reverse = b.Bool("reverse");
  if (op == ScanOp::kSum) return {ScanLines(op, !reverse, {b.upstream()})};
  const Expr factors = op == ScanOp::kProduct ? b[0] : b[1];
  const Expr total =
      ScanLines(ScanOp::kAffine, !reverse, {b.upstream(), Delayed(factors, !reverse, 0)});
  if (op == ScanOp::kProduct) return {Chain(total, Delayed(b.output(), reverse, 1))};
  return {total, Chain(total, Delayed(b.output(), reverse, 0))};
}

int AxisOf(const Call& call) {
  return call[0].Axis(call[1] ? call[1].ReadInt() : call.Int("axis"));
}

template <ScanOp kOp>
Expr Cumulative(const Call& call) {
  const Expr x = call[0];
  const int axis = AxisOf(call);
  if (x.size() == 0) return x;
  const bool reverse = call.Bool("reverse");
  Expr y = ScanLines(kOp, reverse, {AroundAxis(Widened(x), axis)});
  if (call.Bool("exclusive")) y = Delayed(y, reverse, kOp == ScanOp::kSum ? 0 : 1);
  return Cast(Reshape(y, x.shape()), x.dtype());
}

// No one shift suits all the sums of a line, so they are joined in pairs. Each round doubles the
// number of terms that an element holds.
Expr CumulativeLogSumExp(const Call& call) {
  const Expr x = call[0];
  const int axis = AxisOf(call);
  if (x.size() == 0) return x;
  const bool reverse = call.Bool("reverse");
  const int64_t length = x.dim(axis);
  Expr y = AroundAxis(x, axis);
  for (int64_t span = 1; span < length; span *= 2) {
    const int64_t pairs = length - span;
    const Expr joined = Apply("logaddexp", {Slice(y, 2, 0, pairs), Slice(y, 2, span, pairs)});
    y = reverse ? Concat({joined, Slice(y, 2, pairs, span)}, 2)
                : Concat({Slice(y, 2, 0, span), joined}, 2);
  }
  return Reshape(call.Bool("exclusive") ? Delayed(y, reverse, -HUGE_VAL) : y, x.shape());
}

Op AlongAxis(Op op) {
  op.inputs = {"x", Optional(Index("axis"))};
  op.attrs = {{"axis", 0}, {"exclusive", false}, {"reverse", false}};
  return op;
}

}  // namespace

void AddScansOps(OpRegistry& registry) {
  registry.Add({
      .name = "scan_lines",
      .doc = "The scan beneath cumsum, cumprod and their partners; see primitives::Scan.",
      .inputs = {"x", Optional("factors")},
      .attrs = {RequiredAttr("op", AttrType::kInt), RequiredAttr("reverse", AttrType::kBool)},
      .dtypes = kNumbers,
      .internal = true,
      .expand =
          [](const Call& call) {
            return Emit(primitives::Scan{static_cast<ScanOp>(call.Int("op")), call.Bool("reverse")},
                        call.inputs());
          },
      .bp = ScanLinesBp,
      .samples = {"[1,1,3,1]{1,2,3} [1,1,3,1]{9,2,0} op=2 reverse=false -> [1,1,3,1]{1,4,3}",
                  "[1,2,4,3] [1,2,4,3] op=2 reverse=true"},
  });
  registry.Add(AlongAxis({
      .name = "cumsum",
      .doc = "The running sum along an axis, from its end if reverse. If exclusive, each sum "
             "leaves its own element out.",
      .dtypes = kNumbers,
      .expand = Cumulative<ScanOp::kSum>,
      .samples = {"[3]{1,2,3} -> [3]{1,3,6} <- [3]{3,2,1}",
                  "[1,3]{1,2,3} int64[]{-1} exclusive=true reverse=true -> [1,3]{5,3,0}",
                  "[2,5,3] axis=1", "[0,2]"},
      .rejects = {{"[3] axis=1", "no axis 1"}},
  }));
  registry.Add(AlongAxis({
      .name = "cumprod",
      .doc = "The running product, with the attributes of cumsum. Its gradient is exact where "
             "factors are 0.",
      .dtypes = kNumbers,
      .expand = Cumulative<ScanOp::kProduct>,
      .samples = {"[4]{2,0,3,0} -> [4]{2,0,0,0} <- [4]{1,8,0,0}",
                  "[3]{2,3,4} exclusive=true -> [3]{1,2,6}", "[2,5,3] axis=1 reverse=true"},
  }));
  registry.Add(AlongAxis({
      .name = "logcumsumexp",
      .doc = "log(cumsum(exp(x))) with no overflow or underflow, with the attributes of cumsum.",
      .expand = CumulativeLogSumExp,
      .samples = {"[3]{-1000,0,0} -> [3]{-1000,0,0.6931471805599453} <- [3]{1,1.5,0.5}",
                  "[3]{5,0,0} exclusive=true reverse=true kink -> [3]{0.6931471805599453,0,-inf}",
                  "[2,5,3] axis=1", "[7] reverse=true", "[0,2]"},
  }));
}

}  // namespace flatgrad::ops

// A cross-entropy together with the layer before it, for a language model, whose logits would be
// its largest tensor by far.
#include <algorithm>

#include "base/memory.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/language/tracer.h"
#include "ops/primitives/checks.h"

namespace flatgrad::ops {
namespace {

// The operands of linear_cross_entropy. From kFactors on, they are pairs of x and w.
enum Operand : uint8_t { kLabels, kSampleWeights, kClassWeights, kBias, kFactors };

bool HasRows(size_t operand) {
  return operand < kFactors ? operand <= kSampleWeights : (operand - kFactors) % 2 == 0;
}

// Each count of rows is a plan of its own, so rows are skipped by quarters.
constexpr int64_t kRowCounts = 4;

Expr SumOfLosses(const Call& call, ExprSpan x, std::optional<int64_t> ignored) {
  Require((x.size() - kFactors) % 2 == 0, "the factors must be pairs of x and w.");
  Expr logits;
  for (size_t at = kFactors; at < x.size(); at += 2) {
    logits = logits ? logits + MatMul(x[at], x[at + 1]) : MatMul(x[at], x[at + 1]);
  }
  if (x[kBias]) logits = logits + x[kBias];
  if (call.Float("scale") != 1) logits = logits * call.Float("scale");
  if (call.Has("cap")) logits = Tanh(logits) * call.Float("cap");
  Attrs attrs = {{"reduction", "sum"}, {"label_smoothing", call.Float("label_smoothing")}};
  if (ignored) attrs.Set("ignore_index", *ignored);
  return Apply("softmax_cross_entropy", {logits, x[kLabels], x[kClassWeights], x[kSampleWeights]},
               attrs);
}

std::optional<int64_t> IgnoredLabel(const Call& call) {
  return call.Has("ignore_index") ? std::optional(call.Int("ignore_index")) : std::nullopt;
}

Expr LinearCrossEntropy(const Call& call) {
  return SumOfLosses(call, call.inputs(), IgnoredLabel(call));
}

// The rows to compute, among which are all that have a label. Nothing if that is all of them.
Expr RowsThatCount(Expr labels) {
  const int64_t unit = DivideRoundingUp(labels.size(), kRowCounts);
  const Expr counts = Cast(labels >= 0.0, kInt64);
  const Expr units = (SumAll(counts) + static_cast<double>(unit - 1)) / static_cast<double>(unit);
  const int64_t rows = Maximum(units, 1).ReadInt() * unit;
  return rows >= labels.size() ? Expr() : ApplyAll("top_k", {counts}, {{"k", rows}}, 2)[1];
}

// The sum, and then its gradients. Each chunk's follow its logits at once, and so free them. The
// partner states the same lines, and so finds them there; where there is none, nothing reads them.
Exprs InChunks(const Call& call) {
  Exprs all(call.inputs().begin(), call.inputs().end());
  const int64_t classes = all.back().dim(-1);
  if (all[kLabels].size() == 0 || classes == 0) return {};
  LinearCrossEntropy(call);  // It checks the operands.
  all[kLabels] =
      Emit(primitives::CheckLabels{classes, IgnoredLabel(call)}, {Cast(all[kLabels], kInt64)})[0];
  const Expr chosen = call.Has("ignore_index") ? RowsThatCount(all[kLabels]) : Expr();
  const auto choose = [&](ExprSpan x) { return Exprs{Apply("gather", {x[0], chosen})}; };
  for (size_t at = 0; chosen && at < all.size(); ++at) {
    if (all[at] && HasRows(at)) all[at] = choose({all[at]})[0];
  }
  const int64_t rows = all[kLabels].size();
  const int64_t step =
      DivideRoundingUp(rows, DivideRoundingUp(rows, std::max<int64_t>(call.Int("rows"), 1)));
  Exprs results(1 + all.size());
  std::vector<Exprs> pieces(all.size());
  const auto add = [](Expr& total, Expr term) { total = total ? total + term : term; };
  for (int64_t first = 0; first < rows; first += step) {
    Exprs chunk = all;
    for (size_t at = 0; at < all.size(); ++at) {
      if (all[at] && HasRows(at))
        chunk[at] = Slice(all[at], 0, first, std::min(step, rows - first));
    }
    const auto sum = [&](ExprSpan x) { return Exprs{SumOfLosses(call, x, -1)}; };
    add(results[0], sum(chunk)[0]);
    const Exprs gradients = call.tracer().Gradients(sum, chunk, {Scalar(results[0], 1)});
    for (size_t at = kSampleWeights; at < all.size(); ++at) {
      if (!all[at]) continue;
      const Expr gradient = gradients[at] ? gradients[at] : ZerosLike(chunk[at]);
      HasRows(at) ? pieces[at].push_back(gradient) : add(results[1 + at], gradient);
    }
  }
  for (size_t at = 0; at < all.size(); ++at) {
    if (pieces[at].empty()) continue;
    const Expr joined = Concat(pieces[at], 0);
    results[1 + at] = chosen ? call.tracer().Gradients(choose, {call[at]}, {joined})[0] : joined;
  }
  return results;
}

Expr FastLinearCrossEntropy(const Call& call) {
  const Exprs results = InChunks(call);
  return results.empty() ? Expr() : results[0];
}

Exprs FastLinearCrossEntropyBp(const Backward& b) {
  Exprs gradients = InChunks(b);
  if (!gradients.empty()) gradients.erase(gradients.begin());
  for (Expr& gradient : gradients) {
    if (gradient) gradient = Chain(b.upstream(), gradient);
  }
  return gradients;
}

}  // namespace

void AddLinearLossesOps(OpRegistry& registry) {
  registry.Add({
      .name = "linear_cross_entropy",
      .doc = "The summed softmax_cross_entropy of the logits scale * (x w + ... + bias), or of cap "
             "times the tanh of those. A plan holds only so many `rows` of them at a time.",
      .inputs = {Index("labels"), Optional(Setting("sample_weights")), Optional(Setting("weights")),
                 Optional("bias"), Many("factors")},
      .attrs = {RequiredAttr("rows", AttrType::kInt),
                OptionalAttr("ignore_index", AttrType::kInt),
                {"label_smoothing", 0.0},
                {"scale", 1.0},
                OptionalAttr("cap", AttrType::kFloat)},
      .internal = true,
      .expand = LinearCrossEntropy,
      .fast = FastLinearCrossEntropy,
      .fast_bp = FastLinearCrossEntropyBp,
      .samples = {"int64[2]{0,1} _ _ _ [2,1]{0,1} [1,2]{0,1} rows=1 -> []{1.0064088680781682}",
                  "int32[7]~0..4 _ _ [5] [7,3] [3,5] [7,2] [2,5] rows=3 scale=0.5 cap=3.0",
                  "int64[8]{9,2,9,9,0,9,1,9} [8]~0.5..2 [3]~0.5..2 _ [8,2] [2,3] rows=2 "
                  "ignore_index=9 label_smoothing=0.1"},
  });
}

}  // namespace flatgrad::ops

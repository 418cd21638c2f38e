#include "runtime/train/step/peer_moments.h"

#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/language/tracer.h"
#include "ops/support/axes.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/training/step.h"

namespace flatgrad::runtime {
namespace {

using ops::Call;
using ops::Expr;
using ops::Exprs;
using ops::Untyped;
using Expand = std::function<Exprs(const Call&)>;

}  // namespace

PeerMoments::PeerMoments(Peers& peers, Graph& graph, size_t norms)
    : peers_(peers),
      // The gradient of `after` orders the backward sums as `after` does the forward ones.
      sum_{.name = "sum_over_peers",
           .inputs = {"x", "after"},
           .outputs = {"total", "done"},
           .attrs = {{"index", 0}},
           .expand = ops::Expansion(Expand([this](const Call& call) {
             return EmitSum(call[0], call[1], 2 * call.Int("index"));
           })),
           .bp =
               [this](const ops::Backward& b) {
                 return EmitSum(b.upstream(0), b.HasUpstream(1) ? b.upstream(1) : b.output(1),
                                2 * b.Int("index") + 1);
               }},
      slots_(2 * norms) {
  std::vector<ops::AttrSpec> attrs = ops::BuiltinOps().Find("batch_norm")->attrs;
  attrs.emplace_back("index", 0);
  ExtendCustomOps(graph).Add({
      .name = kMomentsOp,
      .inputs = {"x", "running_mean", "running_variance", Untyped("present"), Untyped("after")},
      .outputs = {"mean", "variance", "done", ops::Optional("running_mean"),
                  ops::Optional("running_variance")},
      .attrs = std::move(attrs),
      .expand = ops::Expansion(Expand([this](const Call& call) { return ExpandMoments(call); })),
  });
}

// One sum carries the count and the first two powers, in float64 since the variance is a
// difference.
Exprs PeerMoments::ExpandMoments(const Call& call) const {
  const Expr x = Cast(call[0], kFloat64);
  const int axis = x.Axis(call.Int("axis"));
  const int64_t channels = x.dim(axis);
  const Ints others = OtherAxes(x, {axis});
  const auto each =
      static_cast<double>(x.size()) / static_cast<double>(std::max<int64_t>(channels, 1));
  const Expr own = ops::Concat(
      {ops::Sum(x, others), ops::Sum(Square(x), others), Full(x, {kFloat64, {1}}, each)}, 0);
  const Exprs summed =
      call.tracer().Apply({&sum_}, {own * call[3], call[4]}, {{"index", call.Int("index")}}, 2);
  const Expr count = Maximum(StopGradient(Slice(summed[0], 0, 2 * channels, 1)), 1);
  const auto unless_too_few = [&](Expr current, Expr running) {
    return Where(count < static_cast<double>(call.Int("least_count")), Reshape(running, {channels}),
                 current);
  };
  const Expr mean = unless_too_few(Slice(summed[0], 0, 0, channels) / count, call[1]);
  const Expr variance =
      unless_too_few(Relu(Slice(summed[0], 0, channels, channels) / count - Square(mean)), call[2]);
  const Expr tracked = call.Bool("unbiased") ? variance * count / Maximum(count - 1, 1) : variance;
  const auto narrow = [&](Expr value) { return Cast(value, call[0].dtype()); };
  const auto updated = [&](Expr running, Expr current) {
    const double momentum = call.Float("momentum");
    return running * momentum + Reshape(narrow(current), running.shape()) * (1 - momentum);
  };
  return {narrow(mean), narrow(variance), summed[1], updated(call[1], mean),
          updated(call[2], tracked)};
}

// The primitive, which runs on the host.
struct PeerMoments::Summing {
  PeerMoments* moments;
  int64_t slot;

  const char* name() const { return "sum_over_peers"; }
  Attrs Parameters() const { return {{"slot", slot}}; }
  ops::Types Infer(ops::TypeSpan inputs) const { return {inputs[0], inputs[1]}; }
  void Reference(const ops::Arrays& arrays) const {
    moments->Sum(slot, arrays.input<double>(0), arrays.input_types[0].size(),
                 arrays.output<double>(0));
    *arrays.output<double>(1) = 0;
  }
};

Exprs PeerMoments::EmitSum(Expr x, Expr after, int64_t slot) {
  return ops::Emit(Summing{this, slot}, {x, after});
}

void PeerMoments::Sum(int64_t index, const double* own, int64_t count, double* total) {
  Slot& slot = slots_[index];
  if (shared_ && !std::exchange(slot.summed, true)) {
    if (!slot.values) slot.values = Tensor::Uninitialized({kFloat64, {count}});
    std::copy_n(own, count, slot.values.mutable_data<double>());
    OrRefuse(peers_.Sum(slot.values));
  }
  std::copy_n(shared_ ? slot.values.data<double>() : own, count, total);
}

void PeerMoments::Start(bool shared) {
  shared_ = shared;
  for (Slot& slot : slots_) slot.summed = false;
}

}  // namespace flatgrad::runtime

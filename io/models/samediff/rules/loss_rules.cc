// Losses, whose backward ops end in _grad.
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// Inputs are predictions, weights and labels, and the first argument is the reduction.
Value LossWith(Translation& t, absl::string_view op, Attrs attrs) {
  constexpr const char* kReductions[] = {"none", "sum", "by_weight", "by_count"};
  attrs.Set("reduction", kReductions[t.Mode(0, 4)]);
  return Apply(op, t.Inputs(3), std::move(attrs));
}

// The first real is the attribute `kSetting`, if there is one.
template <Word kOp, Word kSetting = "">
Value Loss(Translation& t) {
  return LossWith(t, kOp.text, *kSetting.text ? Attrs{{kSetting.text, t.Real(0)}} : Attrs());
}

Value Poisson(Translation& t) { return LossWith(t, "log_poisson_loss", {{"full", t.Flag(1)}}); }
Value Cosine(Translation& t) { return LossWith(t, "cosine_distance_loss", {{"axis", t.Int(1)}}); }

Value DenseEntropy(Translation& t) {
  const int64_t axis = t.Int(0, -1);
  const Value terms = Apply("chain", {t.Data(1), Apply("log_softmax", {t[0]}, {{"axis", axis}})});
  return -1 * Apply("reduce_sum", {terms}, {{"axes", axis}});
}

// The labels come first.
Value SparseEntropy(Translation& t) {
  const Value labels = ExpandDims(t.Index(0), -1);
  const Value chosen =
      Apply("gather_elements", {Apply("log_softmax", {t[1]}), labels}, {{"axis", -1}});
  return -1 * Squeeze(chosen, -1);
}

Value SparseEntropySlope(Translation& t) {
  const Value slope = Apply("softmax", {t[1]});
  const Value labels = ExpandDims(t.Index(0), -1);
  const Value ones = CastLike(Apply("ones_like", {labels}), slope);
  return Apply("scatter_elements", {slope, labels, -1 * ones},
               {{"axis", -1}, {"reduction", "add"}});
}

// Targets, logits, and the weight of a positive target.
Value WeightedEntropy(Translation& t) {
  const Value surprise = Apply("softplus", {-1 * t[1]});
  return (1 - t[0]) * t[1] + ((t[2] + -1) * t[0] + 1) * surprise;
}

constexpr CustomRule kCustom[] = {
    {"l2_loss", +[](Value x) { return 0.5 * Apply("reduce_sqnorm", {x}); }},
    {"log_loss", Loss<"log_loss", "epsilon">, kLoss, Role::kLoss},
    {"absolute_difference_loss", Loss<"absolute_difference_loss">, kLoss, Role::kLoss},
    {"mean_sqerr_loss", Loss<"mean_sqerr_loss">, kLoss, Role::kLoss},
    {"mean_pairwssqerr_loss", Loss<"mean_pairwssqerr_loss">, kLoss, Role::kLoss},
    {"hinge_loss", Loss<"hinge_loss">, kLoss, Role::kLoss},
    {"huber_loss", Loss<"huber_loss", "delta">, kLoss, Role::kLoss},
    {"sigm_cross_entropy_loss", Loss<"sigm_cross_entropy_loss", "smoothing">, kLoss, Role::kLoss},
    {"softmax_cross_entropy_loss", Loss<"softmax_cross_entropy_loss", "smoothing">, kLoss,
     Role::kLoss},
    {"log_poisson_loss", Poisson, kLoss, Role::kLoss},
    {"cosine_distance_loss", Cosine, kLoss, Role::kLoss},
    {"softmax_cross_entropy_loss_with_logits", DenseEntropy, kLoss, Role::kLoss},
    {"sparse_softmax_cross_entropy_loss_with_logits", SparseEntropy},
    {"sparse_softmax_cross_entropy_loss_with_logits_grad", SparseEntropySlope},
    {"weighted_cross_entropy_with_logits", WeightedEntropy},
};

}  // namespace

RuleTable LossRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff

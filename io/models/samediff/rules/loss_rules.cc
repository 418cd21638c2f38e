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

// The gradient of the summed losses by their logits, which are the second operand after the labels.
Value ByLogits(Translation& t, const std::string& op, size_t count, const Attrs& attrs = {}) {
  Values operands;
  for (size_t input = 0; input < count; ++input)
    operands.push_back(input == 1 ? t[1] : t.Index(input));
  operands.push_back(Apply("ones_like", {Apply(op, operands, attrs)}));
  return t.ApplyAll(op + "_bp", operands, attrs, count)[1];
}

Value SparseEntropySlope(Translation& t) {
  return ByLogits(t, "sparse_softmax_cross_entropy_loss_with_logits", 2);
}
Value CtcSlope(Translation& t) {
  return ByLogits(t, "ctc_loss", 4, {{"blank_index", t.Int(0, 0)}});
}

constexpr CustomRule kCustom[] = {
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
    {"sparse_softmax_cross_entropy_loss_with_logits_grad", SparseEntropySlope},
    {"ctc_loss_grad", CtcSlope},
};

}  // namespace

RuleTable LossRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff

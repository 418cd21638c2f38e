#include "runtime/transform/heads/loss_options.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/refusal.h"

namespace flatgrad::runtime {

std::vector<std::string> LossKinds() {
  return {kCrossEntropy, kBinaryCrossEntropy, kSquaredError,   kAbsoluteError,
          kHuber,        kDivergence,         kCosineDistance, kNextToken};
}

bool HasClasses(const std::string& kind) {
  return kind == kCrossEntropy || kind == kBinaryCrossEntropy || kind == kNextToken;
}

bool BearsScaledLabels(const std::string& kind) {
  return kind != kDivergence && kind != kCosineDistance;
}

void LossOptions::Check(const std::string& kind) const {
  const std::vector<std::string> kinds = LossKinds();
  Require(std::ranges::count(kinds, kind) > 0, "no loss is named ", Quoted(kind), ". There are ",
          absl::StrJoin(kinds, ", "), ".");
  const auto refuse_if = [&](bool is_idle, const char* flag) {
    Require(!is_idle, "the loss ", kind, " has no use for ", flag, ".");
  };
  refuse_if(!class_weights.empty() && !HasClasses(kind), "--class-weights");
  refuse_if(label_smoothing > 0 && !HasClasses(kind) && kind != kDivergence, "--label-smoothing");
  refuse_if(ignore_index && (kind == kDivergence || kind == kCosineDistance), "--ignore-index");
  refuse_if(delta && kind != kHuber, "--delta");
  Require(delta != 0.0, "--delta must be above 0.");
  Require(class_weights.empty() || std::ranges::max(class_weights) > 0,
          "--class-weights are all 0, so nothing would count.");
}

void LossOptions::RequireUnused() const {
  Require(*this == LossOptions(), "the model's own loss is used, on which options such as ",
          "--class-weights have no effect. For another loss, give --attach.");
}

}  // namespace flatgrad::runtime

#include "flatgrad/runtime/train/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/wording.h"

namespace flatgrad::runtime {

LearningRate::LearningRate(const OptimizerSettings& settings, int64_t steps, int64_t epochs)
    : rate_(*settings.rate),
      warmup_steps_(settings.warmup_steps.value_or(0)),
      schedule_(settings.schedule) {
  const std::vector<std::string> kinds = {"constant", "step",    "cosine",
                                          "power",    "sigmoid", "table"};
  const auto found =
      schedule_.kind.empty() ? kinds.begin() : std::ranges::find(kinds, schedule_.kind);
  Require(found != kinds.end(), "no schedule is named ", Quoted(schedule_.kind), ". There are ",
          QuotedList(kinds), ".");
  kind_ = static_cast<Kind>(found - kinds.begin());
  Require(warmup_steps_ >= 0, "the warm-up is ", warmup_steps_, " steps, but cannot be negative.");
  Require(kind_ == Kind::kSigmoid || schedule_.period.value_or(1) > 0, "the schedule's period is ",
          schedule_.period.value_or(1), ", but must be above 0.");
  if (!schedule_.factor) schedule_.factor = kind_ == Kind::kStep ? 0.1 : 0;
  if (schedule_.period) return;
  if (kind_ == Kind::kStep) {
    schedule_.counts_epochs = true;
    schedule_.period = 1;
  } else if (kind_ == Kind::kCosine) {
    schedule_.period =
        std::max<int64_t>(schedule_.counts_epochs ? epochs : steps - warmup_steps_, 1);
  }
}

double LearningRate::After(int64_t steps, int64_t epochs) const {
  if (steps < warmup_steps_) {
    return rate_ * static_cast<double>(steps + 1) / static_cast<double>(warmup_steps_);
  }
  const double rate =
      rate_ *
      Multiplier(static_cast<double>(schedule_.counts_epochs ? epochs : steps - warmup_steps_));
  if (!std::isfinite(rate) || rate < 0) {
    Refuse("the ", schedule_.kind, " schedule gives the rate ", rate, " at step ", steps + 1, ".");
  }
  return rate;
}

double LearningRate::Multiplier(double count) const {
  const double factor = *schedule_.factor;
  switch (kind_) {
    case Kind::kConstant:
      return 1;
    case Kind::kStep:
      return std::pow(factor, std::floor(count / *schedule_.period));
    case Kind::kCosine: {
      const double angle = std::numbers::pi * std::min(count / *schedule_.period, 1.0);
      return factor + (1 - factor) * (1 + std::cos(angle)) / 2;
    }
    case Kind::kPower:
      if (count >= schedule_.period.value_or(INFINITY)) return 0;
      return std::pow(1 + factor * count, schedule_.power.value_or(1));
    case Kind::kSigmoid:
      return 1 / (1 + std::exp(-factor * (count - schedule_.period.value_or(0))));
    case Kind::kTable:
      break;
  }
  const auto later = schedule_.table.upper_bound(static_cast<int64_t>(count));
  return later == schedule_.table.begin() ? 1 : std::prev(later)->second;
}

}  // namespace flatgrad::runtime

#include "runtime/train/step/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/refusal.h"
#include "base/wording.h"

namespace flatgrad::runtime {
namespace {

// As in PyTorch's ReduceLROnPlateau. A new best is lower than the old by this part of it.
constexpr double kPlateauThreshold = 1e-4;
constexpr double kPlateauPatience = 10;

// The point of the course at which so many steps are done.
Elapsed PointAfter(int64_t steps, absl::Span<const Elapsed> course) {
  Elapsed last;
  for (const Elapsed& next : course) {
    if (next.steps > steps) {
      const auto between = [&](int64_t from, int64_t to) {
        return from + static_cast<int64_t>(static_cast<double>(steps - last.steps) *
                                           static_cast<double>(to - from) /
                                           static_cast<double>(next.steps - last.steps));
      };
      return {steps, between(last.epochs, next.epochs), between(last.paced, next.paced)};
    }
    last = next;
  }
  return {steps, last.epochs, last.paced};
}

}  // namespace

LearningRate::LearningRate(const OptimizerSettings& settings, absl::Span<const Elapsed> course)
    : rate_(*settings.rate), schedule_(settings.schedule) {
  const std::vector<std::string> kinds = {"constant", "step",  "cosine",  "linear",
                                          "plateau",  "power", "sigmoid", "table"};
  const auto found =
      schedule_.kind.empty() ? kinds.begin() : std::ranges::find(kinds, schedule_.kind);
  Require(found != kinds.end(), "no schedule is named ", Quoted(schedule_.kind), ". There are ",
          QuotedList(kinds), ".");
  kind_ = static_cast<Kind>(found - kinds.begin());
  const int64_t warmup = settings.warmup_steps.value_or(0);
  Require(warmup >= 0, "the warm-up is ", warmup, " steps, but cannot be negative.");
  Require(kind_ == Kind::kSigmoid || schedule_.period.value_or(1) > 0, "the schedule's period is ",
          schedule_.period.value_or(1), ", but must be above 0.");
  if (warmup > 0) warmed_up_ = PointAfter(warmup, course);
  if (!schedule_.factor)
    schedule_.factor = kind_ == Kind::kStep || kind_ == Kind::kPlateau ? 0.1 : 0;
  if (kind_ == Kind::kPlateau) {
    Require(!schedule_.period || schedule_.counts_epochs,
            "a plateau is judged after each epoch, so give its length with --decay-epochs.");
    schedule_.period = schedule_.period.value_or(kPlateauPatience);
  }
  if (kind_ == Kind::kStep && !schedule_.period) {
    schedule_.counts_epochs = true;
    schedule_.period = 1;
  }
  measure_ = schedule_.counts_epochs  ? &Elapsed::epochs
             : SpansTheRun(schedule_) ? &Elapsed::paced
                                      : &Elapsed::steps;
  if (SpansTheRun(schedule_)) {
    schedule_.period = std::max<int64_t>(course.back().*measure_ - warmed_up_.*measure_, 1);
  }
}

double LearningRate::After(const Elapsed& done) const {
  if (done.steps < warmed_up_.steps) {
    return rate_ * static_cast<double>(done.steps + 1) / static_cast<double>(warmed_up_.steps);
  }
  const double rate =
      rate_ * Multiplier(static_cast<double>(done.*measure_ - warmed_up_.*measure_));
  if (!std::isfinite(rate) || rate < 0) {
    Refuse("the ", schedule_.kind, " schedule gives the rate ", rate, " at step ", done.steps + 1,
           ".");
  }
  return rate;
}

void LearningRate::Observe(const TrainProgress& epoch) {
  if (kind_ != Kind::kPlateau || (warmed_up_.steps > 0 && epoch.step <= warmed_up_.steps)) return;
  const double loss = epoch.validation_loss.value_or(epoch.loss);
  if (loss < best_loss_ * (1 - std::copysign(kPlateauThreshold, best_loss_))) {
    best_loss_ = loss;
    stale_epochs_ = 0;
  } else if (static_cast<double>(++stale_epochs_) > *schedule_.period) {
    ++falls_;
    stale_epochs_ = 0;
  }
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
    case Kind::kLinear:
      return factor + (1 - factor) * (1 - std::min(count / *schedule_.period, 1.0));
    case Kind::kPlateau:
      return std::pow(factor, static_cast<double>(falls_));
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

bool SpansTheRun(const RateSchedule& schedule) {
  return (schedule.kind == "cosine" || schedule.kind == "linear") && !schedule.period;
}

bool ContinuesSchedule(const OptimizerSettings& given) {
  return given.schedule.kind.empty() && !given.warmup_steps;
}

}  // namespace flatgrad::runtime

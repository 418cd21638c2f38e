// Random ops. They have SameDiff's distributions, but not its numbers.
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// The first operand is the shape, and the last the key.
Value Draw(Translation& t, absl::string_view op) {
  const Value like = Apply("fill", {Cast(t[0], kInt64), t.Number(0)});
  return Apply(op, {like, t[t.input_count() - 1]}, {{"seed", t.arguments().id}});
}

// The bounds are inputs or reals. Integers lie below the upper one too.
Value Uniform(Translation& t) {
  const Value unit = Draw(t, "random_uniform");
  const Value low = t.Has(3) ? CastLike(t[1], unit) : t.Number(t.Real(0, 0));
  const Value high = t.Has(3) ? CastLike(t[2], unit) : t.Number(t.Real(1, 1));
  const Value drawn = low + unit * (high - low);
  return IsFloat(t.output_type().value_or(kFloat32)) ? drawn : Apply("floor", {drawn});
}

Value Normal(Translation& t) { return t.Real(1) * Draw(t, "random_normal") + t.Real(0); }
Value Bernoulli(Translation& t) { return Draw(t, "random_uniform") < t.Real(0); }
Value Exponential(Translation& t) {
  return -1 / t.Real(0) * Apply("log1p", {-1 * Draw(t, "random_uniform")});
}

// The shape, alpha, perhaps beta, and the key.
Value Gamma(Translation& t) {
  return Apply("random_gamma",
               {t.Index(0), t[1], t.Has(3) ? t[2] : Value(), t[t.input_count() - 1]},
               {{"seed", t.arguments().id}});
}

// The argument is the axis that holds the batch, and by default the last.
Value Multinomial(Translation& t) {
  return Apply("random_multinomial", {t[0], t.Index(1), t[2]},
               {{"batch_axis", t.Int(0, -1)}, {"seed", t.arguments().id}});
}

// The real is the share that is kept. Like any imported dropout, it drops only in training mode.
Value Dropout(Translation& t) {
  return Apply("dropout", {t[0]}, {{"ratio", 1 - t.Real(0)}, {"seed", t.arguments().id}});
}

constexpr CustomRule kCustom[] = {
    {"randomuniform", Uniform, kNone, Role::kRandom},
    {"random_gamma", Gamma, kNone, Role::kRandom},
    {"random_multinomial", Multinomial, kNone, Role::kRandom},
    {"random_normal", Normal, kNone, Role::kRandom},
    {"random_bernoulli", Bernoulli, kNone, Role::kRandom},
    {"random_exponential", Exponential, kNone, Role::kRandom},
};

constexpr LegacyRule kLegacy[] = {
    {OpType::Random, 1, "dropout", +[](Translation& t) { return t.Real(0) * Dropout(t); }},
    {OpType::Random, 2, "dropout_inverted", Dropout},
};

}  // namespace

RuleTable RandomRules() { return {kCustom, kLegacy}; }

}  // namespace flatgrad::importers::samediff

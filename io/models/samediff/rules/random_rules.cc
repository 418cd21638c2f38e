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

// The real is the share that is kept. Like any imported dropout, it drops only in training mode.
Value Dropout(Translation& t) {
  return Apply("dropout", {t[0]}, {{"ratio", 1 - t.Real(0)}, {"seed", t.arguments().id}});
}

constexpr CustomRule kCustom[] = {
    {"randomuniform", Uniform, kNone, Role::kRandom},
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

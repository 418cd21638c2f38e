// x * cos + (-b, a) * sin, where a and b are the halves of x's rows, or their even and odd
// elements.
#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;

constexpr int kMostCasts = 2;

struct Rotation {
  ValueId x = kNoValue;
  ValueId cut = kNoValue;  // x, or a cast of it that may do nothing.
  ValueId cosines = kNoValue;
  ValueId sines = kNoValue;
  ValueId first = kNoValue;
  ValueId second = kNoValue;
  ValueId stacked = kNoValue;  // -second and first, joined.
  ValueId turned = kNoValue;   // The same in x's shape.
  Attr axis = false;           // Of that joint.

  static ValueId SkipReshape(Match& match, ValueId value) {
    const Node* reshape = match.Take(value, {OpKind::kReshape});
    return reshape != nullptr ? reshape->inputs[0] : value;
  }

  bool TakeTurned(Match& match, ValueId value) {
    stacked = SkipReshape(match, turned = value);
    const Node* joint = match.Take(stacked, {"concat", "stack"}, 2);
    if (joint == nullptr || joint->inputs.size() != 2) return false;
    const Node* negated = match.Take(SkipReshape(match, joint->inputs[0]), {"neg"});
    if (negated == nullptr) return false;
    axis = TypedAttr(*joint, "axis", 0);
    first = SkipReshape(match, joint->inputs[1]);
    second = negated->inputs[0];
    const Node* cuts[] = {match.TakeAnyOutput(first, {"slice", "split"}),
                          match.TakeAnyOutput(second, {"slice", "split"})};
    if (cuts[0] == nullptr || cuts[1] == nullptr) return false;
    cut = cuts[0]->inputs[0];
    return cuts[1]->inputs[0] == cut;
  }

  bool Take(Match& match, ValueId result) {
    const auto mates = [&](ValueId left, ValueId right) {
      sines = right;
      return TakeTurned(match, left);
    };
    const auto own = [&](ValueId left, ValueId right) {
      cosines = right;
      ValueId source = cut;
      for (int step = 0; step < kMostCasts && source != left; ++step) {
        if (const Node* cast = match.Take(source, {OpKind::kCopyOrCast})) source = cast->inputs[0];
      }
      return source == (x = left);
    };
    return match.TakeEitherWay(result, "add", [&](ValueId left, ValueId right) {
      return match.TakeEitherWay(right, "multiply", mates) &&
             match.TakeEitherWay(left, "multiply", own);
    });
  }

  // Equal views are one value, so the cuts are judged by making the right ones again.
  Expr operator()(const Values& values) const {
    const Expr input = values.at(x);
    const Expr joint = values.at(stacked);
    if (!IsFloat(input.dtype()) || input.rank() == 0 || input.dim(-1) % 2 != 0 ||
        values.at(turned).type() != input.type() || joint.Axis(axis.AsInt()) != joint.rank() - 1) {
      return {};
    }
    for (const ValueId table : {cosines, sines}) {
      if (BroadcastShapes(values.at(table).shape(), input.shape()) != input.shape()) return {};
    }
    const int64_t half = input.dim(-1) / 2;
    const bool interleaved = joint.dim(-1) != input.dim(-1);
    const int64_t step = interleaved ? 2 : 1;
    if ((interleaved && joint.dim(-1) != 2) ||
        values.at(first).value() != Slice(input, -1, 0, half, step).value() ||
        values.at(second).value() != Slice(input, -1, interleaved ? 1 : half, half, step).value()) {
      return {};
    }
    return ops::Apply("turn_pairs", {input, values.at(cosines), values.at(sines)},
                      {{"interleaved", interleaved}});
  }
};

}  // namespace

Fusion MatchRotation(Match& match, ValueId result) {
  Rotation rotation;
  return rotation.Take(match, result) ? Fusion(rotation) : Fusion();
}

}  // namespace flatgrad::runtime

// Expands ops that are written for one item, for many items at once. It stands between the ops and
// another emitter, and sees only instructions, so no op has a rule of its own. Internal.
//
// A value is either shared by all items, and then computed once, or is a stack with one more axis
// in front.
#pragma once

#include <deque>

#include "ops/language/tracer.h"

namespace flatgrad::runtime {

// A value in the emitter below.
struct Batched {
  ops::Expr value;
  bool is_stack = false;
};

class Batcher final : public ops::Emitter {
 public:
  // The items cannot go on together, as when the elements of each decide a shape. Not a refusal, so
  // that no op takes it for its own.
  struct Apart {};

  // `count` is positive, and `below` must outlive this.
  Batcher(ops::Emitter& below, int64_t count) : below_(below), count_(count) {}

  ops::Emitter& below() const { return below_.emitter(); }

  // From a value of the emitter below, and back.
  ops::Id Lift(ops::Id value, bool is_stack);
  Batched Lowered(ops::Id value) const { return values_[value].batched; }
  ops::Id StackOf(ops::Id value) const;
  ops::Id ItemOf(ops::Id value, int64_t index) const;

  // Throws Apart once `work` has written a long program, or has read more than a few values.
  ops::Exprs Briefly(absl::FunctionRef<ops::Exprs()> work);

  ops::Ids Emit(ops::Instruction instruction, absl::Span<const TensorType> results) override;
  ops::Id Constant(Tensor value) override;
  const TensorType& TypeOf(ops::Id value) const override { return values_[value].type; }
  Tensor Read(ops::Id value) override;
  bool IsConstant(ops::Id value) const override;
  std::optional<double> Uniform(ops::Id value) const override;
  std::optional<Ints> Transposed(ops::Id value) const override;
  bool WantsFused() const override { return below().WantsFused(); }
  bool Supports(const ops::Primitive& fused, DType dtype) const override {
    return below().Supports(fused, dtype);
  }
  const ops::RunControl* control() const override { return below().control(); }

 private:
  struct Value {
    Batched batched;
    TensorType type;  // Of one item.
  };

  void Spend(int64_t lines);
  ops::Id EmitOnStacks(ops::Instruction instruction, const TensorType& result);

  ops::Tracer below_;
  const int64_t count_;
  std::deque<Value> values_;
  std::optional<int64_t> lines_left_;
};

// These add bare instructions, with no gradient.
ops::Expr AsStack(Batched x, int64_t count);
ops::Expr ItemOf(Batched x, int64_t index);
ops::Expr Stack(ops::ExprSpan items);  // They have one type.
// Puts axes of size 1 after the first of a stack, until its items have `rank` axes.
ops::Expr WithItemRank(ops::Expr stack, int rank);

}  // namespace flatgrad::runtime

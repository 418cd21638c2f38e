// Applies ops to Exprs, and derives their partners. Internal; not for concurrent callers.
//
// A partner is derived by running the op again with a tape on, and walking the tape backwards. The
// tape lists uses of ops that have a partner of their own; all others dissolve into those. It
// tracks slots and not values, so nothing that the emitter merges or folds can change a derivative.
//
// An op on 16-bit floats computes in float32, and hands that value on to the next one, through any
// views or casts to float32 between them. So nothing overflows or underflows between the pieces of
// a norm, nor in a gradient on its way. The rounded value is what is stored, compared and indexed.
#pragma once

#include <deque>

#include "absl/container/flat_hash_map.h"
#include "ops/language/registry.h"
#include "ops/primitives/instruction.h"

namespace flatgrad::ops {

class Tracer {
 public:
  // Something that holds values for later ops, for as long as it lives.
  class Holder {
   public:
    explicit Holder(Tracer& tracer) : tracer_(tracer) { tracer.holders_.push_back(this); }
    Holder(const Holder&) = delete;
    Holder& operator=(const Holder&) = delete;
    virtual ~Holder() { tracer_.holders_.pop_back(); }

    virtual void VisitHeld(absl::FunctionRef<void(Expr)> visit) = 0;

   private:
    Tracer& tracer_;
  };

  explicit Tracer(Emitter& emitter) : emitter_(emitter) {}

  Emitter& emitter() const { return emitter_; }
  Expr Wrap(Id value) { return {this, value, 0}; }
  Expr Constant(Tensor value) { return Wrap(emitter_.Constant(std::move(value))); }

  Ids Emit(Instruction instruction, absl::Span<const TensorType> results);

  // Checks and promotes the operands, and expands the op or its partner. `output_count` is how many
  // results the caller lists; there may be more.
  Exprs Apply(OpUse use, ExprSpan inputs, const Attrs& attrs, int output_count);

  // The gradients of `function` at `inputs`, given one upstream for each of its first results. A
  // missing upstream is zero, and a gradient that is known to be zero is missing.
  Exprs Gradients(absl::FunctionRef<Exprs(ExprSpan)> function, ExprSpan inputs, ExprSpan upstreams);

  // A cast that only the engine asks for, which therefore need not round to 16 bits.
  Expr Convert(Expr x, DType dtype);
  // Widens a 16-bit float to the float32 number that is stored, and not to the one that it was
  // rounded from. No gradient flows through that.
  Expr AsStored(Expr x) { return IsHalf(x.dtype()) ? Wrap(Widened(x.value())) : x; }

  // Visits what later ops may read: the holders' values, and those on the tape.
  void VisitLive(absl::FunctionRef<void(Id)> visit) const;

 private:
  struct Entry {
    const Op* op;  // Null for a plain copy of one slot into another.
    Exprs inputs;
    Exprs outputs;
    Attrs attrs;
    int output_count;
  };
  class Sweep;

  Exprs ApplyPartner(OpUse use, ExprSpan inputs, const Attrs& attrs, int output_count);
  Exprs Expand(const Op& op, ExprSpan inputs, const Attrs& attrs, int output_count);
  Exprs PartnerOf(const Entry& entry, ExprSpan upstreams, bool traced);
  Expr WithNewSlot(Expr x);
  // A 16-bit value as float32: as it is stored, or as it was before it was rounded.
  Id Widened(Id value);
  Id Unrounded(Id value);

  Emitter& emitter_;
  std::vector<Holder*> holders_;
  std::deque<Entry> tape_;
  absl::flat_hash_map<Id, Id> unrounded_;  // For 16-bit values, the float32 ones behind them.
  int32_t next_slot_ = 1;                  // Slot 0 marks what no gradient is wanted for.
};

}  // namespace flatgrad::ops

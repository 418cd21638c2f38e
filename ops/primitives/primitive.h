// A primitive is a step of a program that is more than element-wise work, a reduction or a view: a
// product, a convolution, a gather. It is data and a plain loop, and says nothing of how to be
// fast.
//
// Each is a struct of typed parameters in this folder, in the namespace `primitives`, with:
//   name()              for listings and profiles
//   Infer(inputs)       the types of its results. The op that emits it has checked the operands
//   Reference(arrays)   the loop that defines it. It writes every element of every result, and may
//                       refuse (refusal.h), but stays within its arrays whatever they hold
// and, where they apply:
//   Parameters()        all its fields, by which it prints and by which equal uses merge
//   Flops(inputs)       its arithmetic. With the bytes that it moves, this estimates its time
//   kFused              it stands for a definition in other ops, which serves where a back end
//                       lacks it. The results that only its partner reads mean what that back end
//                       makes them mean, so no reference loop takes its place
//   kSkipsResults       Reference takes null for a result that nobody reads
//   KeepsRowsApart(inputs)  whether each row of its first result follows from the same row of its
//                       first operand alone, whichever axes count those rows
//   kUpdatedOperand     the index of an operand of which its first result is a copy with some
//                       elements changed. The two may be the same memory, and then it copies
//                       nothing
// A back end's own primitives, which only it emits, have no Reference. One that lays out weights
// has:
//   Unpack(result, operand)  writes its first operand back, dense, from its first result, with the
//                       same bits. The weight as it was read then leaves memory (graph/stowage.h)
//   Unpacks()           if only some of its parameters allow that: whether these do
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <typeindex>
#include <vector>

#include "base/refusal.h"
#include "graph/attrs.h"
#include "graph/tensor.h"

namespace flatgrad::ops {

using Types = std::vector<TensorType>;
using TypeSpan = absl::Span<const TensorType>;

Types TypesOf(absl::Span<const Tensor> tensors);

// How the caller bounds a run.
struct RunControl {
  const std::atomic<bool>* cancelled = nullptr;  // It may be set while the run goes on.
  int64_t max_iterations = 0;                    // Of any loop, with those inside; 0 is no limit.

  void RefuseIfCancelled() const;
};

// The memory of one use of a primitive, aligned to its elements only. No input overlaps an output,
// but see kUpdatedOperand.
struct Buffers {
  const std::byte* const* inputs;
  std::byte* const* outputs;  // Uninitialised.

  template <typename T>
  const T* input(int64_t index) const {
    return reinterpret_cast<const T*>(inputs[index]);
  }
  template <typename T>
  T* output(int64_t index) const {
    return reinterpret_cast<T*>(outputs[index]);
  }
};

// What a reference loop works on. All are dense, and at least one output is not empty.
struct Arrays : Buffers {
  TypeSpan input_types;
  TypeSpan output_types;
  const RunControl& control;

  // One element of an input or an output by its flat index, converted as by `cast`.
  double Get(int64_t which, int64_t index) const;
  void Set(int64_t which, int64_t index, double value) const;
};

template <typename P>
concept HasReference = requires(const P& primitive, const Arrays& arrays) {
  primitive.Reference(arrays);
};

template <typename P>
concept HasUnpack = requires(const P& primitive, const Tensor& result, Tensor& operand) {
  primitive.Unpack(result, operand);
};

// Holds any primitive. It never changes, and copies share it.
class Primitive {
 public:
  template <typename P>
  static std::shared_ptr<const Primitive> Of(P primitive);
  virtual ~Primitive() = default;

  template <typename P>
  const P& as() const;  // For the P that is its kind.

  virtual std::type_index kind() const = 0;
  virtual const char* name() const = 0;
  virtual Types Infer(TypeSpan inputs) const = 0;
  virtual void Reference(const Arrays& arrays) const = 0;
  virtual Attrs Parameters() const = 0;
  virtual double Flops(TypeSpan inputs) const = 0;
  virtual bool needs_its_backend() const = 0;  // It is fused, or a back end's own.
  virtual bool skips_results() const = 0;
  virtual bool KeepsRowsApart(TypeSpan inputs) const = 0;
  virtual int updated_operand() const = 0;  // Or -1.
  virtual bool Unpacks() const = 0;
  virtual void Unpack(const Tensor& result, Tensor& operand) const = 0;

 private:
  template <typename P>
  struct Holder;
};

template <typename P>
struct Primitive::Holder final : Primitive {
  explicit Holder(P given) : held(std::move(given)) {}

  std::type_index kind() const override { return typeid(P); }
  const char* name() const override { return held.name(); }
  Types Infer(TypeSpan inputs) const override { return held.Infer(inputs); }
  void Reference(const Arrays& arrays) const override {
    if constexpr (HasReference<P>) return held.Reference(arrays);
    AbortOnBrokenInvariant("a back end's own primitive has left it", __FILE__, __LINE__);
  }
  Attrs Parameters() const override {
    if constexpr (!std::is_empty_v<P>) return held.Parameters();
    return {};
  }
  double Flops(TypeSpan inputs) const override {
    if constexpr (requires { held.Flops(inputs); }) return held.Flops(inputs);
    return 0;
  }
  bool needs_its_backend() const override {
    return !HasReference<P> || requires { P::kFused; };
  }
  bool skips_results() const override {
    return requires { P::kSkipsResults; };
  }
  bool KeepsRowsApart(TypeSpan inputs) const override {
    if constexpr (requires { held.KeepsRowsApart(inputs); }) return held.KeepsRowsApart(inputs);
    return false;
  }
  int updated_operand() const override {
    if constexpr (requires { P::kUpdatedOperand; }) return P::kUpdatedOperand;
    return -1;
  }
  bool Unpacks() const override {
    if constexpr (requires { held.Unpacks(); }) return held.Unpacks();
    return HasUnpack<P>;
  }
  void Unpack(const Tensor& result, Tensor& operand) const override {
    if constexpr (HasUnpack<P>) return held.Unpack(result, operand);
    AbortOnBrokenInvariant("the primitive cannot unpack", __FILE__, __LINE__);
  }

  const P held;
};

template <typename P>
std::shared_ptr<const Primitive> Primitive::Of(P primitive) {
  return std::shared_ptr<const Primitive>(
      static_cast<Primitive*>(new Holder<P>(std::move(primitive))));
}

template <typename P>
const P& Primitive::as() const {
  return static_cast<const Holder<P>*>(this)->held;
}

}  // namespace flatgrad::ops

namespace flatgrad::primitives {

using ops::Arrays;
using ops::Types;
using ops::TypeSpan;

// Calls visit(T{}) for a dtype that is float32 or float64.
template <typename Visit>
auto VisitFloat(DType dtype, const Visit& visit) {
  return dtype == kFloat32 ? visit(float{}) : visit(double{});
}

// The same for one that may also be int64 or uint64.
template <typename Visit>
void VisitWide(DType dtype, const Visit& visit) {
  if (IsFloat(dtype)) return VisitFloat(dtype, visit);
  dtype == kInt64 ? visit(int64_t{}) : visit(uint64_t{});
}

// The type in which sums and products of T wrap, if it is an integer.
template <typename T, typename Float = T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, Float>;

inline Shape WithSize(Shape shape, int axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

// One link of the chain rule: a zero upstream gives zero, whatever the slope.
inline double Chain(double upstream, double slope) { return upstream == 0 ? 0 : upstream * slope; }

}  // namespace flatgrad::primitives

// Receives the expansions of ops, and simplifies them on the way in: equal instructions merge,
// small constants fold, views compose, and element-wise work follows its operands' memory order, so
// that a transpose travels through the graph until it meets its inverse. Internal.
//
// The rules live in simplify_views.cc and simplify_elements.cc.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "runtime/compile/backend.h"

namespace flatgrad::runtime {

class Stager;  // stager.h

class ProgramBuilder final : public ops::Emitter {
 public:
  // `stager` computes what is read, and must outlive this.
  ProgramBuilder(const Backend& backend, Stager& stager, const ops::RunControl& control = {});

  void SetOrigin(int node) { origin_ = node; }
  Id Input(int index, const TensorType& type);
  // A dense value of its own for each, which a plan can write straight into the caller's buffer.
  std::vector<Id> Outputs(absl::Span<const Id> values);

  // For a primitive that may never end, and so is not folded at once. The rest are for its use too.
  Ids AddUnbounded(std::shared_ptr<const ops::Primitive> primitive, Ids inputs);
  // Read of a dense value that `read` gives, if it has not been read before.
  Tensor ReadOnce(Id value, absl::FunctionRef<Tensor()> read);
  void Keep(std::shared_ptr<const void> state) { kept_.push_back(std::move(state)); }

  // What a back end rewrites with. Apply hands a primitive to it, and Add takes one as it is.
  Ids Apply(std::shared_ptr<const ops::Primitive> primitive, Ids inputs);
  Ids Add(std::shared_ptr<const ops::Primitive> primitive, Ids inputs);
  template <typename P>
  Ids Add(P primitive, Ids inputs) {
    return Add(ops::Primitive::Of(std::move(primitive)), std::move(inputs));
  }
  ops::Layout LayoutOf(Id value) const { return at(value).layout(); }
  Id Dense(Id value);  // Itself, or a copy.
  Ids Dense(Ids values);
  Id Copy(Id value, Ints tag = {});
  Id View(Id of, Shape shape, Ints strides, int64_t offset);  // Into the root of `of`.
  Id Broadcast(Id x, const Shape& shape);
  Id Slice(Id x, int axis, int64_t start, int64_t count, int64_t step = 1);
  Id Concat(const Ids& given, int axis);
  Id Reshape(Id x, const Shape& shape);
  Id Transpose(Id x, IntSpan permutation);
  Id Element(ops::ElementOp op, Ids operands);  // The result has the type of the first.
  Id Reduce(ops::ReduceOp op, Id x, const Ints& axes);
  // Notes that a kernel writes the elements of `dense` in passing, as `twin`. Outputs then take the
  // twin, so `dense` is computed only if some line reads it.
  void AddTwin(Id dense, Id twin) { twins_.try_emplace(dense, twin); }

  // The narrowest float dtype that holds every element of a stored float32 constant exactly. Any
  // other value gives its own.
  DType ExactDType(Id value) const;

  const Backend& backend() const { return backend_; }
  DType precision() const { return backend_.precision(); }
  const Program& program() const { return program_; }
  Stager& stager() const { return stager_; }

  Ids Emit(ops::Instruction instruction, absl::Span<const TensorType> results) override;
  Id Constant(Tensor value) override;
  const TensorType& TypeOf(Id value) const override { return at(value).type; }
  Tensor Read(Id value) override;
  bool IsConstant(Id value) const override { return at(value).constant; }
  std::optional<double> Uniform(Id value) const override;
  std::optional<Ints> Transposed(Id value) const override;
  bool WantsFused() const override { return true; }
  bool Supports(const ops::Primitive& fused, DType dtype) const override {
    return backend_.Supports(fused, dtype);
  }
  const ops::RunControl* control() const override { return &control_; }

 private:
  // A concatenation as it was asked for.
  struct Pieces {
    int axis;
    Ids values;
    Ints ends;
  };
  // Lines and views are kept in sets of their own indices, which hash what they stand for.
  struct HashedLine {
    int line;
    uint32_t hash;  // Kept here, so that a growing set need not visit every line again.
  };
  struct LineKey {
    const Program* program;
    size_t operator()(HashedLine entry) const;
    bool operator()(HashedLine a, HashedLine b) const;
  };
  struct ViewKey {
    const Program* program;
    size_t operator()(Id view) const;
    bool operator()(Id a, Id b) const;
  };

  const Program::Value& at(Id value) const { return program_.values[value]; }
  Ids AddLine(ops::Instruction instruction, absl::Span<const TensorType> results);
  Ids FoldOrAddLine(ops::Instruction instruction, absl::Span<const TensorType> results);
  Tensor Stored(Id value) const;  // The elements of a view of a stored constant.
  Ids AddPrimitive(std::shared_ptr<const ops::Primitive> primitive, Ids inputs,
                   ops::TypeSpan results, bool fold);
  std::vector<Tensor> Fold(ops::Instruction instruction, absl::Span<const Tensor> inputs,
                           ops::TypeSpan results) const;

  // simplify_views.cc
  std::optional<Id> Rejoin(const Ids& pieces, int axis, const Shape& shape);
  const Pieces* PiecesOf(Id value) const;

  // simplify_elements.cc
  Id Element(ops::Instruction instruction, const TensorType& type);
  std::optional<Id> ApplyIdentities(const ops::Instruction& instruction, const TensorType& type);
  std::optional<Id> ApplyToPieces(const ops::Instruction& instruction, const TensorType& type);
  Ints CommonOrder(const Ids& operands) const;

  const Backend& backend_;
  Stager& stager_;
  ops::RunControl control_;
  std::vector<std::shared_ptr<const void>> kept_;  // The records that the tracer's tape points to.
  Program program_;
  int origin_ = -1;
  absl::flat_hash_set<HashedLine, LineKey, LineKey> lines_;
  absl::flat_hash_set<Id, ViewKey, ViewKey> views_;
  absl::flat_hash_map<std::string, Id> small_constants_;
  absl::flat_hash_map<Id, std::unique_ptr<Pieces>> pieces_;
  absl::flat_hash_map<Id, Tensor> read_;
  absl::flat_hash_map<Id, Id> twins_;
};

}  // namespace flatgrad::runtime

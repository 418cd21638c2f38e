// What ONNX adds to the kit's draft and node: opsets, and values that are no plain tensors.
#pragma once

#include "io/models/kit/foreign_node.h"
#include "io/models/onnx/file/standard.h"

namespace flatgrad::importers::onnx_format {

// A value is a tensor, a sequence of them, or an optional one of those.
struct Kind {
  bool sequence = false;
  bool optional = false;

  bool IsTensor() const { return !sequence && !optional; }
};

// The values of ours that stand for one of ONNX's.
struct Parts {
  Value value;    // A tensor, or the items of a list.
  Value shapes;   // Only for a sequence.
  Value present;  // Only for an optional.

  Kind kind() const { return {static_cast<bool>(shapes), static_cast<bool>(present)}; }
  Values Listed() const;  // Those that there are.
};

// The op of the node that defines the ONNX name of a sequence or an optional. No tensor stands for
// one, so whatever needs that node is refused.
inline constexpr char kNoTensor[] = "onnx::Sequence or Optional(as a tensor)";

class OnnxDraft : public Draft {
 public:
  OnnxDraft(Allowance& for_text, Allowance& for_tensors)
      : Draft(for_text), tensor_allowance(for_tensors) {}

  // Of any value; a tensor is its own only part.
  Parts PartsOf(Value whole) const;
  // Makes `whole` stand for a value of that kind, and returns its parts, still undefined.
  Parts Declare(Value whole, Kind kind);

  Allowance& tensor_allowance;
  absl::flat_hash_map<ValueId, Parts> parts;  // For each sequence or optional.
  // The ONNX type of each value that holds integers of under 8 bits; see narrow_integers.h.
  absl::flat_hash_map<ValueId, int64_t> narrow_types;

 private:
  ValueId AddUnique(absl::string_view wanted) override;
};

class OnnxNode : public ForeignNode {
 public:
  explicit OnnxNode(OnnxDraft& into) : ForeignNode(into), model(into) {}

  void SetInput(size_t index, Value value);
  // Turns a type's number into a dtype's name. 0 means that none is given.
  void RenameType(absl::string_view attr, absl::string_view ours);
  Value Flag(bool holds, absl::string_view role) {
    return Constant(Tensor::Scalar(kBool, holds ? 1 : 0), role);
  }
  Parts EmptyList();

  OnnxDraft& model;
  int64_t opset = 0;
};

// The adapter of an op that meant something else before that opset.
template <int kFirst>
void RequireOpset(OnnxNode& node) {
  if (node.opset < kFirst) Unsupported("opset ", node.opset);
}

// Any further input or output is Unsupported.
void RequireAtMost(OnnxNode& node, size_t inputs, size_t outputs);
// Takes attributes that files state even if they turn nothing on. One that does is Unsupported.
void RequireOff(OnnxNode& node, std::initializer_list<const char*> attrs);

// A list attribute as a tensor of rank 1.
Tensor IntsTensor(const Attr& list);
Tensor FloatsTensor(const Attr& list);

}  // namespace flatgrad::importers::onnx_format

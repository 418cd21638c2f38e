// An ONNX node on its way to becoming one of ours, free of protobuf.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "graph/graph_builder.h"
#include "io/models/kit/allowance.h"
#include "io/models/onnx/rules/flow_draft.h"

namespace flatgrad::importers::onnx_format {

// Refuses with UNIMPLEMENTED. The reader turns that into a node whose op is "onnx::Name(feature)".
[[noreturn]] void Unsupported(absl::string_view feature);

// For a number of ONNX's TensorProto.DataType. Others are Unsupported, under their names.
DType DTypeOf(int64_t onnx_type);

// The bits that one element of that type takes in a file; 0 for strings and for an unknown type.
int BitsOf(int64_t onnx_type);

// The graph being built, which can add values under names that the file does not use.
class GraphDraft {
 public:
  explicit GraphDraft(Allowance& for_tensors) : tensor_allowance(for_tensors) {}

  void Reserve(absl::string_view name) { taken_.emplace(name); }
  std::string FreshName(absl::string_view wanted);
  // The one key that all random nodes share; see metadata::kRandomKey.
  const std::string& RandomKey();

  GraphBuilder builder;
  FlowDraft flow;
  // The ONNX type of each value that holds integers of under 8 bits; see narrow_integers.h.
  absl::flat_hash_map<std::string, int64_t> narrow_types;
  Allowance& tensor_allowance;
  // For the names and attributes that calls of functions and adapters write out.
  Allowance text_allowance{"the model's names and attributes", uint64_t{1} << 28};

 private:
  absl::flat_hash_set<std::string> taken_;
  std::string random_key_;
};

// An adapter edits this in place. Whatever stays in `attrs` goes to our op, which refuses what it
// does not know, so no attribute is dropped unless an adapter takes it.
struct OnnxNode {
  GraphDraft& draft;
  std::string name;
  int64_t opset = 0;
  std::string op;  // Ours. Empty if the adapter has defined the outputs itself.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;  // At least one.
  Attrs attrs;
  std::map<std::string, Tensor, std::less<>> tensors;  // The attributes that are tensors.
  std::map<std::string, Subgraph> subgraphs;           // Those that are graphs.

  bool HasInput(size_t index) const { return index < inputs.size() && !inputs[index].empty(); }
  void SetInput(size_t index, std::string value);

  // These remove the attribute.
  std::optional<Attr> Take(absl::string_view attr);
  Attr Take(absl::string_view attr, Attr fallback);
  Attr TakeRequired(absl::string_view attr);
  Tensor TakeTensor(absl::string_view attr);  // False if there is none.

  void Rename(absl::string_view attr, absl::string_view ours);
  void Default(absl::string_view attr, Attr value);
  // Turns a type's number into a dtype's name. 0 means that none is given.
  void RenameType(absl::string_view attr, absl::string_view ours);

  // New values, named "FIRST_OUTPUT.role".
  std::string Constant(absl::string_view role, Tensor data);
  std::string Helper(absl::string_view helper_op, GraphBuilder::Names helper_inputs,
                     Attrs helper_attrs = {});

  void AddToGraph();
};

// The adapter of an op that meant something else before that opset.
template <int kFirst>
void RequireOpset(OnnxNode& node) {
  if (node.opset < kFirst) Unsupported(absl::StrCat("opset ", node.opset));
}

// A list attribute as a tensor of rank 1.
Tensor IntsTensor(const Attr& list);
Tensor FloatsTensor(const Attr& list);

}  // namespace flatgrad::importers::onnx_format

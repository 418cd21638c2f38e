// The user's graph: pure nodes over named values. It knows op names but not what they mean.
//
// A Graph comes from GraphBuilder::Build, which promises that every value has exactly one source
// and that `nodes` is in dependency order. Code that edits one in place keeps both promises. A
// const Graph may be shared by concurrent callers, and copies share their tensors.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/attrs.h"
#include "graph/tensor.h"

namespace flatgrad {

namespace ops {
class OpRegistry;
}
struct Origin;      // origin.h
struct Signature;   // signature.h
struct SourceFile;  // Only the readers and writers of files know it.

using ValueId = int32_t;
using ValueIds = absl::InlinedVector<ValueId, 4>;
inline constexpr ValueId kNoValue = -1;  // An optional operand or output left out; "" in files.

enum class LeafKind : uint8_t { kInput, kParameter, kConstant };

// A value that no node produces.
struct Leaf {
  LeafKind kind = LeafKind::kInput;
  ValueId value = kNoValue;
  // As declared. An input may leave either out, and may have kAnySize in its shape.
  std::optional<DType> dtype;
  std::optional<Shape> shape;
  // For an input, the default that serves when it is not fed. A parameter has none only while it
  // waits for its initializer.
  Tensor data;
  std::string initializer;  // See initializer.h.
};

struct Node {
  std::string name;  // Need not be unique.
  std::string op;
  ValueIds inputs;
  ValueIds outputs;
  Attrs attrs;
  std::shared_ptr<const Origin> origin;  // Null unless its file says.
};

class Graph {
 public:
  using Metadata = std::map<std::string, std::string, std::less<>>;

  std::string name;          // What nodes call it by, if it is a function.
  std::vector<Leaf> leaves;  // Inputs are in the order of a function's operands.
  std::vector<Node> nodes;
  std::vector<ValueId> outputs;
  std::vector<ValueId> losses;   // The stored loss is the sum of all their elements.
  std::vector<Graph> functions;  // Only the outermost graph has any; they may call each other.
  // What else the file says. Keys that the engine reads are in metadata.h.
  Metadata metadata;
  // The foreign file that the graph was read from, if weights can go back into it. Never saved.
  std::shared_ptr<const SourceFile> source;
  // Ops from the embedding program, whose parent is the built-in registry. Never saved.
  std::shared_ptr<const ops::OpRegistry> custom_ops;

  // What the values mean. Copies of a graph share it until one of them edits it, so a reference
  // from either call is good only until the graph is next copied or edited.
  const Signature& signature() const;
  Signature& EditSignature();

  int value_count() const { return static_cast<int>(names_.size()); }
  const std::string& NameOf(ValueId value) const { return names_[value]; }
  ValueId Find(absl::string_view value_name) const;  // kNoValue if there is none.
  ValueId Intern(absl::string_view value_name);      // Finds the value, or adds it.
  ValueId AddUnique(absl::string_view wanted);       // Adds "wanted", or "wanted_2" if taken, ...
  void Rename(ValueId value, absl::string_view unused_name);

  // These search the lists; to look up many values, index them once.
  const Leaf* FindLeaf(ValueId value) const;
  Leaf* FindLeaf(ValueId value);
  const Graph* FindFunction(absl::string_view function_name) const;
  std::vector<ValueId> LeavesOf(LeafKind kind) const;

  // For each value, the index of its node, or -1 for a leaf.
  std::vector<int> Producers() const;
  // For each value, whether it is among `targets` or any of them depends on it.
  std::vector<bool> Ancestors(absl::Span<const ValueId> targets) const;

  // Appends a node with one new output, named after `output_name`, and returns that.
  ValueId Append(absl::string_view op, ValueIds inputs, absl::string_view output_name,
                 Attrs attrs = {});
  // Adds a leaf of `data`'s type, named after `value_name`.
  ValueId AppendLeaf(LeafKind kind, absl::string_view value_name, Tensor data);

 private:
  std::shared_ptr<Signature> signature_;
  std::vector<std::string> names_;
  absl::flat_hash_map<std::string, ValueId> ids_;
};

// A node's attribute, or `fallback` if it has none of that name.
Attr AttrOr(const Node& node, absl::string_view name, const Attr& fallback);
// kNoValue if it is left out, or if the node has fewer operands.
ValueId OperandOf(const Node& node, size_t index);

// For walks that keep a mark for each value, as Graph::Ancestors does.
bool ReadsAny(const Node& node, const std::vector<bool>& marked);
bool ProducesAny(const Node& node, const std::vector<bool>& marked);
void MarkOperands(const Node& node, std::vector<bool>& marked);
void MarkOutputs(const Node& node, std::vector<bool>& marked);

// `node "loss/diff" (squaredsubtract)`, as messages name a node.
std::string Describe(const Node& node);

}  // namespace flatgrad

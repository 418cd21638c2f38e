#include "graph/graph.h"

#include <algorithm>
#include <utility>

#include "base/refusal.h"
#include "graph/origin.h"
#include "graph/signature.h"

namespace flatgrad {
namespace {

bool AnyIsMarked(const ValueIds& values, const std::vector<bool>& marked) {
  return std::ranges::any_of(values,
                             [&](ValueId value) { return value != kNoValue && marked[value]; });
}

void Mark(const ValueIds& values, std::vector<bool>& marked) {
  for (const ValueId value : values) {
    if (value != kNoValue) marked[value] = true;
  }
}

}  // namespace

const Signature& Graph::signature() const {
  static const Signature* const kEmpty = new Signature;
  return signature_ ? *signature_ : *kEmpty;
}

Signature& Graph::EditSignature() {
  if (signature_.use_count() != 1) signature_ = std::make_shared<Signature>(signature());
  return *signature_;
}

ValueId Graph::Find(absl::string_view value_name) const {
  const auto found = ids_.find(value_name);
  return found == ids_.end() ? kNoValue : found->second;
}

ValueId Graph::Intern(absl::string_view value_name) {
  const auto [entry, added] = ids_.try_emplace(value_name, value_count());
  if (added) names_.emplace_back(value_name);
  return entry->second;
}

ValueId Graph::AddUnique(absl::string_view wanted) {
  const ValueId fresh = value_count();
  if (Intern(wanted) == fresh) return fresh;
  // After a few tries the value's own number is the suffix, so that many clashes stay cheap.
  for (int64_t attempt = 2;; ++attempt) {
    const int64_t suffix = attempt < 10 ? attempt : fresh + attempt;
    if (Intern(absl::StrCat(wanted, "_", suffix)) == fresh) return fresh;
  }
}

void Graph::Rename(ValueId value, absl::string_view unused_name) {
  FLATGRAD_CHECK(ids_.try_emplace(unused_name, value).second);
  ids_.erase(std::exchange(names_[value], std::string(unused_name)));
}

const Leaf* Graph::FindLeaf(ValueId value) const {
  const auto found = std::ranges::find(leaves, value, &Leaf::value);
  return found == leaves.end() ? nullptr : &*found;
}

Leaf* Graph::FindLeaf(ValueId value) {
  return const_cast<Leaf*>(std::as_const(*this).FindLeaf(value));
}

const Graph* Graph::FindFunction(absl::string_view function_name) const {
  for (const Graph& function : functions) {
    if (function.name == function_name) return &function;
  }
  return nullptr;
}

std::vector<ValueId> Graph::LeavesOf(LeafKind kind) const {
  std::vector<ValueId> values;
  for (const Leaf& leaf : leaves) {
    if (leaf.kind == kind) values.push_back(leaf.value);
  }
  return values;
}

std::vector<int> Graph::Producers() const {
  std::vector<int> producers(value_count(), -1);
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const ValueId output : nodes[index].outputs) {
      if (output != kNoValue) producers[output] = static_cast<int>(index);
    }
  }
  return producers;
}

std::vector<bool> Graph::Ancestors(absl::Span<const ValueId> targets) const {
  std::vector<bool> marked(value_count());
  for (const ValueId target : targets) marked[target] = true;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (ProducesAny(*node, marked)) MarkOperands(*node, marked);
  }
  return marked;
}

ValueId Graph::Append(absl::string_view op, ValueIds inputs, absl::string_view output_name,
                      Attrs attrs) {
  const ValueId output = AddUnique(output_name);
  nodes.push_back({NameOf(output), std::string(op), std::move(inputs), {output}, std::move(attrs)});
  return output;
}

ValueId Graph::AppendLeaf(LeafKind kind, absl::string_view value_name, Tensor data) {
  const ValueId value = AddUnique(value_name);
  leaves.push_back({kind, value, data.dtype(), data.shape(), std::move(data)});
  return value;
}

Attr AttrOr(const Node& node, absl::string_view name, const Attr& fallback) {
  const Attr* given = node.attrs.Find(name);
  return given == nullptr ? fallback : *given;
}

ValueId OperandOf(const Node& node, size_t index) {
  return index < node.inputs.size() ? node.inputs[index] : kNoValue;
}

bool ReadsAny(const Node& node, const std::vector<bool>& marked) {
  return AnyIsMarked(node.inputs, marked);
}

bool ProducesAny(const Node& node, const std::vector<bool>& marked) {
  return AnyIsMarked(node.outputs, marked);
}

void MarkOperands(const Node& node, std::vector<bool>& marked) { Mark(node.inputs, marked); }
void MarkOutputs(const Node& node, std::vector<bool>& marked) { Mark(node.outputs, marked); }

std::string Describe(const Node& node) {
  const std::string op = Quoted(node.op);
  return absl::StrCat("node ", Quoted(node.name), " (", op.substr(1, op.size() - 2),
                      node.origin ? InWords(*node.origin) : "", ")");
}

}  // namespace flatgrad

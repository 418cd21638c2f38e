// The tables that say which of our ops each foreign op becomes. `Node` is what a format's rules are
// handed: a ForeignNode, or the format's own kind of NodeWriter.
#pragma once

#include <algorithm>
#include <variant>

#include "absl/strings/str_split.h"
#include "base/about.h"
#include "io/models/kit/foreign_node.h"

namespace flatgrad::importers {

// How an op is spelt: as one of ours; as a formula of one operand or of two; or by a function of
// the whole node, which gives its result or its results.
template <typename Node>
using Spelling = std::variant<const char*, Value (*)(Value), Value (*)(Value, Value),
                              Value (*)(Node&), Values (*)(Node&)>;

// Writes the spelling out, and returns its results. `node.Operands(count)` must give that many
// operands or, with no count, all.
template <typename Node>
Values Spell(const Spelling<Node>& spelling, Node& node) {
  struct Speller {
    Values operator()(const char* op) { return {Apply(op, of.Operands(std::nullopt))}; }
    Values operator()(Value (*formula)(Value)) { return {formula(of.Operands(1)[0])}; }
    Values operator()(Value (*formula)(Value, Value)) {
      const Values operands = of.Operands(2);
      return {formula(operands[0], operands[1])};
    }
    Values operator()(Value (*rule)(Node&)) { return {rule(of)}; }
    Values operator()(Values (*rule)(Node&)) { return rule(of); }

    Node& of;
  };
  return std::visit(Speller{node}, spelling);
}

// A word as a template's argument, so that one function serves many rows: `Reduce<"reduce_sum">`.
template <size_t kSize>
struct Word {
  constexpr Word(const char (&letters)[kSize]) { std::copy_n(letters, kSize, text); }

  char text[kSize]{};
};

// A row of a table for ForeignNodes.
template <typename Node = ForeignNode>
struct Rule {
  const char* names;  // In the file, split by spaces.
  Spelling<Node> spelling;
  void (*adapt)(Node& node) = nullptr;  // For whatever differs from our op besides the name.
};

// Finds a format's rows by their ops' names. A family, such as a domain of ONNX, tells apart ops of
// one name. Its text must outlive the book.
template <typename Row = Rule<>>
class Rulebook {
 public:
  void Add(absl::string_view family, absl::string_view name, Row row) {
    FLATGRAD_CHECK(rows_.try_emplace({family, std::string(name)}, std::move(row)).second);
  }
  void Add(absl::string_view family, absl::Span<const Row> table) {
    for (const Row& row : table) {
      for (const absl::string_view name : absl::StrSplit(row.names, ' ')) Add(family, name, row);
    }
  }

  // Null if there is none.
  const Row* Find(absl::string_view family, absl::string_view name) const {
    const auto found = rows_.find({family, std::string(name)});
    return found == rows_.end() ? nullptr : &found->second;
  }

  // For users: `label(family, name, row)` of each op, sorted.
  std::vector<std::string> Names(const auto& label) const {
    std::vector<std::string> names;
    for (const auto& [key, row] : rows_) names.push_back(label(key.first, key.second, row));
    std::ranges::sort(names);
    return names;
  }

 private:
  absl::flat_hash_map<std::pair<absl::string_view, std::string>, Row> rows_;
};

// Adds the node to its draft as the rule says. `prepare` runs first, to read the attributes. If the
// rule is null, or anything is Unsupported, the node stays as an UnsupportedOp. Other refusals get
// the node's name.
template <typename Node>
void Translate(const Rule<Node>* rule, absl::string_view family, const std::string& op, Node& node,
               absl::FunctionRef<void()> prepare) {
  const auto follow = [&] {
    const auto* const ours = std::get_if<const char*>(&rule->spelling);
    if (ours != nullptr) node.op = *ours;
    prepare();
    if (ours == nullptr) node.Give(Spell(rule->spelling, node));
    if (rule->adapt != nullptr) rule->adapt(node);
    if (!node.tensors.empty()) Unsupported("attribute ", node.tensors.begin()->first);
    if (!node.subgraphs.empty()) Unsupported("attribute ", node.subgraphs.begin()->first);
    if (!node.op.empty()) node.AddToGraph();
  };
  std::optional<std::string> feature;
  if (rule != nullptr) {
    feature = Locating(
        [&] { return Describe({.name = node.name, .op = op, .origin = node.draft.origin}); },
        [&] { return UnsupportedIn(follow); });
    if (!feature) return;
  }
  node.AddNode(UnsupportedOp(family, op, feature), node.inputs, node.outputs);
}

}  // namespace flatgrad::importers

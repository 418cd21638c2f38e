// A FlatGraph's variables and nodes, checked and linked to each other. Internal.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "io/models/samediff/file/container.h"
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {

struct SourceNode;

struct Variable {
  const schema::FlatVariable* flat;
  absl::string_view name;
  std::optional<DType> dtype;
  Tensor stored;  // A leaf's values.
  bool is_input = false;
  bool is_list = false;  // A tensor array's handle or flow token, either of which stands for it.
  const SourceNode* producer = nullptr;
  std::vector<const SourceNode*> readers;
  std::vector<const Variable*> waits;  // A leaf's control inputs.
  bool awaited = false;
};

struct SourceNode {
  const schema::FlatNode* flat;
  absl::string_view name;
  Rules::Match match;
  std::vector<Variable*> inputs;
  std::vector<Variable*> outputs;
  std::vector<const Variable*> waits;  // Control inputs.

  // Whether its outputs are nothing but its inputs, maybe in another frame.
  bool OnlyRoutes() const;
};

// The constructor refuses (see refusal.h) what is damaged or inconsistent.
class Source {
 public:
  Source(Container& file, const Rules& rules);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

  const std::vector<Variable>& variables() const { return variables_; }
  const std::vector<SourceNode>& nodes() const { return nodes_; }
  // Those that the file lists, or else what nothing reads, with predictions in place of a loss.
  std::vector<const Variable*> Outputs();
  const std::vector<const Variable*>& losses() const { return losses_; }

 private:
  using Id = std::pair<int, int>;

  void AddVariable(const schema::FlatVariable& flat);
  void AddNode(const schema::FlatNode& flat, const Rules& rules);
  void ReadLeaves();
  void LinkControlInputs();
  void MarkLists();
  Variable& Lookup(Id id);

  Container& file_;
  std::vector<Variable> variables_;  // Neither list moves once something points into it.
  std::vector<SourceNode> nodes_;
  std::vector<const Variable*> losses_;
  absl::flat_hash_map<Id, size_t> by_id_;
  absl::flat_hash_map<absl::string_view, size_t> by_name_;
};

// Puts the node's name before a refusal of `work`.
void InNode(const schema::FlatNode& node, absl::FunctionRef<void()> work);

// The stored values that reach `variable` unchanged, if there are any.
Tensor StoredBehind(const Variable& variable);

}  // namespace flatgrad::importers::samediff

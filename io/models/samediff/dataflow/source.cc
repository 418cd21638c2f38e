#include "io/models/samediff/dataflow/source.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "graph/node_limit.h"
#include "io/files/raw_tensor.h"

namespace flatgrad::importers::samediff {
namespace {

using schema::VarType;

std::pair<int, int> IdOf(const schema::IntPair* pair) {
  Require(pair != nullptr, "it has no id");
  return {pair->first(), pair->second()};
}

void InVariable(const schema::FlatVariable& variable, absl::FunctionRef<void()> work) {
  Locating([&] { return "variable " + Quoted(TextOf(variable.name())); }, work);
}

bool IsPrediction(const Variable& variable) {
  return std::ranges::all_of(variable.readers, [&](const SourceNode* reader) {
    return reader->match.role == Role::kLoss && reader->inputs.front() == &variable;
  });
}

bool IsResult(const Variable& variable) {
  const SourceNode* node = variable.producer;
  if (node == nullptr || variable.is_list || variable.awaited) return false;
  if (!variable.readers.empty()) return IsPrediction(variable);
  return node->match.name != "noop";
}

}  // namespace

void InNode(const schema::FlatNode& node, absl::FunctionRef<void()> work) {
  Locating([&] { return "node " + Quoted(TextOf(node.name())); }, work);
}

bool SourceNode::OnlyRoutes() const {
  if (match.role != Role::kIdentity) return match.role >= Role::kSwitch;
  return inputs.size() == 1 && outputs.size() == 1 &&
         (inputs[0]->is_list || inputs[0]->dtype == outputs[0]->dtype);
}

Tensor StoredBehind(const Variable& variable) {
  constexpr int kMaxHops = 64;  // A few for each level of nesting.
  const Variable* source = &variable;
  for (int hop = 0; hop < kMaxHops && source->producer != nullptr; ++hop) {
    const SourceNode& node = *source->producer;
    if (!node.OnlyRoutes() || node.match.role == Role::kMerge || node.inputs.empty()) break;
    source = node.inputs[0];
  }
  return source->is_input ? Tensor() : source->stored;
}

Source::Source(Container& file, const Rules& rules) : file_(file) {
  const schema::FlatGraph& graph = file.graph();
  for (const auto* variable : ListOf(graph.variables())) {
    InVariable(*variable, [&] { AddVariable(*variable); });
  }
  CheckNodeCount(flatbuffers::VectorLength(graph.nodes()));
  nodes_.reserve(flatbuffers::VectorLength(graph.nodes()));
  for (const auto* node : ListOf(graph.nodes())) InNode(*node, [&] { AddNode(*node, rules); });
  for (const auto* name : ListOf(graph.losses())) {
    const auto found = by_name_.find(file_.Counted(name));
    if (found == by_name_.end())
      RefuseDamaged("its loss ", Quoted(TextOf(name)), " is no variable");
    losses_.push_back(&variables_[found->second]);
  }
  ReadLeaves();
  LinkControlInputs();
  MarkLists();
}

void Source::AddVariable(const schema::FlatVariable& flat) {
  Require(flat.kind() >= VarType::MIN && flat.kind() <= VarType::MAX, "it has the unknown kind ",
          static_cast<int>(flat.kind()));
  const absl::string_view name = TextOf(flat.name());
  Require(!name.empty(), "it has no name");
  Require(by_name_.try_emplace(name, variables_.size()).second,
          "another variable has the same name");
  Require(by_id_.try_emplace(IdOf(flat.id()), variables_.size()).second,
          "another variable has the same id");
  variables_.push_back({.flat = &flat,
                        .name = name,
                        .dtype = DTypeOfCode(flat.dtype()),
                        .is_input = flat.kind() == VarType::Placeholder});
}

Variable& Source::Lookup(Id id) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) {
    RefuseDamaged("no variable has the id (", id.first, ", ", id.second, ")");
  }
  file_.CountCopy(variables_[found->second].name.size());
  return variables_[found->second];
}

void Source::AddNode(const schema::FlatNode& flat, const Rules& rules) {
  Require(*schema::EnumNameOpType(flat.op_type()) != '\0', "it has the unknown op type ",
          static_cast<int>(flat.op_type()));
  nodes_.push_back({&flat, file_.Counted(flat.name()),
                    rules.Find(flat.op_type(), file_.Counted(flat.op_name()), flat.op_number())});
  SourceNode& node = nodes_.back();
  for (const auto* input : ListOf(flat.inputs())) node.inputs.push_back(&Lookup(IdOf(input)));
  if (node.inputs.empty()) {
    for (const int id : file_.Counted(flat.input_ids())) node.inputs.push_back(&Lookup({id, 0}));
  }
  for (Variable* input : node.inputs) input->readers.push_back(&node);
  for (Id id = {flat.id(), 0}; by_id_.contains(id); ++id.second) {
    Variable& output = Lookup(id);
    Require(output.producer == nullptr, "another node has the same id");
    output.producer = &node;
    node.outputs.push_back(&output);
  }
}

void Source::ReadLeaves() {
  for (const auto* name : ListOf(file_.graph().placeholders())) {
    const auto found = by_name_.find(file_.Counted(name));
    if (found != by_name_.end()) variables_[found->second].is_input = true;
  }
  for (Variable& variable : variables_) {
    const schema::FlatVariable& flat = *variable.flat;
    if (variable.producer != nullptr || !LackingKind(flat).empty()) continue;
    InVariable(flat, [&] {
      variable.stored = file_.ValuesOf(flat);
      if (variable.is_input) return;
      if (variable.stored) {
        variable.dtype = variable.stored.dtype();
      } else if (flat.kind() != VarType::Array) {  // That is an error only if something reads it.
        RefuseDamaged("it has no values. If the model is sharded, a shard is missing.");
      }
    });
  }
}

// Importers drop nodes and keep their names in these lists, so one that names nothing is no error.
void Source::LinkControlInputs() {
  absl::flat_hash_map<absl::string_view, Variable*> of_node;
  for (const SourceNode& node : nodes_) {
    // Only one output of a switch is live, but the node itself is whenever its input is.
    const auto& live = node.match.role == Role::kSwitch ? node.inputs : node.outputs;
    if (!live.empty()) of_node.try_emplace(node.name, live[0]);
  }
  const auto link = [&](const auto* names, bool of_nodes, std::vector<const Variable*>& waits) {
    for (const auto* text : ListOf(names)) {
      const absl::string_view name = file_.Counted(text);
      const auto node = of_nodes ? of_node.find(name) : of_node.end();
      const auto variable = by_name_.find(name);
      if (node == of_node.end() && variable == by_name_.end()) continue;
      Variable* awaited = node != of_node.end() ? node->second : &variables_[variable->second];
      awaited->awaited = true;
      waits.push_back(awaited);
    }
  };
  for (Variable& variable : variables_) {
    if (variable.producer == nullptr) link(variable.flat->control_inputs(), true, variable.waits);
  }
  for (SourceNode& node : nodes_) {
    link(node.flat->control_inputs(), true, node.waits);
    link(node.flat->variable_control_inputs(), false, node.waits);
    for (const Variable* output : node.outputs) {
      link(output->flat->control_inputs(), true, node.waits);
    }
  }
}

void Source::MarkLists() {
  std::vector<const Variable*> fresh;
  const auto mark_outputs = [&](const SourceNode& node) {
    for (Variable* output : node.outputs) {
      if (std::exchange(output->is_list, true)) return;  // The node was reached before.
      fresh.push_back(output);
    }
  };
  for (const SourceNode& node : nodes_) {
    if (node.match.role == Role::kGivesList) mark_outputs(node);
  }
  while (!fresh.empty()) {
    const Variable* list = fresh.back();
    fresh.pop_back();
    for (const SourceNode* reader : list->readers) {
      const bool is_data = reader->match.role == Role::kMerge || reader->inputs[0] == list;
      if (is_data && reader->OnlyRoutes()) mark_outputs(*reader);
    }
  }
}

std::vector<const Variable*> Source::Outputs() {
  std::vector<const Variable*> outputs;
  for (const auto* id : ListOf(file_.graph().outputs())) outputs.push_back(&Lookup(IdOf(id)));
  if (!outputs.empty()) return outputs;
  absl::flat_hash_set<const Variable*> losses(losses_.begin(), losses_.end());
  for (const SourceNode& node : nodes_) {
    // The spare outputs of a node in use, such as an LSTM's last state, are no results.
    const bool in_use = !std::ranges::all_of(
        node.outputs, [](const Variable* output) { return output->readers.empty(); });
    for (const Variable* output : node.outputs) {
      const bool spare = in_use && output->readers.empty();
      if (!spare && IsResult(*output) && !losses.contains(output)) outputs.push_back(output);
    }
  }
  return outputs.empty() ? losses_ : outputs;
}

}  // namespace flatgrad::importers::samediff

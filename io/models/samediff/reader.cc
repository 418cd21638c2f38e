// From a FlatGraph's variables and nodes to a Graph, by way of a draft that may have cycles.
#include <algorithm>

#include "graph/graph_builder.h"
#include "graph/metadata.h"
#include "io/models/samediff/dataflow/frames.h"
#include "io/models/samediff/dataflow/source.h"
#include "io/models/samediff/file/training.h"
#include "io/models/samediff/reader.h"

namespace flatgrad::importers::samediff {
namespace {

using Variables = absl::Span<Variable* const>;

// The checked and sorted graph, without the values that the draft no longer uses.
Graph Finished(Graph draft) {
  const auto names_of = [&](absl::Span<const ValueId> values) {
    std::vector<absl::string_view> names;
    for (const ValueId value : values) {
      names.push_back(value == kNoValue ? absl::string_view() : draft.NameOf(value));
    }
    return names;
  };
  GraphBuilder builder;
  for (const Leaf& leaf : draft.leaves) {
    const std::string& name = draft.NameOf(leaf.value);
    if (leaf.kind == LeafKind::kInput) builder.Input(name, leaf.dtype, leaf.shape, leaf.data);
    if (leaf.kind == LeafKind::kParameter) builder.Parameter(name, leaf.data);
    if (leaf.kind == LeafKind::kConstant) builder.Constant(name, leaf.data);
  }
  for (Node& node : draft.nodes) {
    builder.AddNode(node.op, names_of(node.inputs), names_of(node.outputs), std::move(node.attrs),
                    node.name);
  }
  for (const absl::string_view name : names_of(draft.outputs)) builder.Output(name);
  for (const absl::string_view name : names_of(draft.losses)) builder.Loss(name);
  for (Graph& function : draft.functions) builder.AddFunction(std::move(function));
  for (const auto& [key, value] : draft.metadata) builder.SetMetadata(key, value);
  return OrRefuse(std::move(builder).Build());
}

// Moves a backward op's upstream gradients out of `operands`.
std::vector<Variable*> TakeUpstreams(const SourceNode& node, std::vector<Variable*>& operands) {
  const Partner partner = node.match.backward;
  const size_t gradients = node.outputs.size();
  if (operands.size() < gradients + (partner == Partner::kLoss ? 0 : 1)) {
    Unsupported("with ", operands.size(), " inputs and ", gradients, " outputs");
  }
  if (partner == Partner::kLoss) return {};
  const auto first = partner == Partner::kLast     ? operands.end() - 1
                     : partner == Partner::kSecond ? operands.begin() + 1
                                                   : operands.begin() + std::ssize(node.outputs);
  const auto end = partner == Partner::kEachOutput ? operands.end() : first + 1;
  std::vector<Variable*> upstreams(first, end);
  operands.erase(first, end);
  return upstreams;
}

class Reader {
 public:
  explicit Reader(const SharedBytes& bytes) : file_(bytes), source_(file_, rules_) {}

  Graph Read() && {
    for (const Variable& variable : source_.variables()) draft_.Intern(variable.name);
    for (const Variable& variable : source_.variables()) {
      shapes_.push_back(variable.is_list ? Fresh(variable, "shapes") : kNoValue);
      if (variable.producer == nullptr) AddLeaf(variable);
    }
    for (const SourceNode& node : source_.nodes()) {
      if (!node.outputs.empty()) InNode(*node.flat, [&] { AddNode(node); });
    }
    for (const Variable* output : source_.Outputs()) draft_.outputs.push_back(ValueOf(output));
    for (const Variable* loss : source_.losses()) draft_.losses.push_back(ValueOf(loss));
    AddLackingLeaves();
    draft_.metadata[metadata::kLooseShapes] = "true";
    ReplaceFrames(draft_);
    Graph graph = Finished(std::move(draft_));
    ReadTraining(file_, graph);
    return graph;
  }

 private:
  // Variable i is the value i.
  ValueId ValueOf(const Variable* variable) const {
    return static_cast<ValueId>(variable - source_.variables().data());
  }

  // A list is two values.
  ValueIds ValuesOf(Variables variables) const {
    ValueIds values;
    for (const Variable* variable : variables) {
      values.push_back(ValueOf(variable));
      if (variable->is_list) values.push_back(shapes_[values.back()]);
    }
    return values;
  }

  ValueId Fresh(const Variable& beside, absl::string_view part) {
    file_.CountCopy(beside.name.size() / 4);  // A rule may need dozens of these.
    return draft_.AddUnique(absl::StrCat(beside.name, "/", part));
  }

  // Every node of a translation carries the source node's name.
  void Emit(const SourceNode& node, absl::string_view op, ValueIds inputs, ValueIds outputs,
            Attrs attrs = {}) {
    file_.CountCopy(node.name.size() / 4);
    draft_.nodes.push_back({std::string(node.name), std::string(op), std::move(inputs),
                            std::move(outputs), std::move(attrs)});
  }

  // Declared shapes are unreliable, so one does not get to contradict a stored value.
  void AddLeaf(const Variable& variable) {
    const schema::FlatVariable& flat = *variable.flat;
    Leaf leaf = {.value = ValueOf(&variable), .dtype = variable.dtype, .data = variable.stored};
    if (!LackingKind(flat).empty() || (!variable.is_input && !leaf.data)) return;
    if (!variable.is_input) {
      const bool trains = flat.kind() == schema::VarType::Variable && IsFloat(leaf.data.dtype());
      leaf.kind = trains ? LeafKind::kParameter : LeafKind::kConstant;
    } else if (leaf.data) {
      leaf.data = leaf.data.Cast(leaf.dtype.value_or(leaf.data.dtype()));
    } else if (flat.shape() != nullptr) {
      const std::vector<int64_t> sizes = file_.Counted(flat.shape());
      leaf.shape.emplace(sizes.begin(), sizes.end());
    }
    draft_.leaves.push_back(std::move(leaf));
  }

  // Strings mostly feed the messages of assertions, which are not translated.
  void AddLackingLeaves() {
    std::vector<bool> used(draft_.value_count());
    for (const Node& node : draft_.nodes) MarkOperands(node, used);
    for (const ValueId output : draft_.outputs) used[output] = true;
    for (const Variable& variable : source_.variables()) {
      const absl::string_view lacking = LackingKind(*variable.flat);
      if (variable.producer != nullptr || lacking.empty() || !used[ValueOf(&variable)]) continue;
      draft_.nodes.push_back({.name = std::string(variable.name),
                              .op = absl::StrCat(kUnsupportedPrefix, lacking),
                              .outputs = {ValueOf(&variable)}});
    }
  }

  ValueIds Awaited(absl::Span<const Variable* const> waits) {
    file_.CountCopy(waits.size());
    ValueIds values;
    for (const Variable* variable : waits) values.push_back(ValueOf(variable));
    return values;
  }

  void EmitAfter(const SourceNode& node, ValueId value, ValueIds awaited, ValueId result) {
    awaited.insert(awaited.begin(), value);
    Emit(node, kAfterOp, std::move(awaited), {result});
  }

  // Control inputs hold back a node's operands, so that it stays inside its branch or loop.
  ValueIds OperandsOf(const SourceNode& node, Variables operands) {
    ValueIds values;
    for (Variable* const& operand : operands) {
      ValueIds awaited = Awaited(operand->waits);
      if (node.match.role != Role::kMerge) {
        for (const ValueId value : Awaited(node.waits)) awaited.push_back(value);
      }
      for (const ValueId value : ValuesOf({&operand, 1})) {
        values.push_back(awaited.empty() ? value : Fresh(*node.outputs[0], "operand"));
        if (!awaited.empty()) EmitAfter(node, value, awaited, values.back());
      }
    }
    return values;
  }

  // With no operands, they hold back its results.
  ValueIds ResultsOf(const SourceNode& node) {
    ValueIds values = ValuesOf(node.outputs);
    if (!node.inputs.empty() || node.waits.empty()) return values;
    for (ValueId& value : values) {
      const ValueId result = std::exchange(value, Fresh(*node.outputs[0], "result"));
      EmitAfter(node, value, Awaited(node.waits), result);
    }
    return values;
  }

  Arguments ArgumentsOf(const SourceNode& node, Variables operands) {
    const schema::FlatNode& flat = *node.flat;
    const OpType type = flat.op_type();
    const std::vector<int> dimensions = file_.Counted(flat.dimensions());
    Arguments arguments = {
        .integers = file_.Counted(flat.integers()),
        .reals = file_.Counted(flat.reals()),
        .bools = file_.Counted(flat.bools()),
        .dimensions = {dimensions.begin(), dimensions.end()},
        .id = flat.id(),
        .legacy = type != OpType::Custom,
        .reduces_one = type == OpType::SummaryStats ||
                       (type >= OpType::ReduceFloat && type <= OpType::ReduceBool)};
    const bool takes_lists =
        node.match.role == Role::kGivesList || node.match.role == Role::kReadsList;
    for (const Variable* operand : operands) {
      if (!operand->is_list) {
        arguments.operands.push_back({operand->dtype, StoredBehind(*operand)});
      } else if (takes_lists) {
        arguments.operands.resize(arguments.operands.size() + 2, {.in_list = true});
      } else {
        Unsupported("on a tensor array");
      }
    }
    if (node.match.role == Role::kRandom) arguments.operands.push_back({kInt64});
    const std::vector<int8_t> codes = file_.Counted(flat.output_types());
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      const Variable& output = *node.outputs[index];
      const int8_t code =
          index < codes.size() && codes[index] != 0 ? codes[index] : output.flat->dtype();
      if (!LackingType(code).empty()) Unsupported("giving ", LackingType(code));
      arguments.output_types.push_back(output.is_list ? std::nullopt : DTypeOfCode(code));
      if (output.is_list) arguments.output_types.emplace_back();
    }
    if (flat.scalar() != nullptr) arguments.scalar = file_.Decode(*flat.scalar());
    for (const auto* property : ListOf(flat.properties())) {
      const absl::string_view name = TextOf(property->name());
      if (flatbuffers::VectorLength(property->bools()) != 1) continue;
      if (name == "biasCorrected") arguments.bias_corrected = property->bools()->Get(0) != 0;
      if (name == "keepDims") arguments.keep_dims = property->bools()->Get(0) != 0;
    }
    return arguments;
  }

  Graph Translate(const SourceNode& node, Variables operands) {
    const Arguments arguments = ArgumentsOf(node, operands);
    Translation translation(arguments);
    Values outputs = Spell(*node.match.spelling, translation);
    return std::move(translation).Finish(std::move(outputs), node.match.backward == Partner::kNone);
  }

  // Each of the three ways gives up, if it does, before it has emitted anything.
  void AddNode(const SourceNode& node) {
    std::string op = absl::StrCat(kUnsupportedPrefix, node.match.name);
    if (node.OnlyRoutes() || node.match.spelling != nullptr) {
      const absl::Status status = GuardedStatus([&] {
        if (node.OnlyRoutes()) return AddRoute(node);
        node.match.backward == Partner::kNone ? AddForward(node) : AddBackward(node);
      });
      if (status.code() != absl::StatusCode::kUnimplemented) return OrRefuse(status);
      absl::StrAppend(&op, " ", status.message());
    }
    Emit(node, op, OperandsOf(node, node.inputs), ValuesOf(node.outputs));
  }

  // One node, or one for each of the two values of a list.
  void AddRoute(const SourceNode& node) {
    const Role role = node.match.role;
    const size_t count = role == Role::kSwitch || role == Role::kMerge ? 2 : 1;
    if (node.inputs.size() != count) Unsupported("with ", node.inputs.size(), " inputs");
    if (node.outputs.size() != (role == Role::kSwitch ? 2 : 1)) {
      Unsupported("with ", node.outputs.size(), " outputs");
    }
    const size_t parts = node.outputs[0]->is_list ? 2 : 1;
    const ValueIds operands = ValuesOf(node.inputs);
    if (operands.size() != (role == Role::kSwitch ? parts + 1 : parts * count)) {
      Unsupported("of a tensor array and a tensor");
    }
    const std::vector<int64_t> frames = file_.Counted(node.flat->integers());
    if (role == Role::kEnter && frames.empty()) Unsupported("without a frame");
    const ValueIds inputs = OperandsOf(node, node.inputs);
    const ValueIds outputs = ValuesOf(node.outputs);
    for (size_t part = 0; part < parts; ++part) {
      const ValueId x = inputs[part];
      const ValueId y = outputs[part];
      switch (role) {
        case Role::kSwitch:
          Emit(node, kSwitchOp, {x, inputs.back()}, {y, outputs[parts + part]});
          break;
        case Role::kMerge:
          Emit(node, kMergeOp, {x, inputs[parts + part]}, {y});
          break;
        case Role::kEnter:
          Emit(node, kEnterOp, {x}, {y}, {{"frame", frames[0]}});
          break;
        default:
          Emit(node,
               role == Role::kExit   ? kExitOp
               : role == Role::kNext ? kNextOp
                                     : "identity",
               {x}, {y});
      }
    }
  }

  ValueId RandomKey() {
    const auto [key, added] = draft_.metadata.try_emplace(metadata::kRandomKey);
    if (added) {
      const Tensor zero = Tensor::Scalar(kInt64, 0);
      key->second = draft_.NameOf(draft_.AppendLeaf(LeafKind::kConstant, "random_key", zero));
    }
    return draft_.Find(key->second);
  }

  void AddForward(const SourceNode& node) {
    const Graph body = Translate(node, node.inputs);
    ValueIds values = OperandsOf(node, node.inputs);
    if (node.match.role == Role::kRandom) values.push_back(RandomKey());
    values.resize(body.value_count(), kNoValue);
    const ValueIds results = ResultsOf(node);
    for (size_t i = 0; i < results.size(); ++i) values[body.outputs[i]] = results[i];
    const auto copied = [&](ValueIds list) {
      for (ValueId& value : list) {
        if (value == kNoValue) continue;
        if (values[value] == kNoValue) values[value] = Fresh(*node.outputs[0], body.NameOf(value));
        value = values[value];
      }
      return list;
    };
    for (Leaf leaf : body.leaves) {
      if (leaf.kind != LeafKind::kConstant) continue;
      leaf.value = copied({leaf.value})[0];
      draft_.leaves.push_back(std::move(leaf));
    }
    for (const Node& part : body.nodes) {
      Emit(node, part.op, copied(part.inputs), copied(part.outputs), part.attrs);
    }
  }

  // Makes the forward op's translation a function, and calls its partner.
  void AddBackward(const SourceNode& node) {
    std::vector<Variable*> operands = node.inputs;
    const std::vector<Variable*> upstreams = TakeUpstreams(node, operands);
    Graph forward = Translate(node, operands);
    if (forward.outputs.size() != std::max<size_t>(upstreams.size(), 1)) {
      Unsupported("with ", upstreams.size(), " upstream gradients");
    }
    const Variable& first = *node.outputs[0];
    forward.name = draft_.NameOf(Fresh(first, "forward"));
    ValueIds inputs = OperandsOf(node, operands);
    for (const ValueId upstream : OperandsOf(node, upstreams)) inputs.push_back(upstream);
    if (upstreams.empty()) {
      const ValueId loss = Fresh(first, "loss");
      Emit(node, forward.name, inputs, {loss});
      inputs.push_back(Fresh(first, "ones"));
      Emit(node, "ones_like", {loss}, {inputs.back()});
    }
    ValueIds outputs = ValuesOf(node.outputs);
    outputs.resize(operands.size(), kNoValue);
    Emit(node, forward.name + "_bp", std::move(inputs), std::move(outputs));
    draft_.functions.push_back(std::move(forward));
  }

  Container file_;
  const Rules rules_;
  Source source_;
  Graph draft_;
  std::vector<ValueId> shapes_;  // For each variable that is a list, its second value.
};

}  // namespace
}  // namespace flatgrad::importers::samediff

namespace flatgrad {

Graph ReadSameDiff(const SharedBytes& bytes) { return importers::samediff::Reader(bytes).Read(); }

}  // namespace flatgrad

// From a FlatGraph's variables and nodes to a Graph, by way of a draft that may have cycles.
#include <algorithm>

#include "graph/metadata.h"
#include "io/models/samediff/dataflow/frames.h"
#include "io/models/samediff/dataflow/source.h"
#include "io/models/samediff/file/container.h"
#include "io/models/samediff/reader.h"

namespace flatgrad::importers::samediff {
namespace {

using Variables = absl::Span<Variable* const>;

// Moves a backward op's upstream gradients out of `operands`.
std::vector<Variable*> TakeUpstreams(const SourceNode& node, std::vector<Variable*>& operands) {
  const Partner partner = node.match.backward;
  const size_t gradients = node.outputs.size();
  if (operands.size() < gradients + (partner == kLoss ? 0 : 1)) {
    Unsupported("with ", operands.size(), " inputs and ", gradients, " outputs");
  }
  if (partner == kLoss) return {};
  const auto first = partner == kLast     ? operands.end() - 1
                     : partner == kSecond ? operands.begin() + 1
                                          : operands.begin() + std::ssize(node.outputs);
  const auto end = partner == kEachOutput ? operands.end() : first + 1;
  std::vector<Variable*> upstreams(first, end);
  operands.erase(first, end);
  return upstreams;
}

class Reader {
 public:
  explicit Reader(const SharedBytes& bytes) : file_(bytes), source_(file_, rules_) {}

  Graph Read() && {
    for (const Variable& variable : source_.variables()) graph_.Intern(variable.name);
    for (const Variable& variable : source_.variables()) {
      shapes_.push_back(variable.is_list ? Fresh(variable, "shapes") : kNoValue);
      if (variable.producer == nullptr) AddLeaf(variable);
    }
    for (const SourceNode& node : source_.nodes()) {
      if (!node.outputs.empty()) InNode(*node.flat, [&] { AddNode(node); });
    }
    for (const Variable* output : source_.Outputs()) graph_.outputs.push_back(ValueOf(output));
    for (const Variable* loss : source_.losses()) graph_.losses.push_back(ValueOf(loss));
    AddLackingLeaves();
    graph_.metadata[metadata::kLooseShapes] = "true";
    ReplaceFrames(draft_);
    Graph graph = draft_.Finish();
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
    return draft_.Fresh(absl::StrCat(beside.name, "/", part)).id;
  }

  // Every node of a translation carries the source node's name.
  void Emit(const SourceNode& node, absl::string_view op, ValueIds inputs, ValueIds outputs,
            Attrs attrs = {}) {
    draft_.AddNode({std::string(node.name), std::string(op), std::move(inputs), std::move(outputs),
                    std::move(attrs)});
  }

  // Declared shapes are unreliable, so one does not get to contradict a stored value.
  void AddLeaf(const Variable& variable) {
    const schema::FlatVariable& flat = *variable.flat;
    const Value value = {&draft_, ValueOf(&variable)};
    const Tensor& stored = variable.stored;
    if (!LackingKind(flat).empty() || (!variable.is_input && !stored)) return;
    if (!variable.is_input) {
      const bool trains = flat.kind() == schema::VarType::Variable && IsFloat(stored.dtype());
      draft_.AddStored(value, trains ? LeafKind::kParameter : LeafKind::kConstant, stored);
      return;
    }
    Leaf& input = graph_.leaves.emplace_back(Leaf{.value = value.id, .dtype = variable.dtype});
    if (stored) {
      input.data = stored.Cast(input.dtype.value_or(stored.dtype()));
    } else if (flat.shape() != nullptr) {
      const std::vector<int64_t> sizes = file_.Counted(flat.shape());
      input.shape.emplace(sizes.begin(), sizes.end());
    }
  }

  // Strings mostly feed the messages of assertions, which are not translated.
  void AddLackingLeaves() {
    const std::vector<bool> used = UsedValues(graph_);
    for (const Variable& variable : source_.variables()) {
      const absl::string_view lacking = LackingKind(*variable.flat);
      if (variable.producer != nullptr || lacking.empty() || !used[ValueOf(&variable)]) continue;
      draft_.AddNode({"", LackingOp(lacking), {}, {ValueOf(&variable)}});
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
    Draft body(file_.allowance());
    Translation t(body, arguments);
    // SameDiff copies x for an empty list of axes, whichever the reduction.
    const bool copies = arguments.reduces_one && t.Has(1) && arguments.operands[1].stored &&
                        t.Stored(1).size() == 0;
    Values outputs = copies ? Values{t[0]} : Follow(*node.match.spelling, t);
    return std::move(t).Finish(std::move(outputs), node.match.backward == kNone);
  }

  // Each of the three ways gives up, if it does, before it has emitted anything.
  void AddNode(const SourceNode& node) {
    std::optional<std::string> feature = "";
    if (node.OnlyRoutes() || node.match.spelling != nullptr) {
      feature = UnsupportedIn([&] {
        if (node.OnlyRoutes()) return AddRoute(node);
        node.match.backward == kNone ? AddForward(node) : AddBackward(node);
      });
    }
    if (!feature) return;
    Emit(node, LackingOp(node.match.name, *feature), OperandsOf(node, node.inputs),
         ValuesOf(node.outputs));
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

  void AddForward(const SourceNode& node) {
    const Graph body = Translate(node, node.inputs);
    ValueIds values = OperandsOf(node, node.inputs);
    if (node.match.role == Role::kRandom) values.push_back(draft_.RandomKey().id);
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
      graph_.leaves.push_back(std::move(leaf));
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
    forward.name = graph_.NameOf(Fresh(first, "forward"));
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
    graph_.functions.push_back(std::move(forward));
  }

  Container file_;
  const Rules rules_;
  Source source_;
  Draft draft_{file_.allowance()};
  Graph& graph_ = draft_.graph;
  std::vector<ValueId> shapes_;  // For each variable that is a list, its second value.
};

}  // namespace
}  // namespace flatgrad::importers::samediff

namespace flatgrad {

bool LooksLikeSameDiff(absl::string_view bytes) {
  return importers::samediff::StartsLikeContainer(bytes);
}

std::vector<std::string> SupportedSameDiffOps() { return importers::samediff::Rules().Names(); }

Graph ReadSameDiff(const SharedBytes& bytes) { return importers::samediff::Reader(bytes).Read(); }

}  // namespace flatgrad

// From a FlatGraph's variables and nodes to a Graph.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "flatgrad/graph/formats/raw_tensor.h"
#include "flatgrad/graph/formats/samediff/container.h"
#include "flatgrad/graph/formats/samediff/rules.h"
#include "flatgrad/graph/formats/samediff/samediff.h"
#include "flatgrad/graph/graph_builder.h"
#include "flatgrad/graph/metadata.h"

namespace flatgrad::samediff {
namespace {

using schema::VarType;
using Names = std::vector<absl::string_view>;
using Id = std::pair<int, int>;

constexpr absl::string_view kUnsupportedPrefix = "samediff::";
constexpr int kMaxIdentityHops = 8;

Id IdOf(const schema::IntPair* pair) {
  Require(pair != nullptr, "it has no id");
  return {pair->first(), pair->second()};
}

struct Variable {
  const schema::FlatVariable* flat;
  absl::string_view name;
  Operand operand;
  const Variable* copy_of = nullptr;  // If an identity produces it.
  bool produced = false;
  bool read = false;
};

struct SourceNode {
  const schema::FlatNode* flat;
  Rules::Match match;
  std::vector<Variable*> inputs;
  std::vector<Variable*> outputs;

  absl::string_view name() const { return TextOf(flat->name()); }
};

Names NamesOf(absl::Span<Variable* const> variables) {
  Names names;
  for (const Variable* variable : variables) names.push_back(variable->name);
  return names;
}

class Reader {
 public:
  explicit Reader(const SharedBytes& bytes) : file_(bytes) {}

  Graph Read() && {
    const schema::FlatGraph& graph = file_.graph();
    for (const auto* variable : ListOf(graph.variables())) {
      InVariable(*variable, [&] { Index(*variable); });
    }
    std::vector<SourceNode> nodes;
    for (const auto* node : ListOf(graph.nodes())) {
      InNode(*node, [&] { nodes.push_back(Link(*node)); });
    }
    for (const auto* name : ListOf(graph.placeholders())) placeholders_.insert(Counted(name));
    for (const auto* flat : ListOf(graph.variables())) {
      InVariable(*flat, [&] { AddLeaf(Lookup(IdOf(flat->id()))); });
    }
    for (const SourceNode& node : nodes) {
      if (!node.outputs.empty()) InNode(*node.flat, [&] { AddNode(node); });
    }
    AddResults(nodes);
    builder_.SetMetadata(metadata::kLooseShapes, "true");
    if (const absl::string_view training = TextOf(graph.training_config()); !training.empty()) {
      builder_.SetMetadata(kSameDiffTrainingKey, std::string(training));
    }
    return OrRefuse(std::move(builder_).Build());
  }

 private:
  static void InVariable(const schema::FlatVariable& variable, absl::FunctionRef<void()> work) {
    Locating([&] { return "variable " + Quoted(TextOf(variable.name())); }, work);
  }
  static void InNode(const schema::FlatNode& node, absl::FunctionRef<void()> work) {
    Locating([&] { return "node " + Quoted(TextOf(node.name())); }, work);
  }

  absl::string_view Counted(const flatbuffers::String* text) {
    file_.CountCopy(TextOf(text).size());
    return TextOf(text);
  }
  template <typename T>
  std::vector<T> Counted(const flatbuffers::Vector<T>* list) {
    file_.CountCopy(flatbuffers::VectorLength(list) * sizeof(int64_t));
    return ListOf(list);
  }

  void Index(const schema::FlatVariable& flat) {
    Require(flat.kind() >= VarType::MIN && flat.kind() <= VarType::MAX, "it has the unknown kind ",
            static_cast<int>(flat.kind()));
    const Variable variable = {&flat, TextOf(flat.name()), {DTypeOfCode(flat.dtype())}};
    Require(!variable.name.empty(), "it has no name");
    Require(taken_.emplace(variable.name).second, "another variable has the same name");
    Require(variables_.try_emplace(IdOf(flat.id()), variable).second,
            "another variable has the same id");
  }

  Variable& Lookup(Id id) {
    const auto found = variables_.find(id);
    if (found == variables_.end()) {
      RefuseDamaged("no variable has the id (", id.first, ", ", id.second, ")");
    }
    file_.CountCopy(found->second.name.size());
    return found->second;
  }

  SourceNode Link(const schema::FlatNode& flat) {
    Require(*schema::EnumNameOpType(flat.op_type()) != '\0', "it has the unknown op type ",
            static_cast<int>(flat.op_type()));
    Counted(flat.name());
    SourceNode node = {&flat,
                       rules_.Find(flat.op_type(), Counted(flat.op_name()), flat.op_number())};
    for (const auto* input : ListOf(flat.inputs())) node.inputs.push_back(&Lookup(IdOf(input)));
    if (node.inputs.empty()) {
      for (const int id : Counted(flat.input_ids())) node.inputs.push_back(&Lookup({id, 0}));
    }
    for (Variable* input : node.inputs) input->read = true;
    for (Id id = {flat.id(), 0}; variables_.contains(id); ++id.second) {
      Variable& output = Lookup(id);
      Require(!output.produced, "another node has the same id");
      output.produced = true;
      node.outputs.push_back(&output);
    }
    if (node.match.name == "identity" && node.inputs.size() == 1 && node.outputs.size() == 1) {
      node.outputs[0]->copy_of = node.inputs[0];
    }
    return node;
  }

  void AddLeaf(Variable& variable) {
    if (variable.produced) return;
    const schema::FlatVariable& flat = *variable.flat;
    const absl::string_view lacking =
        flat.kind() == VarType::Sequence ? "sequences" : LackingType(flat.dtype());
    if (!lacking.empty()) {
      builder_.AddNode(absl::StrCat(kUnsupportedPrefix, lacking), {}, {variable.name});
      return;
    }
    Tensor values = file_.ValuesOf(flat);
    if (flat.kind() == VarType::Placeholder || placeholders_.contains(variable.name)) {
      AddInput(variable, values);
      return;
    }
    if (!values && flat.kind() == VarType::Array) return;  // An error only if something reads it.
    if (!values) RefuseDamaged("it has no values. If the model is sharded, a shard is missing.");
    variable.operand = {values.dtype(), values};
    if (flat.kind() == VarType::Variable && IsFloat(values.dtype())) {
      builder_.Parameter(variable.name, std::move(values));
    } else {
      builder_.Constant(variable.name, std::move(values));
    }
  }

  // Declared shapes are unreliable, so one does not get to contradict a stored value.
  void AddInput(const Variable& variable, const Tensor& fallback) {
    const std::optional<DType> dtype = variable.operand.dtype;
    if (fallback) {
      builder_.Input(variable.name, dtype, std::nullopt, dtype ? fallback.Cast(*dtype) : fallback);
    } else if (variable.flat->shape() == nullptr) {
      builder_.Input(variable.name, dtype);
    } else {
      const std::vector<int64_t> sizes = Counted(variable.flat->shape());
      builder_.Input(variable.name, dtype, Shape(sizes.begin(), sizes.end()));
    }
  }

  Arguments ArgumentsOf(const SourceNode& node, absl::Span<Variable* const> operands) {
    const schema::FlatNode& flat = *node.flat;
    const std::vector<int> dimensions = Counted(flat.dimensions());
    Arguments arguments = {.integers = Counted(flat.integers()),
                           .reals = Counted(flat.reals()),
                           .bools = Counted(flat.bools()),
                           .dimensions = {dimensions.begin(), dimensions.end()},
                           .legacy = flat.op_type() != OpType::Custom};
    for (const Variable* operand : operands) {
      const Variable* source = operand;
      for (int hop = 0; hop < kMaxIdentityHops && source->copy_of != nullptr; ++hop) {
        source = source->copy_of;
      }
      arguments.operands.push_back({operand->operand.dtype, source->operand.stored});
    }
    const std::vector<int8_t> codes = Counted(flat.output_types());
    for (const Variable* output : node.outputs) {
      const size_t index = arguments.output_types.size();
      const int code =
          index < codes.size() && codes[index] != 0 ? codes[index] : output->flat->dtype();
      if (!LackingType(code).empty()) Unsupported("giving ", LackingType(code));
      arguments.output_types.push_back(DTypeOfCode(code));
    }
    if (flat.scalar() != nullptr) arguments.scalar = file_.Decode(*flat.scalar());
    for (const auto* property : ListOf(flat.properties())) {
      if (TextOf(property->name()) != "biasCorrected") continue;
      for (const uint8_t flag : Counted(property->bools())) arguments.bias_corrected = flag != 0;
    }
    return arguments;
  }

  void AddNode(const SourceNode& node) {
    std::string op = absl::StrCat(kUnsupportedPrefix, node.match.name);
    if (node.match.spelling != nullptr) {
      const absl::Status status = GuardedStatus(
          [&] { node.match.backward == Partner::kNone ? AddForward(node) : AddBackward(node); });
      if (status.code() != absl::StatusCode::kUnimplemented) return OrRefuse(status);
      absl::StrAppend(&op, " ", status.message());
    }
    // The edge back to the start of a loop is left out, so that the graph has an order.
    const bool closes_loop =
        node.flat->op_type() == OpType::Logic && node.match.name == "next_iteration";
    builder_.AddNode(op, closes_loop ? Names() : NamesOf(node.inputs), NamesOf(node.outputs), {},
                     node.name());
  }

  Graph Translate(const SourceNode& node, absl::Span<Variable* const> operands, bool cast) {
    const Arguments arguments = ArgumentsOf(node, operands);
    Translation translation(arguments);
    Values outputs = Spell(*node.match.spelling, translation);
    return std::move(translation).Finish(std::move(outputs), cast);
  }

  std::string FreshName(const SourceNode& node, absl::string_view part) {
    std::string name = absl::StrCat(node.outputs[0]->name, "/", part);
    while (!taken_.insert(name).second) absl::StrAppend(&name, "#", taken_.size());
    return name;
  }

  // Every node of the translation carries the source node's name.
  void AddForward(const SourceNode& node) {
    const Graph body = Translate(node, node.inputs, /*cast=*/true);
    std::vector<std::string> names(body.value_count());
    for (size_t i = 0; i < node.inputs.size(); ++i) names[i] = std::string(node.inputs[i]->name);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      names[body.outputs[i]] = std::string(node.outputs[i]->name);
    }
    const auto rename = [&](absl::Span<const ValueId> values) {
      Names renamed;
      for (const ValueId value : values) {
        if (value != kNoValue && names[value].empty())
          names[value] = FreshName(node, body.NameOf(value));
        renamed.push_back(value == kNoValue ? absl::string_view() : names[value]);
      }
      return renamed;
    };
    for (const Leaf& leaf : body.leaves) {
      if (leaf.kind == LeafKind::kConstant) builder_.Constant(rename({leaf.value})[0], leaf.data);
    }
    for (const Node& part : body.nodes) {
      builder_.AddNode(part.op, rename(part.inputs), rename(part.outputs), part.attrs, node.name());
    }
  }

  // Moves a backward op's upstream gradients out of `operands`.
  static std::vector<Variable*> TakeUpstreams(const SourceNode& node,
                                              std::vector<Variable*>& operands) {
    const Partner partner = node.match.backward;
    if (partner == Partner::kLoss) return {};
    if (operands.size() <= node.outputs.size()) Unsupported("with ", operands.size(), " inputs");
    const auto first = partner == Partner::kLast     ? operands.end() - 1
                       : partner == Partner::kSecond ? operands.begin() + 1
                                                     : operands.begin() + std::ssize(node.outputs);
    const auto end = partner == Partner::kEachOutput ? operands.end() : first + 1;
    std::vector<Variable*> upstreams(first, end);
    operands.erase(first, end);
    return upstreams;
  }

  // Calls the partner of the forward op's translation, which is a function unless it is one node.
  void AddBackward(const SourceNode& node) {
    std::vector<Variable*> operands = node.inputs;
    const std::vector<Variable*> upstreams = TakeUpstreams(node, operands);
    if (node.outputs.size() > operands.size())
      Unsupported("with ", node.outputs.size(), " outputs");
    Graph body = Translate(node, operands, /*cast=*/false);
    if (body.outputs.size() != std::max<size_t>(upstreams.size(), 1)) {
      Unsupported("with ", upstreams.size(), " upstream gradients");
    }
    Node forward = body.nodes.front();
    if (body.nodes.size() > 1 || body.leaves.size() > operands.size() ||
        !std::ranges::equal(forward.inputs, Iota(std::ssize(operands)))) {
      forward = {.op = body.name = FreshName(node, "forward")};
      builder_.AddFunction(std::move(body));
    }
    Names inputs = NamesOf(operands);
    std::string ones;
    if (upstreams.empty()) {
      const std::string loss = FreshName(node, "loss");
      builder_.AddNode(forward.op, inputs, {loss}, forward.attrs, node.name());
      builder_.AddNode("ones_like", {loss}, {ones = FreshName(node, "ones")}, {}, node.name());
      inputs.emplace_back(ones);
    }
    for (const Variable* upstream : upstreams) inputs.push_back(upstream->name);
    Names outputs = NamesOf(node.outputs);
    outputs.resize(operands.size());
    builder_.AddNode(forward.op + "_bp", inputs, outputs, forward.attrs, node.name());
  }

  void AddResults(absl::Span<const SourceNode> nodes) {
    for (const auto* name : ListOf(file_.graph().losses())) builder_.Loss(Counted(name));
    const std::vector<const schema::IntPair*> listed = ListOf(file_.graph().outputs());
    for (const auto* id : listed) builder_.Output(Lookup(IdOf(id)).name);
    if (!listed.empty()) return;
    for (const SourceNode& node : nodes) {
      for (const Variable* output : node.outputs) {
        if (!output->read) builder_.Output(output->name);
      }
    }
  }

  Container file_;
  const Rules rules_;
  GraphBuilder builder_;
  absl::flat_hash_map<Id, Variable> variables_;  // Complete before anything points into it.
  absl::flat_hash_set<absl::string_view> placeholders_;
  absl::flat_hash_set<std::string> taken_;
};

}  // namespace
}  // namespace flatgrad::samediff

namespace flatgrad {

Graph ReadSameDiff(const SharedBytes& bytes) { return samediff::Reader(bytes).Read(); }

}  // namespace flatgrad

#include "io/models/tflite/reader.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "base/joined.h"
#include "base/one_of.h"
#include "graph/node_limit.h"
#include "io/files/raw_tensor.h"
#include "io/models/kit/roles.h"
#include "io/models/tflite/meaning/meaning.h"
#include "io/models/tflite/rules/constants.h"

namespace flatgrad {
namespace importers::tflite {
namespace {

constexpr int kMaxDepth = 64;
constexpr char kFamily[] = "tflite";

const Rulebook<Rule<Operation>>& AllRules() {
  static const auto* const kBook = [] {
    auto* book = new Rulebook<Rule<Operation>>;
    for (const Rules rules :
         {ArrayRules(), BoxRules(), FlowRules(), LayerRules(), RecurrentRules()})
      book->Add("", rules);
    return book;
  }();
  return *kBook;
}

// Whether the op does the same to both parts of complex numbers.
bool KeepsPartsApart(absl::string_view op) {
  return IsOneOf(op, {"ADD", "BROADCAST_TO", "CONCATENATION", "EXPAND_DIMS", "GATHER", "GATHER_ND",
                      "NEG", "PACK", "RESHAPE", "REVERSE_V2", "SLICE", "SPLIT", "SPLIT_V",
                      "SQUEEZE", "STRIDED_SLICE", "SUB", "TILE", "TRANSPOSE", "UNPACK"});
}

void RefuseNames(uint64_t limit) {
  Refuse("its names, scales and options expand to more than the limit of ", limit, " bytes");
}
void RefuseCalls(uint64_t limit) {
  Refuse("its subgraphs expand to more than the limit of ", limit, " operators and operands");
}

// Of those that a rule reads or copies. The others have a fixed size.
size_t BytesOfOptions(const OperatorT& op) {
  return op.custom_options.size() + 8 * (OptionsOf<schema::BucketizeT>(op).boundaries.size() +
                                         OptionsOf<schema::NewShapeT>(op).sizes.size() +
                                         OptionsOf<schema::SqueezeAxesT>(op).axes.size());
}

// Each use of a tensor may copy them into the graph.
size_t BytesOfScales(const ArrayT& tensor) {
  const schema::QuantizationT* grid = tensor.quantization.get();
  return grid == nullptr ? 0 : 4 * (grid->scale.size() + grid->zero_point.size());
}

// One call of a subgraph.
struct Scope {
  const SubGraphT& subgraph;
  absl::flat_hash_map<int, Slot> slots;
  absl::flat_hash_map<int, Value> outputs;       // The names that the model's outputs are to get.
  absl::flat_hash_map<int, std::string> states;  // For a variable tensor, its key in `variables`.
};

// A signature, or all of subgraph 0.
struct Entry {
  struct Port {
    int tensor;
    Value value;
  };

  int subgraph = 0;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

class Reader final : Subgraphs {
 public:
  Reader(const SharedBytes& bytes, const std::string& folder)
      : source_(std::make_shared<Source>(bytes, folder)),
        file_(source_->file),
        names_((uint64_t{1} << 28) + 8 * file_.total_bytes, RefuseNames),
        calls_((1 << 20) + bytes.view.size() / 2, RefuseCalls),
        draft_(names_),
        constants_(draft_, *source_) {}

  Graph Read() && {
    const std::vector<Entry> entries = Entries();
    InitializeVariables();
    const std::map<std::string, Value> first = variables;
    for (const Entry& entry : entries) {
      variables = first;
      calls_.Spend(first.size());
      AddEntry(entry);
    }
    Signature signature = StoredSignature(file_);
    Graph graph =
        draft_.Finish([&](Graph& flat) { SettleRoles(stored_, flat, signature.tensors); });
    graph.EditSignature() = std::move(signature);
    ReadMetadata(*source_, graph);
    for (const Leaf& leaf : graph.leaves) {
      if (leaf.data) source_->as_read[graph.NameOf(leaf.value)] = leaf.data;
    }
    graph.source = source_;
    return graph;
  }

 private:
  // Ports are named before anything else is. A name that an earlier signature has gets the key of
  // its own before it.
  std::vector<Entry> Entries() {
    std::vector<const schema::EntryT*> listed;
    for (const auto& signature : file_.model.signatures) listed.push_back(signature.get());
    std::ranges::stable_partition(listed,
                                  [](const auto* each) { return each->key == "serving_default"; });
    if (listed.empty()) listed.push_back(nullptr);
    std::vector<Entry> entries;
    for (const schema::EntryT* signature : listed) {
      Entry& entry = entries.emplace_back(
          Entry{signature == nullptr ? 0 : static_cast<int>(signature->subgraph)});
      const SubGraphT& subgraph = file_.Subgraph(entry.subgraph);
      calls_.Spend(subgraph.inputs.size() + subgraph.outputs.size());
      const auto ports = [&](const std::vector<int32_t>& tensors, auto schema::EntryT::*side) {
        std::multimap<int, std::string> names;
        for (size_t i = 0; signature != nullptr && i < (signature->*side).size(); ++i) {
          names.emplace((signature->*side)[i]->tensor, (signature->*side)[i]->name);
        }
        std::vector<Entry::Port> named;
        const auto add = [&](int tensor, std::string name) {
          if (name.empty()) name = NameOf(*subgraph.tensors[tensor]);
          if (draft_.graph.Find(name) != kNoValue && signature != nullptr)
            name = signature->key + "/" + name;
          named.push_back({tensor, draft_.Fresh(name)});
        };
        for (const int32_t tensor : tensors) {
          const auto name = names.extract(tensor);
          add(tensor, name.empty() ? "" : name.mapped());
        }
        for (const auto& [tensor, name] : names) add(tensor, name);
        return named;
      };
      entry.inputs = ports(subgraph.inputs, &schema::EntryT::inputs);
      entry.outputs = ports(subgraph.outputs, &schema::EntryT::outputs);
    }
    return entries;
  }

  void InitializeVariables() {
    absl::flat_hash_set<int> called;
    for (const auto& subgraph : file_.model.subgraphs) {
      for (const auto& op : subgraph->operators) {
        if (file_.NameOf(*op) != "CALL_ONCE") continue;
        const int index = OptionsOf<schema::CallOnceT>(*op).subgraph;
        if (called.insert(index).second) Call(index, {});
      }
    }
  }

  void AddEntry(const Entry& entry) {
    Scope scope = {file_.Subgraph(entry.subgraph)};
    for (const auto& [tensor, value] : entry.inputs) {
      scope.slots.try_emplace(tensor, AddInput(*scope.subgraph.tensors[tensor], value));
      source_->ports.try_emplace(scope.subgraph.tensors[tensor].get(), value.name());
    }
    for (const auto& [tensor, value] : entry.outputs) scope.outputs.try_emplace(tensor, value);
    states_.clear();
    if (Assigns(entry.subgraph)) {
      for (auto& [key, value] : variables)
        value = AddState(key, key.substr(key.find('/') + 1), value);
    }
    for (const auto& op : scope.subgraph.operators) AddOperator(*op, scope);
    for (const auto& [tensor, value] : entry.outputs) {
      const Value real = AddOutput(tensor, value, scope);
      source_->ports.try_emplace(scope.subgraph.tensors[tensor].get(), real.name());
    }
    for (const auto& [key, first] : states_) {
      if (variables[key].id == first.id) continue;
      TensorWriter writer(draft_, first.name());
      writer.AddNode("identity", {variables[key]}, {writer.Fresh("next")});
    }
  }

  Slot AddInput(const ArrayT& tensor, Value value) {
    names_.Spend(BytesOfScales(tensor));
    TensorWriter writer(draft_, value.name());
    if (const auto feature = UnsupportedIn([&] { DTypeOf(tensor); })) {
      writer.AddNode(UnsupportedOp(kFamily, "input", feature), {}, {value});
      return {value};
    }
    Shape shape = DeclaredShape(tensor);
    if (IsComplex(tensor)) shape.push_back(2);
    draft_.AddInput(value, DTypeOf(tensor),
                    shape.empty() && !tensor.has_rank ? std::nullopt : std::optional(shape));
    stored_.inputs.insert(value.name());
    if (IsComplex(tensor)) {
      const Values parts = writer.ApplyAll("unstack", {value}, {{"axis", -1}}, 2);
      return {parts[0], parts[1]};
    }
    if (!IsQuantized(tensor)) return {value};
    return {About("input " + Quoted(value.name()), [&] {
      return OnGrid("dequantize", value, tensor, writer.Fresh("dequantized"));
    })};
  }

  // Returns its real value. A quantised one is two outputs.
  Value AddOutput(int index, Value value, Scope& scope) {
    const ArrayT& tensor = *scope.subgraph.tensors[index];
    Value real = SlotOf(index, scope).real;
    if (!real) return value;  // A handle.
    const Value imaginary = scope.slots[index].imaginary;
    const bool is_quantized = HasGrid(tensor);
    if (!defined_.contains(value.id)) {
      TensorWriter writer(draft_, value.name());
      if (imaginary) {
        writer.AddNode("stack", {real, imaginary}, {value}, {{"axis", -1}});
      } else if (is_quantized) {
        OnGrid("quantize", real, tensor, value);
        const Value copy = writer.Fresh("dequantized");
        writer.AddNode("identity", {std::exchange(real, copy)}, {copy});
      } else {
        writer.AddNode("identity", {real}, {value});
      }
    }
    draft_.graph.outputs.push_back(value.id);
    if (is_quantized) draft_.graph.outputs.push_back(real.id);
    return is_quantized ? real : value;
  }

  // A graph keeps nothing from one run to the next, so a state is an input with a default.
  Value AddState(const std::string& key, const std::string& name, Value first) {
    const Tensor data = constants_.DataOf(first);
    return data ? AddState(key, name, data, data.shape()) : first;
  }

  Value AddState(const std::string& key, const std::string& name, const Tensor& first,
                 Shape shape) {
    const Value state = draft_.AddInput(draft_.Fresh(name.empty() ? "variable" : name),
                                        first.dtype(), std::move(shape));
    draft_.graph.leaves.back().data = first;
    return states_[key] = state;
  }

  // Whether it is quantised in a way that we can compute with.
  static bool HasGrid(const ArrayT& tensor) {
    bool has = false;
    UnsupportedIn([&] {
      has = IsQuantized(tensor) && RangeOf(tensor)[1] >= INT8_MAX && GridOf(tensor).scale;
    });
    return has;
  }

  Slot SlotOf(int index, Scope& scope) {
    const ArrayT& tensor = *scope.subgraph.tensors[index];
    names_.Spend(BytesOfScales(tensor));
    if (const auto found = scope.slots.find(index); found != scope.slots.end()) {
      names_.Spend(found->second.variable.size());
      return found->second;
    }
    if (tensor.is_variable) return {RecurrentState(index, scope)};
    if (file_.BytesOf(tensor).view.empty() && std::ranges::count(tensor.shape, 0) == 0 &&
        tensor.sparsity == nullptr) {
      RefuseDamaged("tensor ", Quoted(NameOf(tensor)), " is read before anything writes it");
    }
    return scope.slots[index] = constants_.SlotOf(scope.subgraph, tensor);
  }

  Value RecurrentState(int index, Scope& scope) {
    const ArrayT& tensor = *scope.subgraph.tensors[index];
    std::string& key = scope.states[index];
    if (!key.empty()) return variables[key];
    key = absl::StrCat(variables.size());  // A resource's has a slash.
    const std::optional<std::string> feature = UnsupportedIn([&] {
      if (depth_ > 0) Unsupported("a recurrent state inside a subgraph");
      TensorType type = TypeOf(tensor);
      if (IsQuantized(tensor)) type.dtype = kFloat32;
      Shape any_batch = type.shape;
      if (!any_batch.empty()) any_batch[0] = kAnySize;
      variables[key] = AddState(key, NameOf(tensor), constants_.Zeros(type), any_batch);
    });
    if (feature)
      variables[key] = Lacking(NameOf(tensor), UnsupportedOp(kFamily, "variable", feature));
    return variables[key];
  }

  // A value that cannot be computed.
  Value Lacking(const std::string& name, const std::string& op) {
    const Value value = draft_.Fresh(name);
    draft_.AddNode({value.name(), op, {}, {value.id}});
    return value;
  }

  Slots Call(int64_t index, const Slots& inputs) override {
    Require(depth_ < kMaxDepth, "its subgraphs are nested over the limit of ", kMaxDepth,
            " deep, or call themselves");
    ++depth_;
    const absl::Cleanup leave = [&] { --depth_; };
    Scope scope = {file_.Subgraph(index)};
    calls_.Spend(1 + inputs.size() + scope.subgraph.outputs.size() + variables.size());
    Require(scope.subgraph.inputs.size() == inputs.size(), "subgraph ", index, " has ",
            scope.subgraph.inputs.size(), " inputs, but is given ", inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) scope.slots[scope.subgraph.inputs[i]] = inputs[i];
    for (const auto& op : scope.subgraph.operators) AddOperator(*op, scope);
    Slots outputs;
    for (const int32_t output : scope.subgraph.outputs) outputs.push_back(SlotOf(output, scope));
    return outputs;
  }

  bool Assigns(int64_t index) override {
    absl::flat_hash_set<int64_t> seen;
    for (Ints waiting = {index}; !waiting.empty();) {
      const int64_t next = waiting.back();
      waiting.pop_back();
      if (!seen.insert(next).second) continue;
      calls_.Spend(file_.Subgraph(next).operators.size());
      for (const auto& op : file_.Subgraph(next).operators) {
        if (file_.NameOf(*op) == "ASSIGN_VARIABLE") return true;
        if (const auto* branch = op->options.AsIf())
          waiting.insert(waiting.end(), {branch->then_subgraph, branch->else_subgraph});
        if (const auto* loop = op->options.AsWhile())
          waiting.insert(waiting.end(), {loop->cond, loop->body});
        if (const auto* call = op->more_options.AsComposite()) waiting.push_back(call->subgraph);
      }
    }
    return false;
  }

  // False for any other operator.
  bool UseVariable(const std::string& name, const OperatorT& op, const Slots& operands,
                   Scope& scope) {
    if (name == "CALL_ONCE") return true;
    const bool assigns = name == "ASSIGN_VARIABLE";
    if (!assigns && name != "VAR_HANDLE" && name != "READ_VARIABLE") return false;
    if (op.outputs.size() != (assigns ? 0 : 1) ||
        (name != "VAR_HANDLE" &&
         (operands.size() != (assigns ? 2 : 1) || (assigns && !operands[1].real)))) {
      RefuseDamaged("a ", name, " has the wrong inputs or outputs");
    }
    if (name == "VAR_HANDLE") {
      const auto& options = OptionsOf<schema::VariableNameT>(op);
      scope.slots[op.outputs[0]] = {
          .variable = absl::StrCat(absl::BytesToHexString(options.container), "/", options.name)};
      names_.Spend(scope.slots[op.outputs[0]].variable.size());
    } else if (assigns) {
      if (!operands[0].variable.empty()) variables[operands[0].variable] = operands[1].real;
    } else if (const auto found = variables.find(operands[0].variable); found != variables.end()) {
      scope.slots[op.outputs[0]] = {found->second};
    } else {
      scope.slots[op.outputs[0]] = {
          Lacking(NameOf(*scope.subgraph.tensors[op.outputs[0]]),
                  UnsupportedOp(kFamily, name, "of a variable with no first value"))};
    }
    return true;
  }

  void AddOperator(const OperatorT& op, Scope& scope) {
    calls_.Spend(1 + op.inputs.size() + op.outputs.size());
    names_.Spend(BytesOfOptions(op));
    CheckNodeCount(draft_.graph.nodes.size());
    const std::string name = file_.NameOf(op);
    Slots operands;
    for (const int32_t input : op.inputs)
      operands.push_back(input < 0 ? Slot() : SlotOf(input, scope));
    if (UseVariable(name, op, operands, scope)) return;

    Values named;  // After their tensors.
    Slots results;
    for (const int32_t index : op.outputs) {
      const ArrayT& tensor = *scope.subgraph.tensors[index];
      names_.Spend(BytesOfScales(tensor));
      const auto output = IsComplex(tensor) || tensor.type == Type::Resource
                              ? scope.outputs.end()
                              : scope.outputs.find(index);
      const bool is_output =
          output != scope.outputs.end() && defined_.insert(output->second.id).second;
      const Value value =
          named.emplace_back(is_output ? output->second : draft_.Fresh(NameOf(tensor)));
      const bool is_rounded =
          About("tensor " + Quoted(value.name()), [&] { return HasGrid(tensor); });
      results.push_back({is_rounded ? draft_.Fresh(value.name() + ".unrounded") : value,
                         IsComplex(tensor) ? draft_.Fresh(value.name() + ".imaginary") : Value()});
    }
    Translate(name, op, operands, results, named.empty() ? name : named[0].name(), scope);
    for (size_t i = 0; i < results.size(); ++i) {
      const ArrayT& tensor = *scope.subgraph.tensors[op.outputs[i]];
      Slot& slot = results[i];
      if (slot.real.id != named[i].id) {
        TensorWriter writer(draft_, named[i].name());
        slot.real = OnGrid("fake_quantize", slot.real, tensor, writer.Fresh("dequantized"));
        Node integers = draft_.graph.nodes.back();
        integers.op = "quantize";
        integers.outputs = {named[i].id};
        draft_.AddNode(std::move(integers));
      }
      if (name == "WHILE" && i < operands.size() && !operands[i].real) slot = operands[i];
      if (slot.real && !slot.imaginary) source_->names.try_emplace(&tensor, slot.real.name());
      scope.slots[op.outputs[i]] = slot;
    }
  }

  // Once, or once for each part of complex numbers.
  void Translate(const std::string& name, const OperatorT& op, const Slots& operands,
                 const Slots& results, const std::string& node_name, Scope& scope) {
    const auto has_complex = [](const Slots& slots) {
      return std::ranges::any_of(
          slots, [](const Slot& slot) { return static_cast<bool>(slot.imaginary); });
    };
    const bool twice = has_complex(operands) && KeepsPartsApart(name);
    for (int part = 0; part < (twice ? 2 : 1); ++part) {
      Operation node(draft_, file_, scope.subgraph, op, *this);
      node.name = node_name;
      node.operands = operands;
      for (const Slot& slot : operands)
        node.inputs.push_back(part == 1 && slot.imaginary ? slot.imaginary : slot.real);
      for (const Slot& slot : results) {
        if (twice && !slot.imaginary) RefuseDamaged(name, " makes real numbers of complex ones");
        node.outputs.push_back(part == 1 ? slot.imaginary : slot.real);
        if (slot.imaginary && !twice) node.outputs.push_back(slot.imaginary);
      }
      if (results.empty()) node.outputs.push_back(draft_.Fresh(name));
      const bool has_subgraphs = IsOneOf(name, {"WHILE", "IF", "STABLEHLO_COMPOSITE"});
      importers::Translate(AllRules().Find("", name), kFamily, name, node, [&] {
        for (const int32_t index : Joined(op.inputs, op.outputs)) {
          if (index >= 0) RequireComputable(*scope.subgraph.tensors[index]);
        }
        if (!twice &&
            (has_complex(results) ? name != "RFFT2D"
                                  : has_complex(operands) &&
                                        !IsOneOf(name, {"COMPLEX_ABS", "IMAG", "REAL", "SHAPE"}))) {
          Unsupported("complex numbers");
        }
        Require(has_subgraphs || node.Has(0), "input 0 is missing");
        KeepIntegers(name, node);
      });
      // If it cannot run, then what it would leave in the variables cannot be known.
      if (has_subgraphs && absl::StartsWith(draft_.graph.nodes.back().op, kFamily)) {
        for (auto& [key, value] : variables) value = node.outputs[0];
      }
      for (const auto& [operand, state] : node.new_states) {
        if (const auto key = scope.states.find(op.inputs[operand]); key != scope.states.end())
          variables[key->second] = state;
      }
    }
  }

  void RequireComputable(const ArrayT& tensor) const {
    if (tensor.type == Type::Resource) return;
    DTypeOf(tensor);
    if (file_.BytesOf(tensor).view.empty() && IsQuantized(tensor) && !HasGrid(tensor))
      Unsupported("this kind of quantisation");
  }

  const std::shared_ptr<Source> source_;
  const File& file_;
  Allowance names_;
  Allowance calls_;
  Draft draft_;
  Constants constants_;
  StoredValues stored_;
  std::map<std::string, Value> states_;   // Of the entry that is being read: the variables' inputs.
  absl::flat_hash_set<ValueId> defined_;  // The outputs that an operator gives.
  int depth_ = 0;
};

}  // namespace
}  // namespace importers::tflite

Graph ReadTflite(const InputFile& file, const std::string& folder) {
  return importers::tflite::Reader(file.Read(), folder).Read();
}

std::vector<std::string> SupportedTfliteOps() {
  std::vector<std::string> names = importers::tflite::AllRules().Names(
      [](auto, const std::string& name, const auto&) { return name; });
  names.insert(names.end(), {"ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"});
  std::ranges::sort(names);
  return names;
}

}  // namespace flatgrad

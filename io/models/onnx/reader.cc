#include "io/models/onnx/reader.h"

#include "absl/cleanup/cleanup.h"
#include "graph/signature.h"
#include "io/files/raw_tensor.h"
#include "io/models/kit/roles.h"
#include "io/models/onnx/file/functions.h"
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/file/parsed_model.h"
#include "io/models/onnx/file/source_file.h"
#include "io/models/onnx/file/written.h"
#include "io/models/onnx/meaning/meaning.h"
#include "io/models/onnx/module/layers.h"
#include "io/models/onnx/module/origins.h"
#include "io/models/onnx/module/restore.h"
#include "io/models/onnx/rules/model_ports.h"
#include "io/models/onnx/rules/narrow_integers.h"
#include "io/models/onnx/rules/rules.h"
#include "io/models/signature/signature_text.h"

namespace flatgrad {
namespace importers::onnx_format {
namespace {

using onnx::AttributeProto;
using onnx::NodeProto;
using Opsets = google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>;

constexpr int kMaxAttributes = 256;  // Of one node. ONNX's own ops have at most two dozen.

absl::string_view DomainOf(absl::string_view domain) { return domain == "ai.onnx" ? "" : domain; }

// The main graph, one call of a function, or a subgraph.
struct Scope {
  const Scope* caller = nullptr;
  Scope* around = nullptr;  // For a subgraph, which sees the values of the scope around it.
  const onnx::GraphProto* graph = nullptr;  // Null inside a function, which may be called twice.
  std::string prefix;                       // "call/" before the names inside a function.
  absl::flat_hash_map<absl::string_view, int64_t> opsets;
  absl::flat_hash_map<absl::string_view, Value> values;
  absl::flat_hash_map<absl::string_view, const AttributeProto*> attributes;  // Null if not given.

  void Import(const Opsets& imports) {
    for (const auto& opset : imports) opsets[DomainOf(opset.domain())] = opset.version();
  }

  int64_t OpsetOf(absl::string_view domain) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->caller) {
      if (const auto found = scope->opsets.find(domain); found != scope->opsets.end()) {
        return found->second;
      }
    }
    RefuseDamaged("the model states no opset for domain ",
                  Quoted(domain.empty() ? "ai.onnx" : domain),
                  ". It may be cut short; copy or export it again.");
  }

  // Null for a reference to an attribute that the call leaves out.
  const AttributeProto* Resolve(const AttributeProto& attribute) const {
    if (attribute.ref_attr_name().empty()) return &attribute;
    if (around != nullptr) return around->Resolve(attribute);
    const auto found = attributes.find(attribute.ref_attr_name());
    if (found == attributes.end()) {
      Refuse("attribute ", Quoted(attribute.name()), " refers to ",
             Quoted(attribute.ref_attr_name()), ", which is no attribute of a function around it");
    }
    return found->second;
  }
};

void RefuseText(uint64_t limit) {
  Refuse("the model's names and attributes expand to more than the limit of ", limit, " bytes");
}

// What `work` finds Unsupported, if anything. Other refusals get `where()` before their message.
std::optional<std::string> UnsupportedAt(const auto& where, absl::FunctionRef<void()> work) {
  return Locating(where, [&] { return UnsupportedIn(work); });
}

// The stand-ins for sequences and optionals, which only a node that cannot run reads.
void DropUnreadStandIns(Graph& graph) {
  const std::vector<bool> used = UsedValues(graph);
  std::erase_if(graph.nodes,
                [&](const Node& node) { return node.op == kNoTensor && !ProducesAny(node, used); });
  graph = Checked(graph);
}

class Reader {
 public:
  Reader(const InputFile& file, const std::string& folder)
      : model_(file, folder),
        functions_(model_.proto()),
        // A subgraph, with any weights in it, counts again at each level of nesting.
        text_allowance_((uint64_t{1} << 28) + 8 * file.size(), RefuseText),
        draft_(text_allowance_, model_.tensor_allowance()) {}

  Graph Read() && {
    onnx::ModelProto& model = model_.proto();
    const onnx::GraphProto& graph = model.graph();
    stored_values_.is_made_up = IsMadeUp;
    stored_values_.from_pytorch = model.producer_name() == "pytorch";
    Graph notes;
    for (const auto& entry : model.metadata_props())
      notes.metadata["onnx." + entry.key()] = entry.value();
    TakeSignatureFromMetadata(notes);
    Signature signature = notes.signature();
    if (signature.tensors.by_name.empty()) {  // Otherwise flatgrad wrote the file.
      for (const auto& tensor : graph.initializer()) TryToDecode(tensor.name(), tensor);
      signature.tensors = RestoreModule(model, decoded_, draft_.tensor_allowance);
    }

    ReserveNames(graph, draft_.graph);
    AddInputs(graph);
    Scope scope = {.graph = &graph};
    ForEachInitializer(graph, [&](const std::string& name, const auto& proto) {
      AddInitializer(draft_.Named(name), name, proto, scope);
    });
    scope.Import(model.opset_import());
    for (const NodeProto& node : graph.node()) AddNode(node, scope);
    AddModelOutputs(graph, draft_);
    draft_.graph.metadata.merge(notes.metadata);
    for (const auto& input : graph.input()) stored_values_.inputs.insert(input.name());
    Graph built = draft_.Finish([&](Graph& flat) {
      JoinQuantizePairs(flat, draft_);
      SettleRoles(stored_values_, flat, signature.tensors);
      KeepOverridable(model, flat, signature.tensors);
    });
    if (!draft_.parts.empty()) DropUnreadStandIns(built);
    built.EditSignature() = std::move(signature);
    StatePorts(model, built);
    built.source = RememberFile(built);
    return built;
  }

 private:
  void AddInputs(const onnx::GraphProto& graph) {
    absl::flat_hash_set<absl::string_view> stored;
    ForEachInitializer(graph, [&](const std::string& name, auto&) { stored.insert(name); });
    for (const onnx::ValueInfoProto& input : graph.input()) {
      if (stored.contains(input.name())) continue;
      const auto where = [&] { return "input " + Quoted(input.name()); };
      const std::optional<std::string> feature =
          UnsupportedAt(where, [&] { AddModelInput(input, draft_); });
      if (feature) Unsupported(where(), " has ", *feature, ", which is not supported");
    }
  }

  // Tensors are decoded once: calls share their constants, and copies their elements.
  const Tensor& Decode(const onnx::TensorProto& tensor) {
    if (!decoded_.contains(&tensor)) decoded_.emplace(&tensor, model_.Decode(tensor));
    return decoded_[&tensor];
  }

  const Tensor& Decode(const onnx::SparseTensorProto& sparse) {
    Tensor& dense = dense_[&sparse];
    if (!dense) dense = model_.Decode(sparse);
    return dense;
  }

  // Returns what is not supported in it, if anything.
  template <typename Proto>
  std::optional<std::string> TryToDecode(const std::string& name, const Proto& proto) {
    return UnsupportedAt([&] { return "initializer " + Quoted(name); }, [&] { Decode(proto); });
  }

  template <typename Proto>
  void AddInitializer(Value value, const std::string& name_in_file, const Proto& proto,
                      const Scope& scope) {
    constexpr bool kIsDense = std::is_same_v<Proto, onnx::TensorProto>;
    if constexpr (kIsDense) {
      if (AddNarrowInitializer(model_, proto, value, draft_)) return;
    }
    const std::string name = value.name();
    if (const std::optional<std::string> feature = TryToDecode(name, proto)) {
      return draft_.AddNode({"", UnsupportedOp("onnx", "Constant", feature), {}, {value.id}});
    }
    draft_.AddStored(value, LeafKind::kParameter, Decode(proto));
    if (scope.graph == nullptr) return;
    places_[name] = {scope.graph, name_in_file};
    if constexpr (kIsDense) initializers_[&proto] = name;
  }

  // Empties the model of the elements that `graph` holds, so it comes last.
  std::shared_ptr<const SourceFile> RememberFile(const Graph& graph) {
    const auto source = std::make_shared<OnnxSource>();
    absl::flat_hash_map<const onnx::GraphProto*, int> numbers;
    for (const onnx::GraphProto* each : AllGraphs(model_.proto()))
      numbers.emplace(each, numbers.size());
    for (const auto& [name, place] : places_)
      source->places[name] = {numbers.at(place.first), place.second};
    for (const Leaf& leaf : graph.leaves) {
      if (leaf.data) source->as_read[graph.NameOf(leaf.value)] = leaf.data;
    }
    const std::vector<onnx::TensorProto*> tensors = AllTensors(model_.proto());
    for (int number = 0; number < std::ssize(tensors); ++number) {
      onnx::TensorProto& tensor = *tensors[number];
      const auto leaf = initializers_.find(&tensor);
      if (leaf != initializers_.end() && source->as_read.erase(leaf->second) > 0) {
        ClearElements(tensor);
        continue;
      }
      if (!model_.LiesElsewhere(tensor)) continue;
      if (const auto data = decoded_.find(&tensor); data != decoded_.end()) {
        source->elements[number] = {BytesOf(data->second),
                                    std::make_shared<const Tensor>(data->second)};
      } else {
        source->unreadable.Update(
            Guarded([&] { source->elements[number] = *model_.BytesElsewhere(tensor); }));
      }
    }
    source->skeleton = model_.proto().SerializeAsString();
    return source;
  }

  void Spend(size_t bytes) { text_allowance_.Spend(bytes); }

  Value ValueIn(Scope& scope, const std::string& name) {
    if (scope.caller == nullptr || name.empty()) return draft_.Named(name);
    if (scope.around != nullptr && !scope.values.contains(name))
      return ValueIn(*scope.around, name);
    const auto [entry, added] = scope.values.try_emplace(name);
    if (added) entry->second = draft_.Fresh(scope.prefix + name);
    if (!added) Spend(entry->second.name().size());
    return entry->second;
  }

  void AddNode(const NodeProto& proto, Scope& scope) {
    OnnxNode node(draft_);
    for (const std::string& input : proto.input()) node.inputs.push_back(ValueIn(scope, input));
    for (const std::string& output : proto.output()) node.outputs.push_back(ValueIn(scope, output));
    while (!node.inputs.empty() && !node.inputs.back()) node.inputs.pop_back();
    while (!node.outputs.empty() && !node.outputs.back() && proto.op_type() != "Split") {
      node.outputs.pop_back();
    }
    if (node.outputs.empty()) return;  // Nothing can need it.
    if (!proto.name().empty()) node.name = scope.prefix + proto.name();
    for (const Value output : node.outputs) {
      if (node.name.empty()) node.name = output.name();
    }
    if (scope.caller != nullptr) Spend(proto.ByteSizeLong());
    if (proto.attribute_size() > kMaxAttributes) {
      Refuse("node ", Quoted(node.name), " has ", proto.attribute_size(),
             " attributes; the limit is ", kMaxAttributes);
    }
    // Inside a function or a subgraph, a node that says nothing has its caller's origin.
    const absl::Cleanup leave = [&, outer = draft_.origin] { draft_.origin = outer; };
    if (auto origin = origins_.Of(proto)) draft_.origin = std::move(origin);
    if (const LocalFunction* function = functions_.CalledBy(proto)) {
      return AddCall(*function, proto, node, scope);
    }

    const absl::string_view domain = DomainOf(proto.domain());
    if (domain.empty() && proto.op_type() == "Constant" && scope.graph != nullptr) {
      places_[node.outputs[0].name()] = {scope.graph, proto.output(0)};
      stored_values_.constant_nodes.insert(node.outputs[0].name());
    }
    if (proto.op_type() == "Identity" && proto.doc_string() == kStopsGradient) {
      node.op = "stop_gradient";
      return node.AddToGraph();
    }
    if (domain == kBlockedLayoutDomain) {
      node.op = UnsupportedOp(domain, proto.op_type(),
                              "a layout for one CPU; optimise with ORT_ENABLE_EXTENDED or less");
      return node.AddToGraph();
    }
    const OnnxRule* rule = OnnxRules().Find(domain, proto.op_type());
    if (rule == nullptr && !domain.empty()) return AddCustomNode(proto, scope, node);
    Translate(rule, domain.empty() ? "onnx" : domain, proto.op_type(), node, [&] {
      node.opset = scope.OpsetOf(domain);
      for (const AttributeProto& each : proto.attribute()) AddAttribute(each, scope, node);
      Prepare(domain, node);
    });
  }

  // A custom op may bind to the node, unless an attribute holds more than numbers or strings.
  void AddCustomNode(const NodeProto& proto, Scope& scope, OnnxNode& node) {
    node.op = UnsupportedOp(proto.domain(), proto.op_type(), std::nullopt);
    const auto where = [&] {
      return Describe({.name = node.name, .op = node.op, .origin = draft_.origin});
    };
    const std::optional<std::string> feature = UnsupportedAt(where, [&] {
      for (const AttributeProto& attribute : proto.attribute()) {
        AddAttribute(attribute, scope, node);
        if (!node.tensors.empty() || attribute.has_g() || attribute.has_tp()) {
          Unsupported("attribute ", attribute.name());
        }
      }
    });
    node.op = UnsupportedOp(proto.domain(), proto.op_type(), feature);
    node.AddToGraph();
  }

  void AddAttribute(const AttributeProto& attribute, Scope& scope, OnnxNode& node) {
    const std::string& name = attribute.name();
    const AttributeProto* value = scope.Resolve(attribute);
    if (value == nullptr) return;
    if (value != &attribute) Spend(value->ByteSizeLong());
    if (node.attrs.Find(name) != nullptr || node.tensors.contains(name) ||
        node.subgraphs.contains(name)) {
      Refuse("attribute ", Quoted(name), " is given twice");
    }
    switch (value->type()) {
      case AttributeProto::FLOAT:
        return node.attrs.Set(name, double{value->f()});
      case AttributeProto::INT:
        return node.attrs.Set(name, value->i());
      case AttributeProto::STRING:
        return node.attrs.Set(name, value->s());
      case AttributeProto::FLOATS:
        return node.attrs.Set(name,
                              std::vector<double>(value->floats().begin(), value->floats().end()));
      case AttributeProto::INTS:
        return node.attrs.Set(name, Ints(value->ints().begin(), value->ints().end()));
      case AttributeProto::STRINGS:
        return node.attrs.Set(
            name, std::vector<std::string>(value->strings().begin(), value->strings().end()));
      case AttributeProto::TENSOR:
      case AttributeProto::SPARSE_TENSOR: {
        Tensor tensor = value->has_t() ? Decode(value->t()) : Decode(value->sparse_tensor());
        node.tensors[name] = std::move(tensor);
        return;
      }
      case AttributeProto::TYPE_PROTO:
        return node.attrs.Set(name, value->tp().has_sequence_type() ? "sequence" : "tensor");
      case AttributeProto::GRAPH: {
        if (value != &attribute) Unsupported("a graph as a function's attribute");
        Subgraph& subgraph = node.subgraphs[name];
        for (const auto& input : value->g().input()) subgraph.input_names.push_back(input.name());
        subgraph.read = [this, value, &scope](const Values& inputs) {
          return AddSubgraph(value->g(), scope, inputs);
        };
        return;
      }
      default:
        Unsupported("attribute ", name);
    }
  }

  // Protobuf has bounded the depth of this recursion.
  Values AddSubgraph(const onnx::GraphProto& graph, Scope& around, const Values& inputs) {
    Scope inner = {.caller = &around,
                   .around = &around,
                   .graph = around.graph == nullptr ? nullptr : &graph,
                   .prefix = around.prefix};
    Spend(inner.prefix.size());
    for (int index = 0; index < graph.input_size(); ++index) {
      inner.values[graph.input(index).name()] = inputs[index];
    }
    const auto define = [&](const std::string& name) {
      return inner.values[name] =
                 name.empty() ? draft_.Named(name) : draft_.Fresh(inner.prefix + name);
    };
    ForEachInitializer(graph, [&](const std::string& name, const auto& proto) {
      if (inner.values.contains(name)) return;  // The default of an input, which is always given.
      AddInitializer(define(name), name, proto, inner);
      draft_.body_of.erase(inner.values[name].name());  // Weights belong to the main graph.
    });
    for (const NodeProto& node : graph.node()) {
      for (const std::string& output : node.output()) {
        if (!inner.values.contains(output)) define(output);
      }
      AddNode(node, inner);
    }
    Values outputs;
    for (const auto& output : graph.output()) {
      Require(!output.name().empty(), "an output of its subgraph has no name");
      outputs.push_back(ValueIn(inner, output.name()));
    }
    return outputs;
  }

  static void BindAttributes(const LocalFunction& function, const NodeProto& call, Scope& inner) {
    for (const std::string& name : function.proto->attribute()) inner.attributes[name] = nullptr;
    for (const AttributeProto& value : function.defaults) inner.attributes[value.name()] = &value;
    for (const AttributeProto& attribute : call.attribute()) {
      const auto declared = inner.attributes.find(attribute.name());
      if (declared == inner.attributes.end()) {
        Refuse("function ", Quoted(call.op_type()), " has no attribute ", Quoted(attribute.name()));
      }
      if (const AttributeProto* value = inner.caller->Resolve(attribute)) declared->second = value;
    }
  }

  // LocalFunctions has bounded the depth of this recursion.
  void AddCall(const LocalFunction& function, const NodeProto& proto, OnnxNode& call,
               const Scope& caller) {
    const onnx::FunctionProto& body = *function.proto;
    if (std::ssize(call.inputs) > body.input_size() ||
        std::ssize(call.outputs) > body.output_size()) {
      Refuse("node ", Quoted(call.name), " has ", call.inputs.size(), " inputs and ",
             call.outputs.size(), " outputs, but function ", Quoted(body.name()), " has ",
             body.input_size(), " and ", body.output_size());
    }
    Spend(call.name.size());
    Spend(sizeof(std::string) * (body.input_size() + body.attribute_size() +
                                 body.opset_import_size() + function.defaults.size()));
    Scope inner = {.caller = &caller, .prefix = call.name + "/"};
    inner.Import(body.opset_import());
    BindAttributes(function, proto, inner);
    for (int index = 0; index < body.input_size(); ++index) {
      inner.values[body.input(index)] = call.Has(index) ? call[index] : draft_.Named("");
    }
    for (int index = 0; index < std::ssize(call.outputs); ++index) {
      if (!call.outputs[index]) continue;
      // A function may return an input, or one value twice.
      const auto [entry, added] = inner.values.try_emplace(body.output(index), call.outputs[index]);
      if (!added) call.Define(index, entry->second);
    }
    for (const NodeProto& node : body.node()) AddNode(node, inner);
  }

  ParsedModel model_;
  LocalFunctions functions_;
  Allowance text_allowance_;  // For the names and attributes that calls and adapters write out.
  OnnxDraft draft_;
  NodeOrigins origins_{model_.proto()};
  DecodedTensors decoded_;
  absl::flat_hash_map<const onnx::SparseTensorProto*, Tensor> dense_;
  StoredValues stored_values_;
  // See OnnxSource::places.
  absl::flat_hash_map<std::string, std::pair<const onnx::GraphProto*, std::string>> places_;
  absl::flat_hash_map<const onnx::TensorProto*, std::string> initializers_;  // Their leaves' names.
};

}  // namespace
}  // namespace importers::onnx_format

// Protobuf has no signature, but writes fields in order: the IR version, which is a small number,
// and then the tag of another field of ModelProto.
bool LooksLikeOnnx(absl::string_view bytes) {
  constexpr absl::string_view kNextTags = "\x12\x1A\x22\x28\x32\x3A\x42";
  return bytes.size() >= 3 && bytes[0] == '\x08' && bytes[1] > 0 && bytes[1] < 64 &&
         kNextTags.find(bytes[2]) != absl::string_view::npos;
}

std::vector<std::string> SupportedOnnxOps() {
  return importers::onnx_format::OnnxRules().Names([](auto domain, auto& name, auto& /*rule*/) {
    return absl::StrCat(domain, domain.empty() ? "" : ".", name);
  });
}

Graph ReadOnnx(const InputFile& file, const std::string& folder) {
  return importers::onnx_format::Reader(file, folder).Read();
}

}  // namespace flatgrad

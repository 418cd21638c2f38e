#include "io/models/onnx/rules/control_flow.h"

#include "base/refusal.h"
#include "io/models/onnx/rules/sequences.h"

namespace flatgrad::importers::onnx_format {
namespace {

void Append(NameList& list, const NameList& more) {
  list.insert(list.end(), more.begin(), more.end());
}

void AddNode(OnnxNode& node, const char* op, NameList inputs, NameList outputs, Attrs attrs = {}) {
  OnnxNode{node.draft,        node.name,          node.opset,      op,
           std::move(inputs), std::move(outputs), std::move(attrs)}
      .AddToGraph();
}

std::string Fresh(OnnxNode& node, const char* role) {
  return node.draft.FreshName(absl::StrCat(node.outputs[0], ".", role));
}

// While this lives, the values that the draft names belong to a new body.
class OpenBody {
 public:
  OpenBody(OnnxNode& node, const char* attribute)
      : node_(node),
        body_{attribute, ++node.draft.flow.body_count},
        outer_(std::exchange(node.draft.flow.open_body, body_.number)) {}
  OpenBody(const OpenBody&) = delete;
  OpenBody& operator=(const OpenBody&) = delete;
  ~OpenBody() { node_.draft.flow.open_body = outer_; }

  std::string Input(const std::string& wanted, const Parts& like = {}) {
    std::string name = node_.draft.FreshName(wanted.empty() ? "unnamed" : wanted);
    for (const std::string& part : Listed(Declare(node_.draft, name, like))) {
      body_.inputs.push_back(node_.draft.builder.Input(part));
    }
    return name;
  }

  Body Giving(NameList outputs) {
    body_.outputs = std::move(outputs);
    return body_;
  }

 private:
  OnnxNode& node_;
  Body body_;
  const int outer_;
};

Subgraph TakeSubgraph(OnnxNode& node, const char* attribute, size_t input_count) {
  const auto found = node.subgraphs.find(attribute);
  if (found == node.subgraphs.end()) Refuse("attribute ", Quoted(attribute), " is missing");
  Require(found->second.input_names.size() == input_count, Quoted(attribute), " has ",
          found->second.input_names.size(), " inputs, but must have ", input_count);
  return node.subgraphs.extract(found).mapped();
}

// Gives the node a name for each of `count` outputs, of which at least `least` must be there.
void NameOutputs(OnnxNode& node, size_t count, size_t least = 0) {
  Require(count >= std::max(node.outputs.size(), least),
          "its subgraph has too few outputs: ", count, " for ",
          std::max(node.outputs.size(), least));
  node.outputs.resize(count);
  for (std::string& output : node.outputs) {
    if (output.empty()) output = node.draft.FreshName(node.name + ".unused");
  }
}

void AddControl(OnnxNode& node, const char* op, NameList operands, const NameList& outputs,
                std::vector<Body> bodies, Attrs attrs = {}) {
  if (!node.attrs.empty()) Unsupported("attribute " + node.attrs.begin()->name);
  const size_t operand_count = operands.size();
  for (const Body& body : bodies) Append(operands, body.outputs);
  AddNode(node, op, std::move(operands), outputs, std::move(attrs));
  node.draft.flow.controls.push_back({outputs.back(), operand_count, std::move(bodies)});
  node.op.clear();
}

std::string Scalar(OnnxNode& node, const std::string& value) {
  return node.Helper("reshape", {value}, {{"shape", Ints()}});
}

std::string True(OnnxNode& node) { return node.Constant("true", Tensor::Scalar(kBool, 1)); }

// A list attribute with an entry for each of `count` values, all 0 by default.
Ints TakeEach(OnnxNode& node, const char* attribute, size_t count) {
  const Ints values = node.Take(attribute, Ints(count, 0)).AsInts();
  Require(values.size() == count, "attribute ", Quoted(attribute), " has ", values.size(),
          " entries, but must have ", count);
  return values;
}

std::string Reversed(OnnxNode& node, const std::string& value, int64_t direction) {
  return direction == 0 ? value : node.Helper("reverse", {value}, {{"axes", 0}});
}

// Scan since opset 9, on `operands`. Returns its results.
NameList ScanOnce(OnnxNode& node, NameList operands, size_t scanned, const char* directions) {
  const Subgraph graph = TakeSubgraph(node, "body", operands.size());
  const size_t carried = operands.size() - scanned;
  const Ints input_axes = TakeEach(node, "scan_input_axes", scanned);
  const Ints input_directions = TakeEach(node, directions, scanned);
  for (size_t index = 0; index < scanned; ++index) {
    std::string& x = operands[carried + index];
    if (input_axes[index] != 0) x = node.Helper("move_axis", {x}, {{"from", input_axes[index]}});
    x = Reversed(node, x, input_directions[index]);
  }
  const Body body = [&] {
    OpenBody open(node, "body");
    open.Input("iteration");
    NameList inputs;
    for (const std::string& name : graph.input_names) inputs.push_back(open.Input(name));
    return open.Giving(graph.read(inputs));
  }();
  NameOutputs(node, body.outputs.size(), carried);
  const Ints axes = TakeEach(node, "scan_output_axes", body.outputs.size() - carried);
  const Ints output_directions = TakeEach(node, "scan_output_directions", axes.size());
  NameList results;
  for (const std::string& output : node.outputs) {
    results.push_back(node.draft.FreshName(output + ".scan"));
  }
  AddControl(node, "scan", operands, results, {body}, {{"scanned", static_cast<int64_t>(scanned)}});
  for (size_t index = 0; index < axes.size(); ++index) {
    std::string& y = results[carried + index];
    y = Reversed(node, y, output_directions[index]);
    if (axes[index] != 0) y = node.Helper("move_axis", {y}, {{"to", axes[index]}});
  }
  return results;
}

// In opset 8 every value has a batch axis first, so that is a scan around the scan.
void ScanBatches(OnnxNode& node, size_t scanned) {
  if (node.HasInput(0)) Unsupported("sequence_lens");
  const NameList operands(node.inputs.begin() + 1, node.inputs.end());
  const Body body = [&] {
    OpenBody open(node, "body");
    open.Input("sample");
    NameList rows;
    for (const std::string& operand : operands) rows.push_back(open.Input(operand + ".sample"));
    return open.Giving(ScanOnce(node, rows, scanned, "directions"));
  }();
  for (const std::string& output : node.outputs) {
    // ScanOnce has named the unused ones inside the body.
    const auto found = node.draft.flow.body_of.find(output);
    if (found != node.draft.flow.body_of.end() && found->second == body.number) {
      found->second = node.draft.flow.open_body;
    }
  }
  AddControl(node, "scan", operands, node.outputs, {body}, {{"scanned", std::ssize(operands)}});
}

}  // namespace

void If(OnnxNode& node) {
  Require(node.inputs.size() == 1, "it has ", node.inputs.size(), " inputs, and not one");
  const auto read = [&](const char* attribute, const char* ours) {
    const Subgraph graph = TakeSubgraph(node, attribute, 0);
    OpenBody open(node, ours);
    return open.Giving(graph.read({}));
  };
  Body then = read("then_branch", "then");
  Body otherwise = read("else_branch", "else");
  Require(then.outputs.size() == otherwise.outputs.size(), "its branches have ",
          then.outputs.size(), " and ", otherwise.outputs.size(), " outputs");
  NameOutputs(node, then.outputs.size());
  const NameList first = std::exchange(then.outputs, {});
  const NameList second = std::exchange(otherwise.outputs, {});
  NameList outputs;
  for (size_t index = 0; index < first.size(); ++index) {
    const Parts a = PartsOf(node.draft, first[index]);
    const Parts b = PartsOf(node.draft, second[index]);
    const Parts kind = {"", std::max(a.shapes, b.shapes), std::max(a.present, b.present)};
    Append(then.outputs, Listed(Widened(node, a, kind)));
    Append(otherwise.outputs, Listed(Widened(node, b, kind)));
    Append(outputs, Listed(Declare(node.draft, node.outputs[index], kind)));
  }
  AddControl(node, "if", node.inputs, outputs, {then, otherwise});
}

void Loop(OnnxNode& node) {
  node.inputs.resize(std::max<size_t>(node.inputs.size(), 2));
  const Subgraph graph = TakeSubgraph(node, "body", node.inputs.size());
  NameList operands = {node.inputs[0],
                       node.HasInput(1) ? Scalar(node, node.inputs[1]) : True(node)};
  std::vector<Parts> kinds;
  for (size_t index = 2; index < node.inputs.size(); ++index) {
    Append(operands, Listed(kinds.emplace_back(PartsOf(node.draft, node.inputs[index]))));
  }
  NameList results;  // Of the subgraph, after the condition.
  const Body body = [&] {
    OpenBody open(node, "body");
    NameList inputs;
    for (const std::string& name : graph.input_names) {
      inputs.push_back(open.Input(name, inputs.size() < 2 ? Parts() : kinds[inputs.size() - 2]));
    }
    results = graph.read(inputs);
    Require(results.size() > kinds.size(), "its body has ", results.size(),
            " outputs, but must give a condition and ", kinds.size(), " carried values");
    NameList outputs = {Scalar(node, results[0])};
    results.erase(results.begin());
    for (size_t index = 0; index < results.size(); ++index) {
      Append(outputs, Listed(Widened(node, PartsOf(node.draft, results[index]),
                                     index < kinds.size() ? kinds[index] : Parts())));
    }
    return open.Giving(outputs);
  }();
  NameOutputs(node, results.size());
  NameList outputs = {Fresh(node, "goes_on")};
  for (size_t index = 0; index < results.size(); ++index) {
    // The output has the kind of the body's result, which need not be optional any more.
    const Parts kind = PartsOf(node.draft, results[index]);
    Parts parts = Declare(node.draft, node.outputs[index], kind);
    if (index < kinds.size()) {
      if (parts.shapes.empty() && !kinds[index].shapes.empty())
        parts.shapes = Fresh(node, "shapes");
      if (parts.present.empty() && !kinds[index].present.empty()) {
        parts.present = Fresh(node, "present");
      }
    }
    Append(outputs, Listed(parts));
  }
  AddControl(node, "while", operands, outputs, {body});
}

void Scan(OnnxNode& node) {
  const bool batched = node.opset < 9;
  const int64_t scanned = node.TakeRequired("num_scan_inputs").AsInt();
  Require(scanned > 0 && scanned <= std::ssize(node.inputs) - (batched ? 1 : 0),
          "num_scan_inputs is ", scanned, ", but it has ", node.inputs.size(), " inputs");
  if (batched) return ScanBatches(node, scanned);
  const NameList results = ScanOnce(node, node.inputs, scanned, "scan_input_directions");
  for (size_t index = 0; index < results.size(); ++index) {
    AddNode(node, "identity", {results[index]}, {node.outputs[index]});
  }
}

// A counted loop that reads one item of each sequence, and appends one to each output.
void SequenceMap(OnnxNode& node) {
  const Subgraph graph = TakeSubgraph(node, "body", node.inputs.size());
  const Parts first = PartsOf(node.draft, node.HasInput(0) ? node.inputs[0] : "");
  if (first.shapes.empty()) Unsupported("an input that is no sequence");
  const Body body = [&] {
    OpenBody open(node, "body");
    const std::string counter = open.Input("position");
    NameList outputs = {open.Input("goes_on")};
    NameList inputs;
    for (const std::string& input : node.inputs) {
      const Parts parts = PartsOf(node.draft, input);
      inputs.push_back(parts.shapes.empty()
                           ? input
                           : node.Helper("read_list", {parts.value, parts.shapes, counter}));
    }
    for (const std::string& result : graph.read(inputs)) {
      const NameList longer = {Fresh(node, "items"), Fresh(node, "shapes")};
      AddNode(node, "insert_list", {open.Input("items"), open.Input("shapes"), result}, longer);
      Append(outputs, longer);
    }
    return open.Giving(outputs);
  }();
  NameOutputs(node, body.outputs.size() / 2);
  NameList operands = {node.Helper("size_list", {first.value, first.shapes}), True(node)};
  NameList outputs = {Fresh(node, "goes_on")};
  for (const std::string& output : node.outputs) {
    const Parts empty = EmptyList(node);
    Append(operands, Listed(empty));
    Append(outputs, Listed(Declare(node.draft, output, empty)));
  }
  AddControl(node, "while", operands, outputs, {body});
}

}  // namespace flatgrad::importers::onnx_format

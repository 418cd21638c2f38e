// The ops that hold subgraphs.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

// A new input of the open body, or one for each part of its kind.
Value AddInput(OnnxNode& node, Body& body, const std::string& wanted, Kind kind = {}) {
  const Value whole = node.draft.Fresh(wanted.empty() ? "unnamed" : wanted);
  for (const Value part : node.model.Declare(whole, kind).Listed()) {
    body.inputs.push_back(node.draft.AddInput(part));
  }
  return whole;
}

// Gives the node a value for each of `count` outputs, of which at least `least` must be there.
void NameOutputs(OnnxNode& node, size_t count, size_t least = 0) {
  Require(count >= std::max(node.outputs.size(), least),
          "its subgraph has too few outputs: ", count, " for ",
          std::max(node.outputs.size(), least));
  node.outputs.resize(count);
  for (Value& output : node.outputs) {
    if (!output) output = node.draft.Fresh(node.name + ".unused");
  }
}

// The parts of `whole` with all that `kind` has: a plain value is present, and an absent one an
// empty list.
Values Widened(OnnxNode& node, Value whole, Kind kind) {
  Parts parts = node.model.PartsOf(whole);
  if (!parts.shapes && kind.sequence) parts.shapes = node.EmptyList().shapes;
  if (!parts.present && kind.optional) parts.present = node.Flag(true, "present");
  if ((parts.shapes && !kind.sequence) || (parts.present && !kind.optional)) {
    Unsupported("a value that changes its kind");
  }
  return parts.Listed();
}

void If(OnnxNode& node) {
  Require(node.inputs.size() == 1, "it has ", node.inputs.size(), " inputs, and not one");
  const auto read = [&](const char* attribute, const char* ours) {
    const Subgraph graph = node.TakeSubgraph(attribute, 0);
    return node.draft.AddBody(ours, [&](Body& body) { body.outputs = graph.read({}); });
  };
  Body then = read("then_branch", "then");
  Body otherwise = read("else_branch", "else");
  const Values first = std::exchange(then.outputs, {});
  const Values second = std::exchange(otherwise.outputs, {});
  Require(first.size() == second.size(), "its branches have ", first.size(), " and ", second.size(),
          " outputs");
  NameOutputs(node, first.size());
  Values outputs;
  for (size_t index = 0; index < first.size(); ++index) {
    const Kind a = node.model.PartsOf(first[index]).kind();
    const Kind b = node.model.PartsOf(second[index]).kind();
    const Kind kind = {a.sequence || b.sequence, a.optional || b.optional};
    Append(then.outputs, Widened(node, first[index], kind));
    Append(otherwise.outputs, Widened(node, second[index], kind));
    Append(outputs, node.model.Declare(node.outputs[index], kind).Listed());
  }
  node.AddControl("if", node.inputs, outputs, {then, otherwise});
}

void Loop(OnnxNode& node) {
  node.inputs.resize(std::max<size_t>(node.inputs.size(), 2));
  const Subgraph graph = node.TakeSubgraph("body", node.inputs.size());
  Values operands = {node.inputs[0], node.Has(1) ? Reshape(node[1], {}) : node.Flag(true, "true")};
  std::vector<Kind> kinds;  // Of the carried values, and then of the other results.
  for (const Value input : ValueSpan(node.inputs).subspan(2)) {
    kinds.push_back(node.model.PartsOf(input).kind());
    Append(operands, node.model.PartsOf(input).Listed());
  }
  const size_t carried = kinds.size();
  Values results;  // Of the subgraph, after the condition.
  const Body loop = node.draft.AddBody("body", [&](Body& body) {
    Values inputs;
    for (const std::string& name : graph.input_names) {
      inputs.push_back(
          AddInput(node, body, name, inputs.size() < 2 ? Kind() : kinds[inputs.size() - 2]));
    }
    results = graph.read(inputs);
    Require(results.size() > carried, "its body has ", results.size(),
            " outputs, but must give a condition and ", carried, " carried values");
    body.outputs = {Reshape(results[0], {})};
    results.erase(results.begin());
    kinds.resize(results.size());
    for (size_t index = 0; index < results.size(); ++index) {
      Append(body.outputs, Widened(node, results[index], kinds[index]));
    }
  });
  NameOutputs(node, results.size());
  Values outputs = {node.Fresh("goes_on")};
  for (size_t index = 0; index < results.size(); ++index) {
    // The output has the kind of the body's result, which need not be optional any more.
    Parts parts =
        node.model.Declare(node.outputs[index], node.model.PartsOf(results[index]).kind());
    if (!parts.shapes && kinds[index].sequence) parts.shapes = node.Fresh("shapes");
    if (!parts.present && kinds[index].optional) parts.present = node.Fresh("present");
    Append(outputs, parts.Listed());
  }
  node.AddControl("while", operands, outputs, {loop});
}

// A list attribute with an entry for each of `count` values, all 0 by default.
Ints TakeEach(OnnxNode& node, const char* attribute, size_t count) {
  const Ints values = node.Take(attribute, Ints(count, 0)).AsInts();
  Require(values.size() == count, "attribute ", Quoted(attribute), " has ", values.size(),
          " entries, but must have ", count);
  return values;
}

Value Reversed(Value x, int64_t direction) {
  return direction == 0 ? x : Apply("reverse", {x}, {{"axes", 0}});
}

// Scan since opset 9, on `operands`. Returns its results.
Values ScanOnce(OnnxNode& node, Values operands, size_t scanned, const char* directions) {
  const Subgraph graph = node.TakeSubgraph("body", operands.size());
  const size_t carried = operands.size() - scanned;
  const Ints input_axes = TakeEach(node, "scan_input_axes", scanned);
  const Ints input_directions = TakeEach(node, directions, scanned);
  for (size_t index = 0; index < scanned; ++index) {
    Value& x = operands[carried + index];
    if (input_axes[index] != 0) x = Apply("move_axis", {x}, {{"from", input_axes[index]}});
    x = Reversed(x, input_directions[index]);
  }
  const Body step = node.draft.AddBody("body", [&](Body& body) {
    AddInput(node, body, "iteration");
    Values inputs;
    for (const std::string& name : graph.input_names) inputs.push_back(AddInput(node, body, name));
    body.outputs = graph.read(inputs);
  });
  NameOutputs(node, step.outputs.size(), carried);
  const Ints axes = TakeEach(node, "scan_output_axes", step.outputs.size() - carried);
  const Ints output_directions = TakeEach(node, "scan_output_directions", axes.size());
  Values results;
  for (const Value y : node.outputs) results.push_back(node.draft.Fresh(y.name() + ".scan"));
  node.AddControl("scan", operands, results, {step}, {{"scanned", static_cast<int64_t>(scanned)}});
  for (size_t index = 0; index < axes.size(); ++index) {
    Value& y = results[carried + index];
    y = Reversed(y, output_directions[index]);
    if (axes[index] != 0) y = Apply("move_axis", {y}, {{"to", axes[index]}});
  }
  return results;
}

// In opset 8 every value has a batch axis first, so that is a scan around the scan.
void ScanBatches(OnnxNode& node, size_t scanned) {
  if (node.Has(0)) Unsupported("sequence_lens");
  const Values operands(node.inputs.begin() + 1, node.inputs.end());
  const Body sample = node.draft.AddBody("body", [&](Body& body) {
    AddInput(node, body, "sample");
    Values rows;
    for (const Value x : operands) rows.push_back(AddInput(node, body, x.name() + ".sample"));
    body.outputs = ScanOnce(node, rows, scanned, "directions");
  });
  for (const Value output : node.outputs) {
    int& body = node.draft.body_of[output.name()];
    if (body == sample.number) body = node.draft.open_body;  // ScanOnce named an unused one.
  }
  node.AddControl("scan", operands, node.outputs, {sample}, {{"scanned", std::ssize(operands)}});
}

void Scan(OnnxNode& node) {
  const bool batched = node.opset < 9;
  const int64_t scanned = node.TakeRequired("num_scan_inputs").AsInt();
  Require(scanned > 0 && scanned <= std::ssize(node.inputs) - (batched ? 1 : 0),
          "num_scan_inputs is ", scanned, ", but it has ", node.inputs.size(), " inputs");
  if (batched) return ScanBatches(node, scanned);
  const Values results = ScanOnce(node, node.inputs, scanned, "scan_input_directions");
  for (size_t index = 0; index < results.size(); ++index) node.Define(index, results[index]);
}

// A counted loop that reads one item of each sequence, and appends one to each output.
void SequenceMap(OnnxNode& node) {
  const Subgraph graph = node.TakeSubgraph("body", node.inputs.size());
  const Parts first = node.model.PartsOf(node.Has(0) ? node[0] : Value());
  if (!first.shapes) Unsupported("an input that is no sequence");
  const Body loop = node.draft.AddBody("body", [&](Body& body) {
    const Value counter = AddInput(node, body, "position");
    body.outputs = {AddInput(node, body, "goes_on")};
    Values inputs;
    for (const Value input : node.inputs) {
      const Parts parts = node.model.PartsOf(input);
      inputs.push_back(parts.shapes ? Apply("read_list", {parts.value, parts.shapes, counter})
                                    : input);
    }
    for (const Value result : graph.read(inputs)) {
      const Values longer = {node.Fresh("items"), node.Fresh("shapes")};
      node.AddNode("insert_list",
                   {AddInput(node, body, "items"), AddInput(node, body, "shapes"), result}, longer);
      Append(body.outputs, longer);
    }
  });
  NameOutputs(node, loop.outputs.size() / 2);
  Values operands = {Apply("size_list", {first.value, first.shapes}), node.Flag(true, "true")};
  Values outputs = {node.Fresh("goes_on")};
  for (const Value output : node.outputs) {
    Append(operands, node.EmptyList().Listed());
    Append(outputs, node.model.Declare(output, {.sequence = true}).Listed());
  }
  node.AddControl("while", operands, outputs, {loop});
}

constexpr OnnxRule kRules[] = {
    {"If", "", If},
    {"Loop", "", Loop},
    {"Scan", "", Scan},
    {"SequenceMap", "", SequenceMap},
};

}  // namespace

RuleTable ControlFlowRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format

// The ops that hold subgraphs. A branch or a loop that assigns variables gives all of them back.
#include "io/models/tflite/rules/operation.h"

namespace flatgrad::importers::tflite {
namespace {

using Variables = std::map<std::string, Value>;

Values RealParts(const Slots& slots) {
  Values values;
  for (const Slot& slot : slots) {
    if (!slot.real || slot.imaginary) Unsupported("a result that is no real number");
    values.push_back(slot.real);
  }
  return values;
}

// The variables that a node's subgraphs may change.
class Changing {
 public:
  Changing(Operation& node, bool assigns)
      : node_(node),
        present_(node.subgraphs_of_file.variables),
        before_(assigns ? present_ : Variables()) {}

  Values Before() const { return ValuesIn(before_); }
  Values Present() const { return ValuesIn(present_); }
  void Set(ValueSpan values) const {
    const Value* next = values.end() - before_.size();
    for (const auto& [name, value] : before_) present_[name] = *next++;
  }
  // Appends new values for them to a node's results.
  void Renew(Values& results) const {
    for (size_t i = 0; i < before_.size(); ++i) results.push_back(node_.Fresh("variable"));
    Set(results);
  }

 private:
  Values ValuesIn(const Variables& variables) const {
    Values values;
    for (const auto& [name, value] : before_) values.push_back(variables.at(name));
    return values;
  }

  Operation& node_;
  Variables& present_;
  const Variables before_;
};

void If(Operation& node) {
  const auto& options = node.Options<schema::IfT>();
  Subgraphs& file = node.subgraphs_of_file;
  const Value condition = Reshape(node[0], {});
  const Slots operands(node.operands.begin() + 1, node.operands.end());
  const Changing variables(
      node, file.Assigns(options.then_subgraph) || file.Assigns(options.else_subgraph));
  const auto branch = [&](const char* attribute, int64_t subgraph) {
    variables.Set(variables.Before());
    return node.draft.AddBody(attribute, [&](Body& body) {
      body.outputs = RealParts(file.Call(subgraph, operands));
      Append(body.outputs, variables.Present());
    });
  };
  std::vector<Body> bodies = {branch("then", options.then_subgraph),
                              branch("else", options.else_subgraph)};
  Values results = node.outputs;
  results.resize(node.source.outputs.size());
  variables.Renew(results);
  Require(results.size() == bodies[0].outputs.size() && results.size() == bodies[1].outputs.size(),
          "its branches do not have as many outputs as it has");
  if (results.empty()) Unsupported("no results");
  node.AddControl("if", {condition}, results, std::move(bodies));
}

// What the body gives back as it came is not carried, so weights stay constants.
void While(Operation& node) {
  const auto& options = node.Options<schema::WhileT>();
  Subgraphs& file = node.subgraphs_of_file;
  const SubGraphT& step = node.file.Subgraph(options.body);
  const size_t count = node.operands.size();
  Require(step.inputs.size() == count && step.outputs.size() == count &&
              node.source.outputs.size() == count,
          "it and its body must have one output for each input");
  if (file.Assigns(options.cond)) Unsupported("a condition that assigns a variable");
  const Changing variables(node, file.Assigns(options.body));
  const auto is_carried = [&](size_t i) {
    return step.inputs[i] != step.outputs[i] && node.operands[i].variable.empty();
  };
  const auto carried_among = [&](const Slots& slots) {
    Slots carried;
    for (size_t i = 0; i < count; ++i) {
      if (is_carried(i)) carried.push_back(slots[i]);
    }
    return RealParts(carried);
  };
  Values operands = {Value()};  // No limit.
  Append(operands, carried_among(node.operands));
  Append(operands, variables.Before());
  const auto call = [&](Body& body, int64_t subgraph) {
    body.inputs.resize(operands.size());
    for (Value& input : body.inputs) input = node.draft.AddInput(node.Fresh("input"));
    Slots inputs = node.operands;
    const Value* next = body.inputs.data() + 1;
    for (size_t i = 0; i < count; ++i) {
      if (is_carried(i)) inputs[i].real = *next++;
    }
    variables.Set(body.inputs);
    return file.Call(subgraph, inputs);
  };
  const Body cond = node.draft.AddBody("cond", [&](Body& body) {
    const Values outputs = RealParts(call(body, options.cond));
    Require(outputs.size() == 1, "its condition has ", outputs.size(), " outputs, and not one");
    body.outputs = {Reshape(outputs[0], {})};
  });
  const Body loop = node.draft.AddBody("body", [&](Body& body) {
    const Slots outputs = call(body, options.body);
    for (size_t i = 0; i < count; ++i) {
      if (outputs[i].variable != node.operands[i].variable) Unsupported("a handle that changes");
    }
    body.outputs = carried_among(outputs);
    Append(body.outputs, variables.Present());
  });
  Values results;
  for (size_t i = 0; i < count; ++i) {
    if (is_carried(i)) results.push_back(node.outputs[i]);
  }
  variables.Renew(results);
  if (results.empty()) Unsupported("a loop that changes nothing");
  for (size_t i = 0; i < count; ++i) {
    if (!is_carried(i) && node.Has(i)) node.Define(i, node[i]);
  }
  node.AddControl("while", operands, results, {cond, loop});
}

Values Decomposed(Operation& node) {
  const schema::CompositeT* options = node.source.more_options.AsComposite();
  if (options == nullptr) Refuse("it names no subgraph");
  return RealParts(node.subgraphs_of_file.Call(options->subgraph, node.operands));
}

constexpr Rule<Operation> kRules[] = {
    {"IF", "", If},
    {"WHILE", "", While},
    {"STABLEHLO_COMPOSITE", Decomposed},
};

}  // namespace

Rules FlowRules() { return kRules; }

}  // namespace flatgrad::importers::tflite

#include "io/models/kit/foreign_node.h"

namespace flatgrad::importers {

Value ForeignNode::operator[](size_t input) const {
  Require(Has(input), "input ", input, " is missing");
  return inputs[input];
}

Values ForeignNode::Operands(std::optional<size_t> count) const {
  Values operands(count.value_or(inputs.size()));
  if (inputs.size() > operands.size()) Unsupported(inputs.size(), " inputs");
  for (size_t input = 0; input < operands.size(); ++input) operands[input] = (*this)[input];
  return operands;
}

std::optional<Attr> ForeignNode::Take(absl::string_view attr) {
  const Attr* found = attrs.Find(attr);
  if (found == nullptr) return std::nullopt;
  std::optional<Attr> value = *found;
  attrs.Erase(attr);
  return value;
}

Attr ForeignNode::Take(absl::string_view attr, Attr fallback) {
  return Take(attr).value_or(std::move(fallback));
}

Attr ForeignNode::TakeRequired(absl::string_view attr) {
  std::optional<Attr> value = Take(attr);
  if (!value) Refuse("attribute ", Quoted(attr), " is missing");
  return *std::move(value);
}

Tensor ForeignNode::TakeTensor(absl::string_view attr) {
  const auto found = tensors.find(attr);
  return found == tensors.end() ? Tensor() : tensors.extract(found).mapped();
}

Subgraph ForeignNode::TakeSubgraph(const char* attr, size_t input_count) {
  const auto found = subgraphs.find(attr);
  if (found == subgraphs.end()) Refuse("attribute ", Quoted(attr), " is missing");
  Require(found->second.input_names.size() == input_count, Quoted(attr), " has ",
          found->second.input_names.size(), " inputs, but must have ", input_count);
  return subgraphs.extract(found).mapped();
}

void ForeignNode::Rename(absl::string_view attr, absl::string_view ours) {
  if (std::optional<Attr> value = Take(attr)) attrs.Set(ours, *std::move(value));
}

void ForeignNode::Default(absl::string_view attr, Attr value) {
  if (attrs.Find(attr) == nullptr) attrs.Set(attr, std::move(value));
}

void ForeignNode::RequireNoAttributes() const {
  if (!attrs.empty()) Unsupported("attribute ", attrs.begin()->name);
}

void ForeignNode::Give(const Values& results) {
  if (results.size() == 1) {
    op = "identity";
    inputs = results;
    return;
  }
  RequireNoAttributes();
  if (outputs.size() > results.size()) Unsupported(outputs.size(), " outputs");
  for (size_t output = 0; output < outputs.size(); ++output) Define(output, results[output]);
  op.clear();
}

void ForeignNode::Define(size_t output, Value y) {
  if (output < outputs.size() && outputs[output]) AddNode("identity", {y}, {outputs[output]});
}

void ForeignNode::AddControl(const char* control, Values operands, const Values& results,
                             std::vector<Body> bodies, Attrs settings) {
  RequireNoAttributes();
  const size_t operand_count = operands.size();
  for (const Body& body : bodies) Append(operands, body.outputs);
  AddNode(control, operands, results, std::move(settings));
  draft.controls.push_back({results.back(), operand_count, std::move(bodies)});
  op.clear();
}

std::string ForeignNode::NameFor(absl::string_view role) const {
  return absl::StrCat(outputs[0].name(), ".", role.empty() ? "number" : role);
}

}  // namespace flatgrad::importers

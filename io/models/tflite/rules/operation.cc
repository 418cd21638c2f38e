#include "io/models/tflite/rules/operation.h"

namespace flatgrad::importers::tflite {

const ArrayT& Operation::Operand(size_t input) const {
  const ArrayT* tensor = OperandOf(subgraph, source, input);
  if (tensor == nullptr) Refuse("input ", input, " is missing");
  return *tensor;
}

const ArrayT& Operation::Result(size_t output) const {
  Require(output < source.outputs.size(), "output ", output, " is missing");
  return *subgraph.tensors[source.outputs[output]];
}

int64_t Operation::StatedSize(size_t input, int64_t axis) const {
  const Shape shape = DeclaredShape(Operand(input));
  if (axis < 0) axis += std::ssize(shape);
  return axis >= 0 && axis < std::ssize(shape) ? shape[axis] : kAnySize;
}

std::optional<Ints> Operation::StoredInts(size_t input) const {
  const ArrayT& tensor = Operand(input);
  const int64_t count = TypeOf(tensor).size();
  if (count == 0) return Ints();
  if (file.BytesOf(tensor).view.empty() || count > 2 * int64_t{kMaxRank}) return std::nullopt;
  const Tensor data = ElementsOf(tensor, file.BytesOf(tensor));
  Ints list;
  for (int64_t i = 0; i < count; ++i) list.push_back(data.IntAt(i));
  return list;
}

int64_t Operation::StoredInt(size_t input) const {
  const std::optional<Ints> list = StoredInts(input);
  if (!list) Unsupported("a computed input ", input);
  Require(list->size() == 1, "input ", input, " must be one number");
  return list->front();
}

Value Activated(Value x, schema::Activation activation) {
  switch (activation) {
    case schema::Activation::None:
      return x;
    case schema::Activation::Relu:
      return Apply("relu", {x});
    case schema::Activation::ClipToOne:
      return Clip(x, -1, 1);
    case schema::Activation::Relu6:
      return Clip(x, 0, 6);
    case schema::Activation::Tanh:
      return Apply("tanh", {x});
    case schema::Activation::SignBit:  // The reciprocal tells -0 from 0.
      return CastLike(Apply("minimum", {x, Apply("reciprocal", {x})}) < 0, x);
  }
  Unsupported("activation ", static_cast<int>(activation));
}

Value OnGrid(const char* op, Value x, const ArrayT& tensor, Value y) {
  if (RangeOf(tensor)[1] < INT8_MAX) Unsupported("computing in type ", EnumNameType(tensor.type));
  NodeWriter& writer = WriterOf(x);
  const Grid grid = GridOf(tensor);
  if (!y) y = writer.Fresh(op);
  writer.AddNode(
      op, {x, writer.Constant(grid.scale, "scale"), writer.Constant(grid.zero_point, "zero_point")},
      {y}, grid.axis ? Attrs{{"axis", *grid.axis}} : Attrs());
  return y;
}

Values Scan(Operation& node, const Values& carried, const Values& sequences,
            absl::FunctionRef<Values(const Values&, const Values&)> step) {
  Values operands = carried;
  Append(operands, sequences);
  const Body loop = node.draft.AddBody("body", [&](Body& body) {
    body.inputs.resize(1 + operands.size());
    for (Value& input : body.inputs) input = node.draft.AddInput(node.Fresh("input"));
    const auto slices = body.inputs.end() - std::ssize(sequences);
    body.outputs = step({body.inputs.begin() + 1, slices}, {slices, body.inputs.end()});
  });
  Values results(loop.outputs.size());
  for (Value& result : results) result = node.Fresh("scan");
  node.AddControl("scan", operands, results, {loop}, {{"scanned", std::ssize(sequences)}});
  return results;
}

}  // namespace flatgrad::importers::tflite

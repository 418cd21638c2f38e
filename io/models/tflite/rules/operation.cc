#include "io/models/tflite/rules/operation.h"

#include "base/one_of.h"

namespace flatgrad::importers::tflite {
namespace {

bool ShareAGrid(const ArrayT& a, const ArrayT& b) {
  if (!IsQuantized(a) || !IsQuantized(b)) return IsQuantized(a) == IsQuantized(b);
  const Grid first = GridOf(a);
  const Grid second = GridOf(b);
  return first.scale.Identical(second.scale) && first.zero_point.Identical(second.zero_point);
}

}  // namespace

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
  if (file.BytesOf(tensor).view.empty() || tensor.sparsity != nullptr ||
      count > 2 * int64_t{kMaxRank})
    return std::nullopt;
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

void KeepIntegers(absl::string_view name, Operation& node) {
  const bool has_several = IsOneOf(name, {"MAXIMUM", "MINIMUM", "SELECT", "SELECT_V2"});
  if (!has_several && !IsOneOf(name, {"AVERAGE_POOL_2D",
                                      "BATCH_TO_SPACE_ND",
                                      "BROADCAST_TO",
                                      "DEPTH_TO_SPACE",
                                      "EXPAND_DIMS",
                                      "GATHER",
                                      "GATHER_ND",
                                      "MAX_POOL_2D",
                                      "MIRROR_PAD",
                                      "PAD",
                                      "PADV2",
                                      "RESHAPE",
                                      "RESIZE_BILINEAR",
                                      "RESIZE_NEAREST_NEIGHBOR",
                                      "REVERSE_V2",
                                      "SLICE",
                                      "SPACE_TO_BATCH_ND",
                                      "SPACE_TO_DEPTH",
                                      "SPLIT",
                                      "SPLIT_V",
                                      "SQUEEZE",
                                      "STRIDED_SLICE",
                                      "TILE",
                                      "TRANSPOSE",
                                      "UNPACK"})) {
    return;
  }
  const ArrayT& result = node.Result();
  for (size_t output = 1; output < node.source.outputs.size(); ++output) {
    if (!ShareAGrid(node.Result(output), result)) Unsupported("results of several scales");
  }
  const size_t first = name == "SPLIT" ? 1 : 0;
  for (size_t input = first; input < (has_several ? node.inputs.size() : first + 1); ++input) {
    const ArrayT& operand = node.Operand(input);
    if (operand.type != result.type || ShareAGrid(operand, result)) continue;
    if (!IsQuantized(result)) {
      node.inputs[input] = OnGrid("quantize", node[input], operand);
    } else if (!IsQuantized(operand)) {
      node.inputs[input] = OnGrid("dequantize", node[input], result);
    } else if (const Grid from = GridOf(operand), to = GridOf(result); !from.axis && !to.axis) {
      // A formula, and no pair of casts, lets gradients pass.
      const double step = to.scale.DoubleAt(0);
      node.inputs[input] = node[input] * (step / from.scale.DoubleAt(0)) +
                           step * (from.zero_point.DoubleAt(0) - to.zero_point.DoubleAt(0));
    }
  }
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

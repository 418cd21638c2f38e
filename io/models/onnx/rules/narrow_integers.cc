#include "io/models/onnx/rules/narrow_integers.h"

#include "base/about.h"
#include "base/one_of.h"
#include "io/models/kit/packed_integers.h"
#include "io/models/onnx/file/parsed_model.h"

namespace flatgrad::importers::onnx_format {
namespace {

// Their numbers in TensorProto.DataType, which libonnx 1.12 lacks.
constexpr int64_t kUInt4 = 21;
constexpr int64_t kInt4 = 22;
constexpr int64_t kUInt2 = 25;
constexpr int64_t kInt2 = 26;

bool IsNarrow(int64_t type) {
  return type == kUInt4 || type == kInt4 || type == kUInt2 || type == kInt2;
}
int CountOfValues(int64_t type) { return 1 << BitsOf(type); }
int Lowest(int64_t type) { return type == kInt4 || type == kInt2 ? -CountOfValues(type) / 2 : 0; }
int Highest(int64_t type) { return Lowest(type) + CountOfValues(type) - 1; }

// 0 for a value that is not narrow.
int64_t NarrowTypeOf(const OnnxNode& node, size_t input) {
  if (!node.Has(input)) return 0;
  const auto found = node.model.narrow_types.find(node[input].id);
  return found == node.model.narrow_types.end() ? 0 : found->second;
}

}  // namespace

bool AddNarrowInitializer(ParsedModel& model, const onnx::TensorProto& tensor, Value value,
                          OnnxDraft& draft) {
  const int64_t type = tensor.data_type();
  if (!IsNarrow(type)) return false;
  const Tensor packed = Locating([&] { return "initializer " + Quoted(value.name()); },
                                 [&] { return model.DecodePacked(tensor); });
  // Under another name, so that writing the model back leaves the packed tensor as it is.
  const Value stored =
      draft.AddStored(draft.Fresh(value.name() + ".int8"), LeafKind::kConstant,
                      UnpackIntegers(BytesOf(packed), BitsOf(type), /*is_signed=*/Lowest(type) < 0,
                                     {kInt8, {tensor.dims().begin(), tensor.dims().end()}}));
  draft.AddNode({"", "identity", {stored.id}, {value.id}});
  draft.narrow_types[value.id] = type;
  return true;
}

void CheckNarrowInputs(const OnnxNode& node) {
  if (IsOneOf(node.op, {"quantize", "dequantize", "gather_blocks", "cast"})) return;
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (const int64_t type = NarrowTypeOf(node, input)) {
      Unsupported("integers of ", BitsOf(type), " bits");
    }
  }
}

void StateNarrowRange(OnnxNode& node) {
  if (const int64_t type = NarrowTypeOf(node, 0);
      type != 0 && node.attrs.Find("block_size") != nullptr) {
    node.attrs.Set("range", Ints{Lowest(type), Highest(type)});
  }
}

bool QuantizeToNarrow(OnnxNode& node) {
  const Attr* stated = node.attrs.Find("output_dtype");
  const int64_t type =
      stated != nullptr && stated->AsInt() != 0 ? stated->AsInt() : NarrowTypeOf(node, 2);
  if (!IsNarrow(type)) return false;
  node.Take("output_dtype");
  node.attrs.Set("dtype", kInt8);
  node.inputs = node.ApplyAll("quantize", node.inputs, std::move(node.attrs), 1);
  node.op = "clip";
  node.attrs = {{"min", Lowest(type)}, {"max", Highest(type)}};
  node.model.narrow_types[node.outputs[0].id] = type;
  return true;
}

}  // namespace flatgrad::importers::onnx_format

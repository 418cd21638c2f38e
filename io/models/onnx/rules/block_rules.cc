// ONNX Runtime's ops for weights that are quantised in blocks.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

void MatMulNBits(OnnxNode& node) {
  if (node.Take("weight_prepacked", 0).AsInt() != 0) Unsupported("weights packed for a GPU");
  // The other levels allow 16-bit floats, or ask for float32.
  if (node.Take("accuracy_level", 0).AsInt() == 4) node.attrs.Set("meets_bytes", true);
  node.Take("N");  // The codes have a line for each.
  node.attrs.Set("length", node.TakeRequired("K"));
  const Value weights =
      Apply("dequantize_blocks", {node[1], node[2], Maybe(node, 3), Maybe(node, 4)},
            std::exchange(node.attrs, {}));
  const Value product = Apply("matmul", {node[0], weights}, {{"transpose_b", true}});
  node.Give({PlusOptional(product, node, 5)});
}

Value MatMulBnb4(OnnxNode& node) {
  node.Take("training_mode");  // It only keeps ONNX Runtime from packing the weights.
  const int64_t type = node.TakeRequired("quant_type").AsInt();
  Require(type == 0 || type == 1, "quant_type is ", type, ", but must be 0 or 1");
  const Ints shape = {node.TakeRequired("N").AsInt(), node.TakeRequired("K").AsInt()};
  const Value weights = Apply("dequantize_nibbles", {node[1], node[2]},
                              {{"format", type == 0 ? "fp4" : "nf4"},
                               {"shape", shape},
                               {"block_size", node.TakeRequired("block_size")}});
  return MatMul(node[0], weights, false, node.Take("transB", 1).AsBool());
}

constexpr OnnxRule kRules[] = {
    {"GatherBlockQuantized", "gather_blocks"},
    {"MatMulBnb4", MatMulBnb4},
    {"MatMulNBits", "", MatMulNBits},
};

}  // namespace

RuleTable BlockRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format

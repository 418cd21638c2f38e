#include "io/models/tflite/file/layers.h"

#include "base/one_of.h"
#include "base/refusal.h"
#include "io/files/allowance.h"

namespace flatgrad::importers::tflite {
namespace {

// Places among an operator's operands. Without `x`, the bias states its own scale.
struct Product {
  int weights;
  int bias;
  int x = -1;
};

// Of one direction of an LSTM. A layer norm's scales come between a gate's product and its bias.
void AddGates(int first, bool has_norms, std::vector<Product>& products) {
  for (int gate = 0; gate < 4; ++gate) {
    products.push_back({has_norms ? 20 + gate : first + gate, first + 11 + gate});
  }
  products.push_back({first + 15, first + 16});
}

std::vector<Product> ProductsOf(const std::string& name, const OperatorT& op) {
  if (IsOneOf(name, {"CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "FULLY_CONNECTED"}))
    return {{1, 2, 0}};
  if (IsOneOf(name, {"TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"})) return {{1, 3, 2}};
  if (IsOneOf(name, {"RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"})) return {{1, 3}};
  if (name == "BIDIRECTIONAL_SEQUENCE_RNN") return {{1, 3}, {5, 7}};
  if (name == "SVDF") return {{2, 3}};
  if (name == "LSTM" && OptionsOf<schema::LstmT>(op).is_basic) return {{2, 3}};
  std::vector<Product> products;
  if (IsOneOf(name, {"LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"})) {
    AddGates(1, op.inputs.size() == 24 && op.inputs[21] >= 0, products);
  } else if (name == "BIDIRECTIONAL_SEQUENCE_LSTM") {
    for (const int first : {1, 18}) AddGates(first, /*has_norms=*/false, products);
  }
  return products;
}

bool HasScales(const ArrayT* tensor) {
  return tensor != nullptr && tensor->quantization != nullptr &&
         !tensor->quantization->scale.empty() && tensor->type != Type::Float32;
}

class Settler {
 public:
  explicit Settler(File& file)
      : file_(file), allowance_((1 << 20) + 16 * file.total_bytes, RefuseCopies) {}

  Layers Settle() && {
    for (const auto& subgraph : file_.model.subgraphs) {
      claimed_.clear();
      for (const auto& op : subgraph->operators) {
        const std::string name = file_.NameOf(*op);
        const std::vector<Product> products = ProductsOf(name, *op);
        if (!products.empty() || name == "EMBEDDING_LOOKUP") SettleSigns(*subgraph, *op);
        for (const Product& product : products) SettleBias(product, *subgraph, *op);
        if (!products.empty() || IsOneOf(name, {"BATCH_MATMUL", "DEQUANTIZE"})) continue;
        for (const int32_t input : op->inputs) {
          if (input >= 0) layers_.fixed_scales.insert(subgraph->tensors[input]->buffer);
        }
      }
    }
    return std::move(layers_);
  }

 private:
  static void RefuseCopies(uint64_t limit) {
    Refuse("the biases that its layers share take over the limit of ", limit, " bytes");
  }

  // The first files with dynamic-range weights call their signed bytes unsigned.
  void SettleSigns(const SubGraphT& subgraph, const OperatorT& op) const {
    if (op.outputs.empty() || subgraph.tensors[op.outputs[0]]->type != Type::Float32) return;
    for (size_t input = 1; input < op.inputs.size(); ++input) {
      ArrayT* weights = OperandOf(subgraph, op, input);
      if (HasScales(weights) && weights->type == Type::UInt8 &&
          !file_.BytesOf(*weights).view.empty() &&
          (weights->quantization->zero_point.empty() ||
           weights->quantization->zero_point[0] == 0)) {
        weights->type = Type::Int8;
      }
    }
  }

  void SettleBias(const Product& product, SubGraphT& subgraph, OperatorT& op) {
    ArrayT* weights = OperandOf(subgraph, op, product.weights);
    ArrayT* bias = OperandOf(subgraph, op, product.bias);
    if (weights == nullptr || bias == nullptr || file_.BytesOf(*bias).view.empty()) return;
    const SharedBytes bytes = file_.BytesOf(*bias);
    allowance_.Spend(bytes.view.size() + bias->name.size() + 4 * bias->shape.size());
    const ArrayT* x = product.x < 0 ? nullptr : OperandOf(subgraph, op, product.x);
    double factor = 0;
    if ((bias->type == Type::Int32 || bias->type == Type::Int64) && HasScales(weights)) {
      const float unit = weights->quantization->scale[0];
      if (HasScales(bias) && unit > 0) factor = double{bias->quantization->scale[0]} / unit;
      if (HasScales(x)) factor = x->quantization->scale[0];
    }
    constexpr size_t kElementBytes = 4;
    const bool is_filled =
        bytes.view.size() >= kElementBytes &&
        bytes.view.substr(kElementBytes) == bytes.view.substr(0, bytes.view.size() - kElementBytes);
    if (factor == 0 && !is_filled) return;

    // Layers that share their weights, as the signatures of one model do, share their bias too.
    const uint32_t original = claimed_.try_emplace(bias, bias->buffer).first->second;
    const void* owner = file_.BytesOf(*weights).view.empty() ? static_cast<const void*>(weights)
                                                             : file_.BytesOf(*weights).view.data();
    uint32_t& buffer = buffers_[std::tuple(original, owner, factor)];
    if (buffer == 0) buffer = file_.AddBuffer(bytes);
    if (bias->buffer != original && bias->buffer != buffer) {
      op.inputs[product.bias] = static_cast<int32_t>(subgraph.tensors.size());
      auto copy = std::make_unique<ArrayT>();
      std::tie(copy->shape, copy->type, copy->name) = std::tie(bias->shape, bias->type, bias->name);
      bias = subgraph.tensors.emplace_back(std::move(copy)).get();
    }
    bias->buffer = buffer;
    if (factor == 0) return;
    layers_.integer_biases[bias] = {weights, factor};
    allowance_.Spend(12 * weights->quantization->scale.size());
    FollowWeights(layers_.integer_biases[bias], *bias);
  }

  File& file_;
  Allowance allowance_;
  Layers layers_;
  absl::flat_hash_map<const ArrayT*, uint32_t> claimed_;  // The buffer that each bias had.
  absl::flat_hash_map<std::tuple<uint32_t, const void*, double>, uint32_t> buffers_;
};

}  // namespace

void FollowWeights(const Layers::Bias& layer, ArrayT& bias) {
  auto grid = std::make_unique<schema::QuantizationT>();
  for (const float scale : layer.weights->quantization->scale) {
    grid->scale.push_back(static_cast<float>(layer.factor * scale));
  }
  grid->zero_point.resize(grid->scale.size());
  grid->axis = std::max(static_cast<int>(bias.shape.size()) - 1, 0);
  bias.quantization = std::move(grid);
}

Layers SettleLayers(File& file) { return Settler(file).Settle(); }

}  // namespace flatgrad::importers::tflite

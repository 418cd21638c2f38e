// The ops that ONNX Runtime's quantiser writes, by results that are worked out from their formulas.
#include "base/joined.h"
#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad {
namespace {

using Tensors = std::vector<Tensor>;

Tensor Unsigned(const Shape& shape, const std::vector<double>& values) {
  return TensorOf(shape, values, kUInt8);
}
Tensors Coding(double scale, double zero, DType dtype = kUInt8) {
  return {TensorOf({}, {scale}), TensorOf({}, {zero}, dtype)};
}
Tensors Coded(const Tensor& bytes, double scale, double zero) {
  return Joined(Tensors{bytes}, Coding(scale, zero, bytes.dtype()));
}

OneNode Node(const char* op, std::initializer_list<Tensors> operands, Attrs attrs = {}) {
  OneNode node = {op, 1, {}, std::move(attrs), 1, "com.microsoft"};
  for (const Tensors& some : operands) node.inputs = Joined(node.inputs, some);
  return node;
}

// They stand for {-2, 0, 4, 20} and {1, 2, 3, 50}.
Tensors First() { return Coded(Unsigned({1, 1, 4}, {0, 1, 3, 11}), 2, 1); }
Tensors Second() { return Coded(Unsigned({1, 1, 4}, {2, 4, 6, 100}), 0.5, 0); }
Tensor Result(const std::vector<double>& values) {
  return Unsigned({1, 1, std::ssize(values)}, values);
}

TEST(QuantizedRules, WorkOnWhatTheBytesStandFor) {
  ExpectResults(Node("QLinearAdd", {First(), Second(), Coding(1, 10)}), {Result({9, 12, 17, 80})});
  ExpectResults(Node("QLinearMul", {First(), Second(), Coding(2, 10)}), {Result({9, 10, 16, 255})});
  ExpectResults(Node("QLinearSigmoid", {First(), Coding(0.01, 0)}), {Result({12, 50, 98, 100})});
  ExpectResults(Node("QLinearLeakyRelu", {First(), Coding(1, 5)}, {{"alpha", 0.5}}),
                {Result({4, 5, 9, 25})});
  ExpectResults(Node("QLinearGlobalAveragePool", {First(), Coding(0.5, 1)}, {{"channels_last", 0}}),
                {Result({12})});
  ExpectResults(Node("QLinearAveragePool", {First(), Coding(1, 1)}, {{"kernel_shape", Ints{2}}}),
                {Result({0, 3, 13})});
  ExpectResults(Node("QLinearConcat", {Coding(1, 2), First(), Second()}, {{"axis", 2}}),
                {Result({0, 2, 6, 22, 3, 4, 5, 52})});
  ExpectResults(
      Node("QLinearWhere", {{TensorOf({4}, {1, 0, 1, 0}, kBool)}, First(), Second(), Coding(1, 2)}),
      {Result({0, 4, 6, 52})});
}

TEST(QuantizedRules, RoundAndScaleAsTheStandardsOpsDo) {
  const Tensor integers = TensorOf({2}, {0, 503}, kUInt16);
  ExpectResults(Node("QuantizeLinear", {{TensorOf({2}, {-9, 1000})}, Coding(2, 3, kUInt16)}),
                {integers});
  ExpectResults(Node("DequantizeLinear", {Coded(integers, 2, 3)}), {TensorOf({2}, {-6, 1000})});
}

TEST(QuantizedRules, AResultWithNoZeroPointHasItsOperandsDType) {
  ExpectResults(
      Node("QLinearLeakyRelu", {Coded(TensorOf({2}, {-100, 4}, kInt8), 1, 0), {TensorOf({}, {1})}}),
      {TensorOf({2}, {-1, 4}, kInt8)});
}

TEST(QuantizedRules, ASoftmaxFollowsTheOpsetThatItNames) {
  for (const auto& [opset, share] : {std::pair(11, 64.0), std::pair(13, 128.0)}) {
    ExpectResults(Node("QLinearSoftmax",
                       {Coded(Unsigned({1, 2, 2}, {7, 7, 7, 7}), 1, 0), Coding(1.0 / 256, 0)},
                       {{"axis", 1}, {"opset", opset}}),
                  {Unsigned({1, 2, 2}, std::vector(4, share))});
  }
}

TEST(QuantizedRules, ProductsScaleTheirSums) {
  // Less their zero points, a b' is {2 * 1 + 4 * 2, 2 * -3 + 4 * 4} = {10, 10}.
  const Tensors a = Coded(Unsigned({1, 2}, {3, 5}), 2, 1);
  const Tensors b = {TensorOf({2, 2}, {1, 2, -2, 5}, kInt8), TensorOf({2}, {1, 0.25}),
                     TensorOf({2}, {0, 1}, kInt8)};
  const Tensors bias = {TensorOf({2}, {1, -2}, kInt32)};
  const Attrs attrs = {{"alpha", 3.0}, {"transB", 1}};
  ExpectResults(Node("QGemm", {a, b, bias}, attrs), {TensorOf({1, 2}, {66, 12})});
  ExpectResults(Node("QGemm", {a, b, bias, Coding(6, 100)}, attrs), {Unsigned({1, 2}, {111, 102})});
  const Tensor columns = TensorOf({2, 2}, {1, -2, 2, 5}, kInt8);
  const Tensor shifts = TensorOf({2}, {0.5, 1});
  ExpectResults(Node("MatMulIntegerToFloat", {{a[0], columns, a[1], b[1], a[2], b[2], shifts}}),
                {TensorOf({1, 2}, {20.5, 6})});
  // With a scale of 1, 0.4 rounds to 0.
  ExpectResults(
      Node("DynamicQuantizeMatMul", {{TensorOf({1, 2}, {0.4, 255}), columns, b[1], b[2], shifts}}),
      {TensorOf({1, 2}, {510.5, 256})});
}

TEST(QuantizedRules, AttentionIsThatOfItsDequantisedOperands) {
  const Tensor bias = TensorOf({3}, {0.5, 0, 1});
  const Tensor lengths = TensorOf({1}, {2}, kInt32);
  const Attrs attrs = {{"num_heads", 1}};
  const Tensors x = Coded(Unsigned({1, 3, 1}, {0, 3, 9}), 0.5, 2);
  const Tensors w = Coded(TensorOf({1, 3}, {2, -1, 5}, kInt8), 0.25, 1);
  ExpectResults(Node("QAttention", {{x[0], w[0], bias, x[1], w[1], lengths, x[2], w[2]}}, attrs),
                Node("Attention",
                     {{TensorOf({1, 3, 1}, {-1, 0.5, 3.5}), TensorOf({1, 3}, {0.25, -0.5, 1}), bias,
                       lengths}},
                     attrs)
                    .Run());
}

TEST(QuantizedRules, AnEmbeddingIsThatOfItsDequantisedTables) {
  const Tensors ids = {TensorOf({1, 2}, {1, 0}, kInt32), TensorOf({1, 2}, {0, 1}, kInt32)};
  const Tensors mask = {TensorOf({1, 2}, {1, 1}, kInt32)};
  Tensors bytes, floats, scales, zeros;
  for (int input = 0; input < 5; ++input) {
    const Shape shape = input < 3 ? Shape{2, 3} : Shape{3};
    bytes.push_back(testing::RandomTensor({kUInt8, shape}, input, 0, 20));
    std::vector<double> values = bytes.back().ToDoubles();
    for (double& value : values) value = (value - 2 * input) * (input + 1);
    floats.push_back(TensorOf(shape, values));
    scales.push_back(TensorOf({}, {input + 1.0}));
    zeros.push_back(Unsigned({}, {2.0 * input}));
  }
  ExpectResults(Node("QEmbedLayerNormalization", {ids, bytes, mask, scales, zeros}),
                Node("EmbedLayerNormalization", {ids, floats, mask}).Run());
}

TEST(QuantizedRules, AnLstmIsThatOfItsDequantisedWeights) {
  const Tensors rest = {Tensor::Zeros({kFloat32, {1, 8}}), TensorOf({1}, {2}, kInt32),
                        TensorOf({1, 1, 1}, {0.5}), TensorOf({1, 1, 1}, {-1}),
                        Tensor::Zeros({kFloat32, {1, 3}})};
  const Tensor x = TensorOf({2, 1, 1}, {1, -1});
  const Attrs attrs = {{"hidden_size", 1}};
  const OneNode plain = {"LSTM", 14,
                         Joined(Tensors{x, TensorOf({1, 4, 1}, {0.5, -1, 2, 1}),
                                        TensorOf({1, 4, 1}, {1, 0.5, -2, -1})},
                                rest),
                         attrs};
  ExpectResults(Node("DynamicQuantizeLSTM",
                     {{x, TensorOf({1, 1, 4}, {2, -1, 5, 3}, kInt8),
                       TensorOf({1, 1, 4}, {1, 1, -1, -1}, kInt8)},
                      rest,
                      {TensorOf({1}, {0.5}), TensorOf({1}, {1}, kInt8),
                       TensorOf({1, 4}, {1, 0.5, 2, 1}), Tensor::Zeros({kInt8, {1, 4}})}},
                     attrs),
                plain.Run());
}

}  // namespace
}  // namespace flatgrad

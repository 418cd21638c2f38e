#include "gmock/gmock.h"
#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad {
namespace {

// Two lines of 16 codes, of which the first three are (1, 2, 15) and (0, 8, 9).
Tensor Codes(const Shape& shape) {
  std::vector<double> bytes(16);
  bytes[0] = 0x21, bytes[1] = 0x0F, bytes[8] = 0x80, bytes[9] = 0x09;
  return TensorOf(shape, bytes, kUInt8);
}

// Rounding its input to bytes changes nothing.
OneNode MatMulNBits() {
  return {"MatMulNBits",
          1,
          {TensorOf({1, 3}, {1, 10, 127}), Codes({2, 1, 8}), TensorOf({2}, {1, 0.5})},
          {{"K", 3}, {"N", 2}, {"block_size", 16}, {"accuracy_level", 4}},
          1,
          "com.microsoft"};
}

TEST(BlockRules, MatMulNBitsTakesEachFormOfZeroPoints) {
  OneNode node = MatMulNBits();
  ExpectResults(node, {TensorOf({1, 2}, {822, 59.5})});
  node.inputs.push_back(TensorOf({2, 1}, {1, 0}, kUInt8));
  ExpectResults(node, {TensorOf({1, 2}, {1788, 611.5})});
  node.inputs.back() = TensorOf({2, 1}, {1, 0.5});
  ExpectResults(node, {TensorOf({1, 2}, {1788, 577})});
}

TEST(BlockRules, MatMulNBitsRefusesWeightsThatAreLaidOutForAGpu) {
  OneNode node = MatMulNBits();
  node.attrs.Set("weight_prepacked", 1);
  EXPECT_THAT(std::string(Guarded([&] { node.Run(); }).message()),
              ::testing::HasSubstr("for a GPU"));
}

TEST(BlockRules, GatherBlockQuantizedGivesFloats) {
  std::vector<double> row(16, -4);
  row[1] = 0, row[2] = 0.5;
  ExpectResults({"GatherBlockQuantized",
                 1,
                 {Codes({2, 8}), TensorOf({}, {1}, kInt64), TensorOf({2, 1}, {1, 0.5})},
                 {{"block_size", 16}},
                 1,
                 "com.microsoft"},
                {TensorOf({16}, row)});
}

}  // namespace
}  // namespace flatgrad

#include "gmock/gmock.h"
#include "tests/ops/families/plan_check.h"

namespace flatgrad::runtime {
namespace {

class WantedRows : public PlanCheck {
 protected:
  // A residual layer and a norm, as "h", with the samples' rows flattened between the two or not.
  void AddLayer(int64_t batch, bool flattened) {
    std::string x = Feed("x", Random({batch, 12, 20}));
    builder_.Constant("w", Random({20, 20}));
    builder_.Constant("bias", Random({20}));
    if (flattened) x = builder_.Apply("reshape", {x}, "flat", {{"shape", Ints{-1, 20}}});
    builder_.Apply("matmul", {x, "w"}, "product");
    builder_.Apply("tanh", {builder_.Apply("add", {"product", "bias"})}, "bent");
    builder_.Apply("reshape", {builder_.Apply("add", {"bent", x})}, "sum",
                   {{"shape", Ints{batch, 12, 20}}});
    builder_.Apply("layer_norm", {"sum", "bias", "bias"}, "h");
  }

  // A head on some positions of h.
  void AddHead(const std::string& name, int64_t start, int64_t end, int64_t step = 1) {
    const std::string some = builder_.Apply(
        "slice", {"h"}, name + ".rows",
        {{"starts", Ints{start}}, {"ends", Ints{end}}, {"axes", Ints{1}}, {"steps", Ints{step}}});
    builder_.Apply("matmul", {some, "w"}, name);
  }

  // Of the layer's product and the heads' together.
  double RowsMultiplied() const { return product_flops_ / (2 * 20 * 20); }
};

TEST_F(WantedRows, ALayerComputesOnlyThePositionsThatItsHeadsRead) {
  for (const int64_t batch : {1, 3}) {
    for (const bool flattened : {false, true}) {
      AddLayer(batch, flattened);
      AddHead("first", 0, 1);
      Check({"first"});
      EXPECT_EQ(RowsMultiplied(), batch * (1 + 1));

      AddLayer(batch, flattened);
      AddHead("last", 11, 12);
      AddHead("some", 7, 10, 2);
      Check({"last", "some", "last.rows"});
      EXPECT_EQ(RowsMultiplied(), batch * (5 + 1 + 2));
    }
  }
}

TEST_F(WantedRows, WhatAnotherReaderNeedsWholeIsComputedOnce) {
  AddLayer(3, false);
  AddHead("first", 0, 1);
  Check({"first", "bent"});
  EXPECT_EQ(RowsMultiplied(), 3 * (12 + 1));

  AddLayer(3, true);
  AddHead("first", 3, 1, -1);
  Check({"first"}, {"x"});
}

}  // namespace
}  // namespace flatgrad::runtime

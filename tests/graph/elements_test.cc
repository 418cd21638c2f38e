#include "graph/elements.h"

#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

using ::testing::ElementsAre;

Tensor Counting(DType dtype, const Shape& shape) {
  return Tensor::FromInts({dtype, shape}, Iota(ElementCount(shape)));
}

TEST(Permuted, PutsTheAxesInTheGivenOrder) {
  const Tensor turned = Permuted(Counting(kInt16, {2, 2, 3}), {2, 0, 1});
  EXPECT_THAT(turned.shape(), ElementsAre(3, 2, 2));
  EXPECT_THAT(turned.ToDoubles(), ElementsAre(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11));
  EXPECT_THAT(Permuted(Counting(kFloat32, {2, 0}), {1, 0}).shape(), ElementsAre(0, 2));
  EXPECT_THAT(Permuted(Tensor::Scalar(kFloat64, 7), {}).ToDoubles(), ElementsAre(7));
}

TEST(WithAxisMoved, KeepsTheLastAxesTogether) {
  const Tensor array = Counting(kFloat32, {2, 3, 2});
  const Tensor moved = WithAxisMoved(array, 1, 0);
  EXPECT_THAT(moved.shape(), ElementsAre(3, 2, 2));
  EXPECT_THAT(moved.ToDoubles(), ElementsAre(0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11));
  EXPECT_EQ(WithAxisMoved(array, 2, 2).data(), array.data());
  ExpectRefusal(Guarded([&] { WithAxisMoved(array, 0, 3); }), {"rank 3"});
}

}  // namespace
}  // namespace flatgrad

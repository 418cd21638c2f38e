#include "io/models/samediff/file/array_layout.h"

#include "tests/graph/helpers.h"

namespace flatgrad::importers::samediff {
namespace {

// Of bytes, which count from 0.
Tensor BytesLaidOut(const std::vector<int64_t>& record, int count) {
  std::string bytes;
  for (int index = 0; index < count; ++index) bytes.push_back(static_cast<char>(index));
  return ElementsOf(LayoutOf(record, 1, false), kInt8, SharedBytes::Own(std::move(bytes)));
}

TEST(SameDiffArrays, FollowTheirStridesAndNotTheirOrder) {
  EXPECT_THAT(BytesLaidOut({3, 2, 2, 2, 2, 1, 4, 0, 0, 'c'}, 8).ToDoubles(),
              ElementsAre(0, 4, 1, 5, 2, 6, 3, 7));
  EXPECT_THAT(BytesLaidOut({2, 1, 2, 77, 1, 0, 1, 'f'}, 2).ToDoubles(), ElementsAre(0, 1));
}

TEST(SameDiffArrays, MayNotReachPastTheirBytes) {
  for (const int64_t stride : {int64_t{3}, int64_t{-2}, int64_t{1} << 62}) {
    ExpectRefusal(Guarded([&] {
                    BytesLaidOut({2, 2, 2, 1, stride, 0, 0, 'c'}, 4);
                  }),
                  {"strides", "4 elements"});
  }
}

TEST(SameDiffArrays, HaveTwoRecordsForAScalar) {
  EXPECT_EQ(BytesLaidOut({0, 0, 1, 'c'}, 1).shape(), Shape{});
  EXPECT_EQ(BytesLaidOut({0, 0, 1, 0, 1, 'c'}, 1).shape(), Shape{});
  EXPECT_EQ(LayoutOf({0, 0, 1, 8, 1, 'c'}, 1, false).shape, Shape{0});
}

}  // namespace
}  // namespace flatgrad::importers::samediff

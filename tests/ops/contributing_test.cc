// The example in CONTRIBUTING.md.
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

TEST(Contributing, ShowsItsExampleOpAsTheSourceHasIt) {
  const std::string block = "```cpp\n" + ContentsOf("ops/families/log_space.cc") + "```\n";
  EXPECT_THAT(ContentsOf("CONTRIBUTING.md"), ::testing::HasSubstr(block));
}

}  // namespace
}  // namespace flatgrad

#include "io/arrays/weight_shards.h"

#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

TEST(WeightShards, AreFoundFromOneOfThemOrFromTheirIndex) {
  const ScratchFolder folder;
  const std::string first = folder.Write("m-00001-of-00002.safetensors", "");
  ExpectRefusal(Guarded([&] { WeightShards(first); }), {"m-00002-of-00002.safetensors", "missing"});
  const std::string second = folder.Write("m-00002-of-00002.safetensors", "");
  EXPECT_THAT(WeightShards(second), ElementsAre(first, second));
  const std::string index = folder.Write("m.safetensors.index.json", R"({"weight_map": {
      "a": "m-00002-of-00002.safetensors", "b": "m-00001-of-00002.safetensors", "c": "m-00001-of-00002.safetensors"}})");
  EXPECT_THAT(WeightShards(index), ElementsAre(first, second));
  const std::string whole = folder.Write("m.safetensors", "");
  EXPECT_THAT(WeightShards(whole), ElementsAre(whole));
}

}  // namespace
}  // namespace flatgrad

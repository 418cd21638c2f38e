#include "io/data/samples/shards.h"

#include <oneapi/tbb/task_arena.h>

#include <random>

#include "runtime/train/data/batch_reader.h"
#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ShardFiles = DataFiles;

// Samples `first`, `first` + 1, ..., each filled with its number.
Tensor Counting(DType dtype, int64_t first, int64_t count, Shape sample = {2}) {
  const int64_t width = ElementCount(sample);
  sample.insert(sample.begin(), count);
  Tensor array = Tensor::Uninitialized({dtype, sample});
  for (int64_t at = 0; at < array.size(); ++at)
    array.Set(at, first + at / width);  // NOLINT(*integer-division)
  return array;
}

Graph Classifier() {
  return Linear("2", 2, 9, R"({"name": "t", "dtype": "int64", "shape": [-1]})",
                "softmax_cross_entropy");
}

TEST_F(ShardFiles, FoldersGlobsAndListsJoinInNaturalOrder) {
  const std::string early = Save("all/x-2.npy", Counting(kFloat64, 0, 2));
  Save("all/x-3.npy", Counting(kFloat64, 2, 0));
  const std::string late = Save("all/x-10.npy", Counting(kFloat64, 2, 1));
  Save("all/t/0.npy", Counting(kUInt8, 0, 1, {}));
  Save("all/t/1.npy", Counting(kUInt8, 1, 2, {}));
  Write("all/README.txt", "strays are fine");
  const std::string labels = "t=" + folder_.Path("all/t");
  for (const std::vector<std::string>& texts :
       std::vector<std::vector<std::string>>{{folder_.Path("all")},
                                             {"x=" + folder_.Path("all/x-*.npy"), labels},
                                             {early, late, labels}}) {
    Graph graph = Classifier();
    const Dataset data = Open(graph, texts);
    EXPECT_THAT(All(data, "x"), ElementsAre(0, 0, 1, 1, 2, 2));
    EXPECT_THAT(All(data, "t"), ElementsAre(0, 1, 2));
    EXPECT_THAT(All(data.Subset({2, 0}), "x"), ElementsAre(2, 2, 0, 0));
  }
  Save("all/x-11.npy", Counting(kFloat64, 3, 1, {3}));
  ExpectRefusal(Opening(Classifier(), {folder_.Path("all")}),
                {"x-11.npy", "float64[1,3]", "float64[2,2]"});
}

TEST_F(ShardFiles, ArePairedByTheirNumbers) {
  const auto x = [&](int number, int64_t count = 1) {
    return "x=" +
           Save(absl::StrCat("v1/x-0", number, "-of-9.npy"), Counting(kFloat32, number, count));
  };
  const auto t = [&](int number, int64_t count = 1) {
    return "t=" + Save(absl::StrCat("v2/", number, "/t.npy"), Counting(kInt64, number, count, {}));
  };
  Graph graph = Classifier();
  const Dataset data = Open(graph, {x(2), x(0), x(1), t(0), t(1), t(2)});
  EXPECT_THAT(All(data, "x"), ElementsAre(0, 0, 1, 1, 2, 2));
  EXPECT_THAT(All(data, "t"), ElementsAre(0, 1, 2));
  ExpectRefusal(Opening(Classifier(), {x(1), x(2), t(0), t(1)}), {"0/t.npy", "no shard of \"x\""});
  ExpectRefusal(Opening(Classifier(), {x(0), x(1), x(2), t(0), t(1)}),
                {"x-02", "no shard of \"t\""});
  ExpectRefusal(Opening(Classifier(), {x(0, 2), x(1), t(0), t(1, 2)}), {"0/t.npy has 1", "has 2"});
}

TEST_F(ShardFiles, OverwritingOneChangesNoSample) {
  const std::string path = Save("x.npy", Counting(kFloat32, 0, 5000));
  const Shard shard{path, OpenArrays(InputFile::Open(path), [](auto) { return true; }).at("")};
  const auto small = JoinShards({shard, shard});
  const auto large = JoinShards({shard, shard}, /*resident_bytes=*/0);
  Write("x.npy", "cut");
  EXPECT_THAT(small->Take({4999}).ToDoubles(), ElementsAre(4999, 4999));
  ExpectRefusal(Guarded([&] { large->Take({4999}); }), {"x.npy", "changed while it was in use"});
}

TEST_F(ShardFiles, ReadingAheadFromFilesGivesTheRightSamples) {
  std::vector<Shard> shards;
  for (int64_t first = 0; first < 3000; first += 1000) {
    const std::string path = Save(absl::StrCat(first, ".npy"), Counting(kFloat32, first, 1000));
    shards.push_back({path, OpenArrays(InputFile::Open(path), [](auto) { return true; }).at("")});
  }
  const Graph graph = Linear("2", 2, 1);
  const Dataset data =
      Dataset::Of(graph, graph.outputs, {{"x", JoinShards(shards, /*resident_bytes=*/0)}}, nullptr,
                  SessionEvaluator());
  for (const int threads : {1, 2}) {
    tbb::task_arena(threads).execute([&] {
      BatchReader reader(data);
      std::mt19937 random(threads);
      std::vector<int64_t> next = {998, 999, 1000, 1001, 2999};
      for (int step = 0; step < 100; ++step) {
        const std::vector<int64_t> samples =
            std::exchange(next, std::vector<int64_t>(1 + random() % 9));
        for (int64_t& sample : next) sample = static_cast<int64_t>(random() % 3000);
        const Tensor batch =
            reader.Read(samples, step % 5 == 0 ? samples : next).at("x");  // Some hints are wrong.
        ASSERT_EQ(batch.shape()[0], samples.size());
        for (int64_t at = 0; at < batch.size(); ++at)
          ASSERT_EQ(batch.DoubleAt(at), samples[at / 2]);
      }
    });
  }
}

TEST_F(ShardFiles, ABadSampleIsRefusedOnlyWhenItsBatchIsRead) {
  const Graph graph = Classifier();
  const auto labels =
      JoinShards({{"t.npy", Tensor::FromDoubles({kFloat32, {2}}, {1, 0.5})}}, /*resident_bytes=*/0);
  const Dataset data =
      Dataset::Of(graph, graph.outputs, {{"x", SamplesOf(Counting(kFloat32, 0, 2))}, {"t", labels}},
                  nullptr, SessionEvaluator());
  BatchReader reader(data);
  EXPECT_EQ(reader.Read({0}, {1}).at("t").IntAt(0), 1);
  ExpectRefusal(Guarded([&] { reader.Read({1}); }), {"\"t\"", "0.5"});
}

}  // namespace
}  // namespace flatgrad::runtime

#include "io/data/inputs/assessment.h"
#include "absl/strings/str_join.h"

#include <cmath>
#include <random>

#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ::testing::Pair;

class Assessing : public DataFiles {
 protected:
  Assessment On(Graph graph, const std::string& text, const DataOptions& options = {}) {
    const SessionEvaluator evaluator;
    const TrainingData opened =
        OpenEvaluationData(graph, FindInputSources(graph, {Write("test.csv", text)}), {},
                           {options, evaluator, warnings_});
    return Assess(graph, opened.losses, opened.data, evaluator);
  }
};

// Its scores are its inputs.
Graph Echo(int batch) {
  Graph graph = Linear("3", 3, 3, "", "", batch);
  graph.FindLeaf(graph.Find("w"))->data =
      Tensor::FromDoubles({kFloat32, {3, 3}}, {1, 0, 0, 0, 1, 0, 0, 0, 1});
  return graph;
}

TEST_F(Assessing, EachSampleCountsOnceWhateverTheBatch) {
  std::mt19937 random(0);
  std::string text = "a,b,c,label\n";
  constexpr int kRows = 1030;
  double loss = 0;
  std::map<std::pair<int64_t, int64_t>, int64_t> confusion;
  for (int row = 0; row < kRows; ++row) {
    std::array<int, 3> scores = {0, 1, 3};
    std::ranges::shuffle(scores, random);
    const auto label = static_cast<int>(random() % 3);
    absl::StrAppend(&text, absl::StrJoin(scores, ","), ",", label, "\n");
    loss += (std::log(1 + std::exp(1) + std::exp(3)) - scores[label]) / kRows;
    ++confusion[{label, std::ranges::max_element(scores) - scores.begin()}];
  }
  for (const int batch : {-1, 1, 7, 2000}) {
    const Assessment found = On(Echo(batch), text);
    EXPECT_EQ(found.samples, kRows);
    EXPECT_NEAR(found.loss, loss, 1e-5) << batch;
    EXPECT_EQ(found.confusion, confusion) << batch;
    EXPECT_THAT(found.classes, ElementsAre("0", "1", "2"));
  }
}

TEST_F(Assessing, ClassesKeepTheirOutputsThoughTheDataLacksSome) {
  EXPECT_THAT(On(Echo(-1), "a,b,c,label\n0,0,1,2\n1,0,0,2\n").confusion,
              ElementsAre(Pair(Pair(2, 0), 1), Pair(Pair(2, 2), 1)));
  ExpectRefusal(Guarded([&] { On(Echo(-1), "a,b,c,label\n0,0,1,cat\n1,0,0,dog\n"); }),
                {"3 classes", "\"cat\""});
  Graph trained = Echo(-1);
  Open(trained, {Write("d.csv", "a,b,c,k\n1,0,0,ant\n0,1,0,cat\n0,0,1,dog\n")},
       {.scaling = "none"});
  const Assessment found = On(trained, "k,a,b,c\ndog,0,1,0\n");
  EXPECT_THAT(found.confusion, ElementsAre(Pair(Pair(2, 1), 1)));
  EXPECT_THAT(found.classes, ElementsAre("ant", "cat", "dog"));
  EXPECT_THAT(On(trained, "k,a,b,c,truth\ndog,0,1,0,ant\n", {.targets = {"truth"}}).confusion,
              ElementsAre(Pair(Pair(0, 1), 1)));
}

TEST_F(Assessing, ErrorsAreInTheLabelsOwnUnits) {
  for (const int batch : {-1, 2}) {
    Graph graph = Linear("1", 1, 1, "", "", batch);
    Open(graph, {Write("d.csv", "size,price\n1,1000\n3,5000\n")});
    SetWeights(graph, {1});  // 2000 * size - 1000.
    const Assessment found = On(graph, "size,price\n1,1300\n2,3000\n4,6400\n5,\n");
    ASSERT_EQ(found.errors.size(), 1);
    const RegressionErrors& errors = found.errors[0];
    EXPECT_EQ(errors.target, "price");
    EXPECT_NEAR(errors.mean_absolute, 300, 1e-2);
    EXPECT_NEAR(errors.root_mean_squared, std::sqrt(150'000), 1e-2);
    EXPECT_NEAR(errors.largest, 600, 1e-2);
    EXPECT_NEAR(errors.explained, 1 - 450'000 / 13'486'666.7, 1e-6);
    EXPECT_NEAR(found.loss, 150'000.0 / 2000 / 2000, 1e-6);
  }
}

TEST_F(Assessing, ASumAndAMeanOverSomeLabelsAreThoseOfAllTheData) {
  constexpr int kRows = 1500;
  Ints labels(kRows, -1);
  labels[0] = labels[1] = 0;
  labels.back() = 1;
  Tensor scores = Tensor::Zeros({kFloat32, {kRows, 2}});
  scores.Set(2 * kRows - 2, 5);
  const double total = 2 * std::log(2) + std::log(1 + std::exp(5));
  for (const auto& [reduction, loss] : {std::pair("sum", total), std::pair("mean", total / 3)}) {
    const Graph graph = ReadFgJson(absl::StrCat(
        R"({"inputs": [{"name": "x", "dtype": "float32", "shape": [-1, 2]},
                       {"name": "t", "dtype": "int64", "shape": [-1]}],
            "nodes": [{"op": "softmax_cross_entropy", "inputs": ["x", "t"], "outputs": ["loss"],
                       "attrs": {"ignore_index": -1, "reduction": ")",
        reduction, R"("}}], "outputs": ["loss"]})"));
    const Dataset data(graph, graph.outputs,
                       {{"x", scores}, {"t", Tensor::FromInts({kInt64, {kRows}}, labels)}}, nullptr,
                       SessionEvaluator());
    const Assessment found = Assess(graph, graph.outputs, data, SessionEvaluator());
    EXPECT_NEAR(found.loss, loss, 1e-5) << reduction;
    EXPECT_THAT(found.confusion, ElementsAre(Pair(Pair(0, 0), 2), Pair(Pair(1, 0), 1)));
  }
}

}  // namespace
}  // namespace flatgrad::runtime

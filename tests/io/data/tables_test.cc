#include <cmath>

#include "io/models/signature/signature_text.h"
#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;
using Tables = DataFiles;

// a has mean 2 and deviation 1, and b mean 20 and deviation 10.
constexpr char kPets[] = "a,b,pet\n1,30,dog\n3,10,cat\n1,10,dog\n3,30,cat\n";
constexpr char kClassLabels[] = R"({"name": "t", "dtype": "int64", "shape": [-1]})";

TEST_F(Tables, ValidationAndRunningGetTheTrainingDatasScalingAndClasses) {
  Graph graph = Linear("2", 2, 2);
  const Dataset data = Open(graph, {Write("pets.csv", kPets)});
  EXPECT_THAT(All(data, "x"), ElementsAre(-1, 1, 1, -1, -1, -1, 1, 1));
  EXPECT_THAT(All(data, "labels"), ElementsAre(1, 0, 1, 0));
  const Dataset held_out = Validation(graph, Write("more.csv", "Pet;note;B;A\ndog;hm;0;4,5\n"));
  EXPECT_THAT(All(held_out, "x"), ElementsAre(2.5, -2));
  EXPECT_THAT(All(held_out, "labels"), ElementsAre(1));
  ExpectRefusal(Guarded([&] { Validation(graph, Write("new.csv", "a,b,pet\n1,2,cats\n")); }),
                {"new.csv", "row 2, column 3", "Did you mean \"cat\""});

  SetWeights(graph, {1, -1, 0, 0});
  for (const char* text :
       {"b,a\n0,3\n0,0\n", "3,0\n0,0\n", "3,0,cat\n0,0,cat\n", "a,b,pet\n3,0,\n0,0,?\n"}) {
    const std::vector<Answer> answers = Run(graph, Write("new.csv", text)).answers;
    ASSERT_EQ(answers.size(), 2) << text;
    EXPECT_EQ(answers[0].label, "cat");
    EXPECT_EQ(answers[1].label, "dog");
    EXPECT_DOUBLE_EQ(answers[1].probability, 1 / (1 + std::exp(-4)));
  }
  ExpectRefusal(Guarded([&] { Run(graph, Write("new.csv", "a,c\n1,2\n")); }), {"no column \"b\""});
}

TEST_F(Tables, HeldOutRowsHaveNoSayInTheScaling) {
  for (const bool shuffle : {false, true}) {
    const ValidationSplit split{0.5, shuffle, /*seed=*/3};
    std::string texts[] = {"a,y\n", "a,y\n"};
    std::vector<double> scaled;
    int kept = 0;
    for (const bool held_out : split.HeldOut(8)) {
      const int a = held_out ? 1002 : kept++ % 2 * 2 + 1;  // Mean 2 and deviation 1, if kept.
      absl::StrAppend(&texts[scaled.size() / 4], a, ",", 10 * a, "\n");
      scaled.push_back(a - 2);
    }
    Graph graph = Linear("1", 1, 1);
    const Dataset data =
        Open(graph, {Write("1.csv", texts[0]), Write("2.csv", texts[1])}, {.split = split});
    EXPECT_THAT(All(data, "x"), ::testing::Pointwise(::testing::DoubleNear(1e-4), scaled));
    EXPECT_THAT(All(data, "labels"), ::testing::Pointwise(::testing::DoubleNear(1e-4), scaled));
  }
}

TEST_F(Tables, NumbersAreAnsweredInTheirOwnUnits) {
  const std::string path = Write("prices.csv", "size,price\n1,1000\n3,5000\n");
  for (Graph graph : {Linear("1", 1, 1),
                      Linear("1", 1, 1, R"({"name": "t", "dtype": "float32", "shape": [-1, 1]})",
                             "mean_squared_error")}) {
    EXPECT_THAT(All(Open(graph, {path}), graph.Find("t") == kNoValue ? "labels" : "t"),
                ElementsAre(-1, 1));
    SetWeights(graph, {1});
    EXPECT_THAT(Run(graph, Write("new.csv", "size\n4\n")).answers.at(0).numbers, ElementsAre(7000));
  }
}

TEST_F(Tables, TheLossAndTheHeadFollowTheLabels) {
  const std::string pets = Write("pets.csv", kPets);
  Graph wide = Linear("2", 2, 7);
  Open(wide, {pets});
  EXPECT_THAT(summary_, HasSubstr("2 classes in place of 7"));
  EXPECT_EQ(Run(wide, pets).values.at("y").shape(), Shape({4, 2}));

  Graph lone = Linear("2", 2, 1);
  Open(lone, {pets});
  EXPECT_THAT(summary_, HasSubstr("binary-cross-entropy"));
  SetWeights(lone, {-1, 0});
  EXPECT_EQ(Run(lone, pets).answers.at(0).label, "dog");

  Graph two = Linear("1", 1, 2);
  EXPECT_THAT(All(Open(two, {Write("two.csv", "a,u,v\n0,0.5,7\n1,1.5,3\n")}), "labels"),
              ElementsAre(-1, 1, 1, -1));
}

TEST_F(Tables, AModelsOwnLossKeepsItsClassNumbersAndNeedsNoLabelsToRun) {
  Graph graph = Linear("1", 1, 3, kClassLabels, "softmax_cross_entropy");
  EXPECT_THAT(All(Open(graph, {Write("gap.csv", "label,a\n2.0,1\n0,2\n")}), "t"),
              ElementsAre(2, 0));
  EXPECT_EQ(Run(graph, Write("new.csv", "a\n5\n")).answers.size(), 1);
  EXPECT_EQ(Run(graph, folder_.Path("gap.csv"), {"loss"}).values.at("loss").rank(), 0);

  graph = Linear("1", 1, 3, kClassLabels, "softmax_cross_entropy");
  ExpectRefusal(Opening(graph, {Write("four.csv", "a,k\n1,w\n2,x\n3,y\n4,z\n")}),
                {"3 classes", "has 4", "--new-head"});
  ExpectRefusal(Opening(graph, {Write("half.csv", "a,k\n1,1\n2,0.5\n")}),
                {"row 3", "no class", "--target"});
  EXPECT_THAT(All(Open(graph, {Write("ten.csv", "a,k\n1,10\n2,9\n3,1\n")}), "t"),
              ElementsAre(2, 1, 0));

  graph = Linear("2", 2, 2, R"({"name": "t", "dtype": "float32", "shape": [-1, 2]})",
                 "mean_squared_error");
  EXPECT_THAT(All(Open(graph, {Write("pets.csv", kPets)}), "t"),
              ElementsAre(0, 1, 1, 0, 0, 1, 1, 0));
}

TEST_F(Tables, WordsBecomeZerosAndOnesAndIdsAreLeftOut) {
  const std::string path = Write("cars.csv",
                                 "Id,name,paint,used,empty,k\n1,p,red,no,,a\n2,q,blue,yes,,b\n3,r,"
                                 "green,no,,a\n4,s,red,no,,b\n");
  Graph graph = Linear("4", 4, 2);
  EXPECT_THAT(All(Open(graph, {path}), "x"),
              ElementsAre(0, 0, 1, 0, 1, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1, 0));
  ExpectRefusal(Opening(Linear("1", 1, 2), {path}), {"cars.csv", "\"paint\"", "--ignore"});
  graph = Linear("1", 1, 2);
  EXPECT_THAT(All(Open(graph, {path}, {.targets = {"USED"}, .ignored = {"3"}}), "x"),
              ElementsAre(0, 1, 0, 1));
}

TEST_F(Tables, RemarksAndOtherSpellingsChangeNothing) {
  Graph graph = Linear("1", 1, 2);
  const Dataset data = Open(
      graph,
      {Write("typed.csv",
             "a,k,seen,note\n1,Wolf,yes\n2,bear,yes,hm\n3,wolf,yes\n4,wolf,yes\n5,bear.,yes\n")});
  EXPECT_THAT(All(data, "labels"), ElementsAre(1, 0, 1, 1, 0));
  EXPECT_THAT(summary_, HasSubstr("(\"bear\" and \"wolf\")"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("\"Wolf\"")));
  graph = Linear("1", 1, 2);
  EXPECT_THAT(All(Open(graph, {Write("letters.csv", "a,k\n1,a\n2,A\n")}), "labels"),
              ElementsAre(1, 0));
}

TEST_F(Tables, MeasurementsAndDatesAreNotTakenForCategories) {
  ExpectRefusal(
      Opening(Linear("1", 1, 2), {Write("units.csv", "mass,k\n1.5 kg,a\n2 kg,b\n2 kg,a\n")}),
      {"\"mass\"", "unit"});
  std::string days = "day,k\n";
  for (int day = 1; day < 20; ++day) absl::StrAppend(&days, "2024-01-", day, ",", day % 2, "\n");
  ExpectRefusal(Opening(Linear("1", 1, 2), {Write("days.csv", days)}), {"\"day\"", "19 different"});
}

TEST_F(Tables, ColumnsThatPandasNumberedKeepTheirNames) {
  Graph graph = Linear("3", 3, 2);
  Open(graph, {Write("frame.csv", ",0,1,2,k\n0,5,6,7,a\n1,8,9,9,b\n")}, {.scaling = "none"});
  EXPECT_THAT(Run(graph, Write("new.csv", "0,1,2\n4,3,2\n"), {"x"}).values.at("x").ToDoubles(),
              ElementsAre(4, 3, 2));
}

TEST_F(Tables, SeveralFilesAreOneTableOrOneForEachInput) {
  Graph graph = Linear("2", 2, 2);
  Write("part-10.csv", "pet,b,a\ncat,10,3\ncat,30,3\n");
  Write("part-2.csv", "a,b,pet\n1,30,dog\n1,10,dog\n");
  EXPECT_THAT(All(Open(graph, {folder_.Path("part-*.csv")}), "x"),
              ElementsAre(-1, 1, -1, -1, 1, -1, 1, 1));
  graph = Linear("2", 2, 2, kClassLabels, "softmax_cross_entropy");
  const Dataset data =
      Open(graph, {"x=" + Write("f.csv", "1,2\n3,4\n"), "t=" + Write("l.csv", "k\nb\na\n")},
           {.scaling = "none"});
  EXPECT_THAT(All(data, "x"), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(All(data, "t"), ElementsAre(1, 0));
}

TEST_F(Tables, TrainingFurtherKeepsTheStoredPreparation) {
  Graph graph = Linear("1", 1, 3);
  Open(graph, {Write("first.csv", "a,k\n1,x\n3,y\n1,z\n3,z\n")});
  const Dataset more = Open(graph, {Write("second.csv", "k,a\nz,10\ny,20\n")});
  EXPECT_THAT(All(more, "x"), ElementsAre(8, 18));
  EXPECT_THAT(All(more, "labels"), ElementsAre(2, 1));
}

TEST_F(Tables, AFixedBatchRunsAnyNumberOfRows) {
  Graph graph = Linear("2", 2, 1, "", "", /*batch=*/2);
  SetWeights(graph, {1, 10});
  EXPECT_THAT(Run(graph, Write("raw.csv", "1,2\n3,4\n5,6\n")).values.at("y").ToDoubles(),
              ElementsAre(21, 43, 65));
}

TEST_F(Tables, ADamagedPreparationIsRefused) {
  Graph graph = Linear("2", 2, 2);
  const std::string path = Write("pets.csv", kPets);
  Open(graph, {path});
  graph.metadata = MetadataToSave(graph);
  const auto reading = [&] {
    Graph copy = graph;
    return Guarded([&] { TakeSignatureFromMetadata(copy); });
  };
  std::string& stored = graph.metadata.at("onnx.flatgrad.data");
  stored.replace(stored.find("[2]"), 3, "[1]");
  ExpectRefusal(reading(), {"damaged", "shape"});
  stored.pop_back();
  ExpectRefusal(reading(), {"damaged"});
}

}  // namespace
}  // namespace flatgrad::runtime

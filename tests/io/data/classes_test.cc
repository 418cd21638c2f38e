// No class or column changes its meaning in silence.
#include "graph/metadata.h"
#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;

class Meanings : public DataFiles {
 protected:
  // A column "a" that counts in twos, and a column "k" with `labels` again and again.
  std::string Labelled(const std::vector<std::string>& labels, int times,
                       const std::string& more = "") {
    std::string text = "a,k\n";
    for (size_t row = 0; row < times * labels.size(); ++row) {
      absl::StrAppend(&text, 2 * row, ",", labels[row % labels.size()], "\n");
    }
    return Write("labelled.csv", text + more);
  }
  static std::vector<std::string> ClassesOf(const Graph& graph) {
    return graph.signature().preparation.targets()[0].words;
  }
  std::vector<std::string> Learnt(int outputs, const std::string& path) {
    Graph graph = Linear("1", 1, outputs);
    Open(graph, {path});
    return ClassesOf(graph);
  }
};

TEST_F(Meanings, AStrayLabelDoesNotReplaceTheLastLayer) {
  ExpectRefusal(Opening(Linear("1", 1, 2), {Labelled({"cat", "dog"}, 5, "7,dgo\n")}),
                {"\"dgo\"", "row 12", "--new-head 3"});
  ExpectRefusal(Opening(Linear("1", 1, 2), {Labelled({"cat", "dog", "NA"}, 5)}),
                {"\"NA\"", "row 4"});
  ExpectRefusal(Opening(Linear("1", 1, 1), {Labelled({"0", "1"}, 10, "7,11\n")}), {"\"11\""});
  ExpectRefusal(Opening(Linear("1", 1, 5), {Labelled({"0", "1", "4"}, 5, "7,99\n")}), {"\"99\""});
  EXPECT_THAT(Learnt(2, Labelled({"cat", "dog", "emu"}, 5)), ElementsAre("cat", "dog", "emu"));
}

TEST_F(Meanings, SpellingsAreClassesIfEachHasAnOutput) {
  EXPECT_THAT(Learnt(3, Labelled({"AaBb", "aabb", "x"}, 5)), ElementsAre("AaBb", "aabb", "x"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("apart")));
  EXPECT_THAT(Learnt(2, Labelled({"y", "y", "Y", "n"}, 5)), ElementsAre("n", "y"));
  EXPECT_THAT(Learnt(2, Labelled({"1.0", "1", "0e0"}, 5)), ElementsAre("0", "1"));
  EXPECT_THAT(Learnt(3, Labelled({"007", "12345678901234567891", "12345678901234567892"}, 2)),
              ElementsAre("007", "12345678901234567891", "12345678901234567892"));
}

TEST_F(Meanings, TrainingAgainRenumbersAndRescalesNothing) {
  Graph graph = Linear("1", 1, 3);
  const DataOptions options{.targets = {"k"}, .ignored = {"b"}, .scaling = "standard"};
  Open(graph, {Write("1.csv", "a,b,k\n1,0,x\n3,1,y\n1,2,z\n3,0,z\n")}, options);
  const Dataset more = Open(graph, {Write("2.csv", "a,b,k\n10,0,z\n20,1,y\n")}, options);
  EXPECT_THAT(All(more, "x"), ElementsAre(8, 18));
  EXPECT_THAT(All(more, "labels"), ElementsAre(2, 1));
  ExpectRefusal(Opening(graph, {Write("3.csv", "a,k\n1,z\n2,w\n")}), {"\"w\"", "--new-head"});
  EXPECT_THAT(All(Open(graph, {folder_.Path("2.csv")}, {.scaling = "none"}), "x"),
              ElementsAre(10, 20));
}

TEST_F(Meanings, TheClassesAndTheScalerOfAModelsFileAreKept) {
  Graph graph = Linear("1", 1, 5);
  Ports& ports = graph.EditSignature().ports;
  ports.outputs["y"].classes = {{"zebra", "yak", "wolf", "vole", "ant"}};
  ports.inputs["x"].scales_itself = {OwnScaling{50, 10}};
  SetWeights(graph, {0, 0, 1, 0, 0});
  EXPECT_EQ(Run(graph, Write("new.csv", "a\n1\n")).answers.at(0).label, "wolf");
  const Dataset data = Open(graph, {Labelled({"ant", "Yak"}, 1)});
  EXPECT_THAT(All(data, "labels"), ElementsAre(4, 1));
  EXPECT_THAT(All(data, "x"), ElementsAre(0, 2));
}

TEST_F(Meanings, AnImportedModelThatFitsTheNumbersAsTheyAreGetsThemSo) {
  const std::string path = Write("prices.csv", "size,price\n10,31\n20,59\n40,121\n");
  for (const auto& [weight, size, price] :
       {std::tuple(3.0, 10.0, 31.0), std::tuple(0.01, -1.069, -1.046)}) {
    Graph graph = Linear("1", 1, 1);
    graph.metadata[metadata::kImportedFrom] = "ONNX";
    SetWeights(graph, {weight});
    const Dataset data = Open(graph, {path});
    EXPECT_NEAR(All(data, "x")[0], size, 1e-3);
    EXPECT_NEAR(All(data, "labels")[0], price, 1e-3);
  }
}

TEST_F(Meanings, NoOtherColumnStandsInForAMissingOne) {
  ExpectRefusal(Opening(Linear("1", 1, 2), {Write("empty.csv", "a,k,label\n1,x,\n2,y,\n")}),
                {"\"label\" is empty"});
  ExpectRefusal(Opening(Linear("2", 2, 2), {Write("index.csv", ",a,k\n1,5,x\n0,7,y\n")}),
                {"1 column is left", "\"#1\""});
}

TEST_F(Meanings, ACategoryKeepsItsNumberHoweverItIsSpelt) {
  Graph graph = Linear("2", 2, 2);
  const std::string path =
      Write("1.csv", "ok,sex,k\nTRUE,m,x\nTRUE,m,y\nFALSE,m,x\nTrue,M,y\nfalse,f,x\n");
  EXPECT_THAT(All(Open(graph, {path}), "x"), ElementsAre(1, 1, 1, 1, 0, 1, 1, 1, 0, 0));
  EXPECT_THAT(Run(graph, Write("2.csv", "ok,sex\n0,F\n1.0,m\n"), {"x"}).values.at("x").ToDoubles(),
              ElementsAre(0, 0, 1, 1));

  graph = Linear("1", 1, 2);
  EXPECT_THAT(Run(graph, Write("3.csv", "ok\nTrue\n"), {"x"}).values.at("x").ToDoubles(),
              ElementsAre(1));
  ExpectRefusal(Guarded([&] { Run(graph, Write("4.csv", "paint\nred\nblue\n")); }),
                {"holds words"});
}

TEST_F(Meanings, ALaterTableMustBeInTheTrainingTablesUnits) {
  Graph graph = Linear("2", 2, 2);
  Open(graph, {Write("1.csv", "cost,share,k\n$1,10%,x\n$3,30%,y\n")});
  EXPECT_THAT(Run(graph, Write("2.csv", "cost,share\n4,0.4\n"), {"x"}).values.at("x").ToDoubles(),
              ElementsAre(2, 2));
  ExpectRefusal(Guarded([&] { Run(graph, Write("3.csv", "cost,share\n\u00A34,40%\n")); }),
                {"\"cost\"", "$"});
  ExpectRefusal(Guarded([&] { Run(graph, Write("4.csv", "cost,share\n$4,40\n")); }),
                {"\"share\"", "%"});
}

TEST_F(Meanings, RoundingIsNotScaledUp) {
  Graph graph = Linear("3", 3, 2);
  Open(graph,
       {Write("1.csv",
              "a,b,time,k\n0.3,0,1700000000.5,x\n0.30000000000000004,5.55e-17,1700000002.5,y\n")});
  EXPECT_THAT(Run(graph, Write("2.csv", "a,b,time\n0.8,0.25,1700000004.5\n"), {"x"})
                  .values.at("x")
                  .ToDoubles(),
              ElementsAre(0.5, 0.25, 3));
}

TEST_F(Meanings, EachAnswerHasItsRowsPlace) {
  Graph graph = Linear("2", 2, 2);
  Open(graph, {Write("1.csv", "a,b,k\n1,2,x\n3,4,y\n")});
  const std::vector<Answer> answers =
      Run(graph, Write("2.csv", "a,b\n1,2\n,\n\n,\n3,4\n,\n")).answers;
  const auto label = [](auto matcher) { return ::testing::Field(&Answer::label, matcher); };
  const auto any = ::testing::AnyOf("x", "y");
  EXPECT_THAT(answers, ElementsAre(label(any), label(""), label(""), label(any)));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("row 3 and 1 more")));
  ExpectRefusal(Opening(Linear("1", 1, 2), {"x=" + Write("x.csv", "a\n1\n\"\"\n2\n3\n"),
                                            "labels=" + Write("y.csv", "label\nx\ny\n\"\"\nz\n")}),
                {"do not pair up"});
}

}  // namespace
}  // namespace flatgrad::runtime

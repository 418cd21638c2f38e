// Tables as they are: empty cells, unknown words, ids and dates, with a model and without one.
#include <cmath>

#include "io/models/signature/signature_text.h"
#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ::testing::Contains;
using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pointwise;

class Gaps : public DataFiles {
 protected:
  Dataset Train(const std::string& text, int inputs, DataOptions options = {.scaling = "none"}) {
    graph_ = Linear(absl::StrCat(inputs), inputs, 2);
    return Open(graph_, {Write("d.csv", text)}, options);
  }
  // With no model.
  Dataset Build(const std::string& text, const DataOptions& options = {}) {
    graph_ = {};
    const TrainingData opened =
        OpenPerceptronData(graph_, FindInputSources(graph_, {Write("d.csv", text)}), {}, {},
                           {options, SessionEvaluator(), warnings_});
    summary_ = opened.summary;
    return opened.data;
  }
  std::vector<double> Fed(const std::string& text) {
    warnings_.clear();
    return Run(graph_, Write("new.csv", text), {"x"}).values.at("x").ToDoubles();
  }
  std::vector<std::string> FeatureColumns() const {
    std::vector<std::string> names;
    for (const Feature& feature : graph_.signature().preparation.columns.at("x").features) {
      names.push_back(feature.column);
    }
    return names;
  }

  Graph graph_;
};

TEST_F(Gaps, AnEmptyCellGetsTheTrainingDatasMeanHoweverItIsSpelt) {
  for (const char* gap : {"", "NA", "NaN", "?", "None", "#N/A", "."}) {
    EXPECT_THAT(All(Train(absl::StrCat("a,k\n1,x\n", gap, ",y\n5,x\n"), 1), "x"),
                ElementsAre(1, 3, 5));
    EXPECT_THAT(Fed(absl::StrCat("a,k\n100,x\n", gap, ",y\n")), ElementsAre(100, 3)) << gap;
    EXPECT_THAT(warnings_, ElementsAre(HasSubstr("1 empty cell in \"a\"")));
  }
  ExpectRefusal(Guarded([&] { Fed("a,k\n1,x\n2,x\n3 kg,y\n"); }), {"row 4", "not a number"});
}

TEST_F(Gaps, HeldOutRowsHaveNoSayInTheMean) {
  const Dataset data = Train("a,k\n1,x\n,y\n3,x\n900,y\n", 1,
                             {.scaling = "none", .split = {0.25, /*shuffle=*/false}});
  EXPECT_THAT(All(data, "x"), ElementsAre(1, 2, 3, 900));
}

TEST_F(Gaps, AShortRowIsNoRowWithGaps) {
  ExpectRefusal(Guarded([&] { Train("k,a,b\nx,1,2\ny,3\nx,5,6\n", 2, {.targets = {"k"}}); }),
                {"row 3", "short"});
}

TEST_F(Gaps, NothingStandsInWhereNoTrainingHasSaidWhat) {
  graph_ = Linear("2", 2, 2);
  ExpectRefusal(Guarded([&] { Fed("a,b\n1,2\n,4\n"); }), {"row 3", "empty"});
}

TEST_F(Gaps, AWordThatTrainingNeverSawCountsAsAnEmptyCell) {
  std::string text = "many,few,two,k\n";
  for (int row = 0; row < 32; ++row) {
    absl::StrAppend(&text, "w", row % 8, ",c", row % 3, row % 4 == 0 ? ",yes," : ",no,", row % 2,
                    "\n");
  }
  Train(text, 8 + 3 + 1);
  const std::vector<double> none = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0.25};
  EXPECT_EQ(Fed("many,few,two,k\n,NA,,1\n"), none);
  EXPECT_THAT(warnings_, IsEmpty());
  EXPECT_EQ(Fed("many,few,two\nw9,cc,yess\n"), none);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("\"w9\""), HasSubstr("\"cc\""),
                                     HasSubstr("Did you mean \"yes\"")));
  EXPECT_THAT(Fed("many,few,two\nw7,c1,yes\n"), ElementsAre(0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0, 1));
}

TEST_F(Gaps, RowsWithNoLabelAreSkippedAndHaveNoSay) {
  const Dataset data = Train("a,label\n1,x\n1000,\n3,y\n7000,\n", 1, {});
  EXPECT_THAT(All(data, "x"), ElementsAre(-1, 1));
  EXPECT_THAT(All(data, "labels"), ElementsAre(0, 1));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("row 3 and 1 more, which hold no label")));
  EXPECT_THAT(All(Validation(graph_, Write("v.csv", "a,label\n9,NA\n4,y\n")), "x"), ElementsAre(2));
  ExpectRefusal(Guarded([&] { Train("a,b\n1,\n2,\n3,\n4,1\n5,0\n", 1); }), {"\"b\"", "--target"});
}

TEST_F(Gaps, ADateIsOneNumberWhereTheModelHasRoomForIt) {
  const std::string text = "id,when,a,k\n7,13/01/1970,5,x\n9,03/01/1970,6,y\n8,,7,y\n";
  EXPECT_THAT(All(Train(text, 1), "x"), ElementsAre(5, 6, 7));
  EXPECT_THAT(All(Train(text, 2), "x"), ElementsAre(12, 5, 2, 6, 7, 7));
  EXPECT_THAT(Fed("when,a\n01/02/1970,0\n"), ElementsAre(31, 0));
  EXPECT_THAT(Fed("when,a\n01/02/1970,0\n01/13/1970,0\n"), ElementsAre(1, 0, 12, 0));
  ExpectRefusal(Guarded([&] { Fed("when,a\n13/01/1970,0\n01/13/1970,0\n"); }),
                {"row 3", "day first"});
}

TEST_F(Gaps, DatesWhoseOrderNothingShowsNeedTheUsersWord) {
  const std::string text = "when,k\n01/02/1970,x\n01/03/1970,y\n";
  ExpectRefusal(Guarded([&] { Train(text, 1); }), {"row 2", "--dates"});
  const DataOptions told{.csv = {.date_order = DateOrder::kMonthFirst}, .scaling = "none"};
  EXPECT_THAT(All(Train(text, 1, told), "x"), ElementsAre(1, 2));
  EXPECT_THAT(All(Train("when,k\n01.02.1970,x\n01.03.1970,y\n", 1), "x"), ElementsAre(31, 59));
}

TEST_F(Gaps, UnitsNeedNoBrackets) {
  EXPECT_THAT(All(Train("length,speed,kind\ncm,m/s,text\n1,2,x\n3,4,y\n", 2), "x"),
              ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(FeatureColumns(), ElementsAre("length", "speed"));
}

TEST_F(Gaps, AnswersKeepTheirIdsAsTheyAreWritten) {
  Train("name,a,k\nAnn,1,x\nBob,2,y\nCy,3,x\n", 1);
  const Predictions found =
      Run(graph_, Write("new.csv", "a,Name,order_id,note\n1,Di,007,hm\n,,,\n2,Ed,1e3,so\n"));
  EXPECT_THAT(found.id_columns, ElementsAre("Name", "order_id"));
  ASSERT_EQ(found.answers.size(), 3);
  EXPECT_THAT(found.answers[0].ids, ElementsAre("Di", "007"));
  EXPECT_THAT(found.answers[1].ids, ElementsAre("", ""));
  EXPECT_THAT(found.answers[2].ids, ElementsAre("Ed", "1e3"));
}

TEST_F(Gaps, APerceptronTakesEveryColumnThatTellsSomething) {
  std::string text = "ticket,name,shop_id,zip,size,same,seen,flag,price\n";
  for (int row = 0; row < 60; ++row) {
    absl::StrAppend(&text, 100 + row * 7 % 60, ",person ", row, ",", row % 3, ",", 10 + row % 2,
                    ",", row == 5 ? "" : absl::StrCat(row % 9), ",4,", 2020 + row % 3, "-",
                    1 + row % 12, "-", 1 + row % 28, row % 6 == 0 ? ",yes," : ",,", row * 1.5,
                    "\n");
  }
  const Dataset data = Build(text, {.categories = {"zip"}});
  EXPECT_THAT(FeatureColumns(), ElementsAre("shop_id", "zip", "size", "size", "seen", "seen",
                                            "seen", "seen", "seen", "flag"));
  EXPECT_THAT(graph_.signature().preparation.ids, ElementsAre("ticket"));
  EXPECT_THAT(summary_, HasSubstr("left out: \"name\" and \"same\""));
  EXPECT_THAT(summary_, HasSubstr("squared-error"));
  EXPECT_THAT(warnings_, IsEmpty());

  // A saved model prepares its rows alike. 2021-01-07 is a Thursday, as 1970-01-01 was.
  const std::vector<double> trained_on = All(data, "x");
  graph_.metadata = MetadataToSave(graph_);
  graph_.EditSignature() = {};
  TakeSignatureFromMetadata(graph_);
  EXPECT_EQ(Fed(text), trained_on);
  std::vector<double> row = Fed("shop_id,zip,size,seen,flag\n2,11,,2021-01-07,\n");
  row.erase(row.begin() + 7);  // The day's number.
  EXPECT_THAT(row, Pointwise(DoubleNear(0.02), {0., 0., 1., 0., 1., 0., 1., .11, .99, 0., 1., 0.}));
  EXPECT_EQ(Fed("shop_id,zip,size,seen,flag\n2,11,,9999-12-31,\n")[7], 3);
}

TEST_F(Gaps, APerceptronsLabelsAreClassesIfTheyAreWordsOrFewWholeNumbers) {
  const auto loss_for = [&](absl::FunctionRef<std::string(int)> label) {
    std::string text = "a,y\n";
    for (int row = 0; row < 40; ++row) absl::StrAppend(&text, row % 7 * 0.5, ",", label(row), "\n");
    Build(text);
    return summary_;
  };
  EXPECT_THAT(loss_for([](int row) { return absl::StrCat(row % 3); }), HasSubstr("3 classes"));
  EXPECT_THAT(loss_for([](int row) { return absl::StrCat(row * 3); }), HasSubstr("squared-error"));
  EXPECT_THAT(loss_for([](int row) { return absl::StrCat(row % 3, ".5"); }), HasSubstr("squared"));
  EXPECT_THAT(loss_for([](int row) {
                return std::array{"cat", "dog", "NA"}[row % 3];
              }),
              HasSubstr("2 classes"));
  EXPECT_THAT(warnings_, Contains(HasSubstr("no label")));
  EXPECT_THAT(loss_for([](int row) {
                return std::array{"EU", "APAC", "NA"}[row % 3];
              }),
              HasSubstr("3 classes"));
}

TEST_F(Gaps, NamesAndIdsAreNoLabelsThoughTheyComeLast) {
  Build("a,k,name,user_id\n1,x,Ann,5\n2,y,Bob,9\n4,x,Cy,2\n");
  EXPECT_THAT(summary_, HasSubstr("from column \"k\""));
}

TEST_F(Gaps, APerceptronNeedsSomethingToLearnFrom) {
  ExpectRefusal(Guarded([&] { Build("id,same,k\n1,5,x\n2,5,y\n3,5,x\n"); }),
                {"\"same\"", "no column"});
}

}  // namespace
}  // namespace flatgrad::runtime

// Ordinary tables that look like something else: a sample like a total, a class like a gap.
#include <cmath>

#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

std::string Rows(int count, absl::FunctionRef<std::string(int)> row) {
  std::string text;
  for (int at = 0; at < count; ++at) absl::StrAppend(&text, row(at), "\n");
  return text;
}

class OrdinaryTables : public DataFiles {
 protected:
  // The unscaled features that a new model is trained on.
  std::vector<double> Train(const std::string& text, int inputs, int outputs) {
    warnings_.clear();
    graph_ = Linear(absl::StrCat(inputs), inputs, outputs);
    const Dataset data = Open(graph_, {Write("d.csv", text)}, {.scaling = "none"});
    labels_ = All(data, "labels");
    return All(data, "x");
  }
  absl::Status Training(const std::string& text, int inputs, int outputs) {
    return Guarded([&] { Train(text, inputs, outputs); });
  }
  std::vector<double> Fed(const std::string& text) {
    return Run(graph_, Write("new.csv", text), {"x"}).values.at("x").ToDoubles();
  }

  Graph graph_;
  std::vector<double> labels_;
};

TEST_F(OrdinaryTables, DecimalCommasNeverPassForTheSeparator) {
  for (const char* text :
       {"a;label;note\n1,5;x;\n2,5;y;hm\n3,5;x;\n4,5;y;\n5,5;y;so\n",
        "a;label;note\n1,5;x\n2,5;y;hm\n3,5;x\n4,5;y\n5,5;y;so\n",
        "Report, May\nBy Lee, J\na;label\n1,5;x\n2,5;y\n3,5;x\n4,5;y\n5,5;y\n"}) {
    EXPECT_THAT(Train(text, 1, 2), ElementsAre(1.5, 2.5, 3.5, 4.5, 5.5)) << text;
  }
}

TEST_F(OrdinaryTables, AmountsAreReadAsAccountsWriteThem) {
  EXPECT_THAT(Train("a,k\n $(2.50),x\n $-   ,y\n($3),x\n $1.50 ,y\n", 1, 2),
              ElementsAre(-2.5, 0, -3, 1.5));
  EXPECT_THAT(Train("a,k\n\"$250,000\",x\n$900,y\n", 1, 2), ElementsAre(250'000, 900));
  ExpectRefusal(Training("a;k\n1,459 €;x\n1,559 €;y\n", 1, 2), {"--decimal"});
}

TEST_F(OrdinaryTables, AmountsAmongMostlyWordsAreNoCategories) {
  const std::string rows = Rows(60, [](int at) {
    return absl::StrCat(at % 3 == 0 ? absl::StrCat(at * 7) : "none", ",", at % 2);
  });
  ExpectRefusal(Training("a,label\n" + rows, 1, 2), {"row 3", "\"none\"", "not a number"});
}

TEST_F(OrdinaryTables, AmountsWithACurrencysCodeAreNotFedAsTheirRanks) {
  for (const char* rows : {"CHF 5,x\nCHF 10,y\nCHF 200,x\n", "5 USD,x\n7 EUR,y\n9 USD,x\n",
                           "R$5,x\nR$ 7,y\nR$9,x\n"}) {
    const std::string text = absl::StrCat("price,k\n", rows, rows, rows, rows, rows);
    ExpectRefusal(Training(text, 1, 2), {"\"price\"", "one currency"});
    EXPECT_THAT(Train(text, 3, 2), SizeIs(45));
  }
}

TEST_F(OrdinaryTables, AStrayLabelOfAnySizeMakesNoRegression) {
  const std::string rows = Rows(30, [](int at) { return absl::StrCat(at % 7, ",", at % 2); });
  for (const char* stray : {"999", "-99", "0.1"}) {
    ExpectRefusal(Training(absl::StrCat("a,label\n", rows, "3,", stray, "\n"), 1, 1),
                  {stray, "row 32"});
  }
}

TEST_F(OrdinaryTables, TotalsAreSkippedWhereverTheyAddUp) {
  const std::string north = "p,1,20\nq,2,10\n";
  const std::string south = "r,4,30\ns,3,25\n";
  const std::string grouped = north + "North Total,3,30\n" + south + "Subtotal,7,55\n";
  for (const std::string& rows : {"Total,10,85\n" + north + south, grouped + "Grand Total,10,85\n",
                                  north + south + "Total,10,85\nMin,1,10\nMax,4,30\n"}) {
    EXPECT_THAT(Train("name,a,b\n" + rows, 1, 1), ElementsAre(1, 2, 4, 3)) << rows;
    EXPECT_THAT(warnings_, ElementsAre(HasSubstr("totals")));
  }
  SetWeights(graph_, {1});
  const std::vector<Answer> answers = Run(graph_, Write("new.csv", "name,a,b\n" + grouped)).answers;
  ASSERT_EQ(answers.size(), 5);
  EXPECT_TRUE(std::isnan(answers[2].numbers.at(0)));
  EXPECT_THAT(answers[3].numbers, ElementsAre(4));
}

TEST_F(OrdinaryTables, ASampleMayBeNamedLikeASummary) {
  for (const char* last : {"Total,4,12\n", "Max,4,12\n", "Total Wine,4,12\n"}) {
    EXPECT_THAT(Train(absl::StrCat("name,a,b\np,1,20\nq,2,10\nr,4,30\ns,3,25\n", last), 1, 1),
                ElementsAre(1, 2, 4, 3, 4));
    EXPECT_THAT(warnings_, IsEmpty()) << last;
  }
}

TEST_F(OrdinaryTables, AMistypedFirstSampleIsNoRowOfUnits) {
  const std::string rows = "blue,2,x\nred,3,y\nred,4,x\n";
  ExpectRefusal(Training("c,a,k\nred,tbd,x\n" + rows, 2, 2), {"row 2", "\"tbd\""});
  for (const char* head : {"c,a,k\n(-),(cm),(class)\n", "# by me, May, 2nd try\nc,a,k\n"}) {
    EXPECT_THAT(Train(head + rows, 2, 2), ElementsAre(0, 2, 1, 3, 1, 4)) << head;
    EXPECT_THAT(summary_, HasSubstr("\"c\" and \"a\""));
  }
}

TEST_F(OrdinaryTables, AHeaderMayLookLikeItsCells) {
  const std::string weather = Rows(8, [](int at) {
    return absl::StrCat(at < 4 ? "sun" : "rain", at % 2 == 0 ? ",windy" : ",calm",
                        at % 3 == 0 ? ",yes" : ",no");
  });
  EXPECT_THAT(Train("sky,windy,play\n" + weather, 2, 2), SizeIs(16));
  EXPECT_THAT(Train(weather, 2, 2), SizeIs(16));
  const auto countries = [](int base, int step) {
    return Rows(8, [&](int at) {
      return absl::StrCat("c", at, ",", base + step * (at % 5), ",", base + step * (at % 5 + 1));
    });
  };
  EXPECT_THAT(Train("country,2019,2020\n" + countries(1000, 400), 1, 1), SizeIs(8));
  EXPECT_THAT(Train("first,2019,2020\n" + countries(2015, 2), 1, 1), SizeIs(9));
}

TEST_F(OrdinaryTables, AClassMayLookLikeAGapOrANumber) {
  Train(
      "a,w,v,k\n1,p,s,-\n2,q,t,-\n3,r,s,+\n4,p,t,-\n5,q,s,-\n6,r,s,+\n7,p,t,+\n8,p,s,-\n9,q,t,+\n",
      3, 2);
  EXPECT_THAT(labels_, ElementsAre(1, 1, 0, 1, 1, 0, 0, 1, 0));
  const std::string regions =
      Rows(12, [](int at) { return absl::StrCat(at * at, at % 3 == 0 ? ",EU," : ",NA,", at % 2); });
  EXPECT_THAT(Train("CustomerID,region,label\n" + regions, 1, 2),
              ElementsAre(0, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 1));
  Train("a,grade\n1,2\n2,2-\n3,2+\n4,2+\n5,2+\n", 1, 3);
  EXPECT_THAT(summary_, HasSubstr("\"2-\""));
}

TEST_F(OrdinaryTables, ManyClassesMayHaveFewRows) {
  Train("a,k\n" + Rows(14, [](int at) { return absl::StrCat(at % 5, ",c", at % 12); }), 1, 12);
  EXPECT_THAT(labels_, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 0, 1));
}

TEST_F(OrdinaryTables, ClassesMayComeBeforeMeasurements) {
  for (const int step : {0, 7}) {  // The last pixel of a digit is always 0.
    Train(Rows(12, [&](int at) { return absl::StrCat(at % 3 + 1, ",0.5,", at * step); }), 2, 3);
    EXPECT_THAT(labels_, ElementsAre(0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2));
  }
  Train(Rows(8, [](int at) { return absl::StrCat(at % 3, ",0.5,", at % 4); }), 2, 3);
  EXPECT_THAT(labels_, ElementsAre(0, 1, 2, 3, 0, 1, 2, 3));
}

TEST_F(OrdinaryTables, DatesAreLeftOutUnderAnyName) {
  EXPECT_THAT(Train("Tag;a;k\n01.02.2024;5;x\n01.02.2024;6;y\n02.02.2024;8;x\n", 1, 2),
              ElementsAre(5, 6, 8));
}

TEST_F(OrdinaryTables, AnIdIsLeftOutInAnyLetterCase) {
  for (const char* id : {"userId", "USERID", "userid"}) {
    EXPECT_THAT(Train(absl::StrCat(id, ",a,k\n71,5,x\n13,6,y\n"), 1, 2), ElementsAre(5, 6)) << id;
  }
  EXPECT_THAT(Train("paid,a,k\n71,5,x\n13,6,y\n", 2, 2), ElementsAre(71, 5, 13, 6));
}

TEST_F(OrdinaryTables, AnAddressOfTwoLinesIsOneCell) {
  EXPECT_THAT(Train("address,a,k\n\"1 High St, Flat 4\nLeeds, 12345\",5,x\nb,6,y\nc,8,x\n", 1, 2),
              ElementsAre(5, 6, 8));
}

TEST_F(OrdinaryTables, NoColumnStandsInForAnother) {
  Train("1,2,3,x\n4,6,5,y\n", 3, 2);
  for (const char* text : {",0,1,2\n0,5,6,7\n", "id,a,b,c\n9,5,6,7\n", "a,b,c\n5,6,7\n"}) {
    EXPECT_THAT(Fed(text), ElementsAre(5, 6, 7)) << text;
  }
  EXPECT_THAT(Fed("0,1,2\n"), ElementsAre(0, 1, 2));
  Train("# of rooms,T,t,k\n1,2,3,x\n4,6,5,y\n", 3, 2);
  EXPECT_THAT(Fed("t,T,# of rooms\n7,6,5\n"), ElementsAre(5, 6, 7));
  ExpectRefusal(Guarded([&] { Fed("T,# of rooms\n6,5\n"); }), {"\"T\" and \"t\""});
}

TEST_F(OrdinaryTables, AnotherEncodingIsNamedWithItsLine) {
  ExpectRefusal(Training("a,k\r1,x\r2,\x8E\r", 1, 2), {"line 3", "--encoding"});
  std::string wide;
  for (const char byte : absl::string_view("a,k\n1,x\n2,y\n")) wide += {byte, '\0'};
  ExpectRefusal(Training(wide, 1, 2), {"--encoding utf-16le"});
  graph_ = Linear("1", 1, 2);
  EXPECT_EQ(Open(graph_, {Write("wide.csv", wide)}, {.csv = {.encoding = "utf-16le"}}).size(), 2);
}

}  // namespace
}  // namespace flatgrad::runtime

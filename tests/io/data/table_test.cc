#include "io/data/tables/table.h"

#include <random>

#include "absl/strings/str_join.h"
#include "io/data/tables/cell.h"
#include "tests/fuzz/seeds.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

// The table in one spelling: its names, and then its rows.
std::string Cleaned(const std::string& text, const CsvOptions& options = {}) {
  const Table table(SharedBytes{text}, options);
  testing::KeepSeed("csv", text);
  std::vector<std::string> cells;
  for (const ColumnFacts& column : table.columns()) cells.push_back(column.name);
  std::string clean = absl::StrJoin(cells, "|");
  table.ForEachRow([&](int64_t row, Cells raw) {
    for (size_t column = 0; column < raw.size(); ++column) {
      cells[column] = table.columns()[column].holds_words()
                          ? table.Word(row, column, raw[column])
                          : absl::StrCat(table.Number(row, column, raw[column]));
    }
    absl::StrAppend(&clean, " / ", absl::StrJoin(cells, "|"));
  });
  return clean;
}

void ExpectBad(const std::string& text, const std::vector<std::string>& words,
               const CsvOptions& options = {}) {
  SCOPED_TRACE(text);
  ExpectRefusal(Guarded([&] { Cleaned(text, options); }), words);
}

std::string Utf16(std::u16string_view text) {
  return {reinterpret_cast<const char*>(text.data()), 2 * text.size()};
}

constexpr char kClean[] = "a|b|kind / 1.5|-2000|é / 1234.25|4|x y / 0.5|7|é";

// NOLINTBEGIN(bugprone-suspicious-missing-comma): long files are split across lines.
TEST(Table, GivesTheCleanResultHoweverItIsSaved) {
  for (const std::string& text : std::vector<std::string>{
           "a,b,kind\n1.5,-2000,é\n1234.25,4,x y\n0.5,7,é",
           "\xEF\xBB\xBF\"a\",\"b\",\"kind\"\r\n\"1.5\",-2e3,é\r\n\"1,234.25\",4.0,\"x "
           "y\"\r\n.5,+7,é\r\n",
           "a;b;kind\r1,5;-2.000;é\r1.234,25;4;x y\r0,5;7;e\u0301\r;;\r",
           "sep=|\na|b|kind|\n1,5|\u22122\u00A0000|é|\n1 234,25|4|x y|\n,5|7|é|\n",
           "Report, of May,\nRows,3,\n,,\n a , b , kind \n\n1.5, (2000), é\n  \n$1'234.25, 4,x "
           "y\u00A0\n0.5,7,é\n\n",
           "Sizes,,Class\na,b,kind\ncm,cm,\n1.5,2000-,é\n1234.25,4,x y\n0.5,7,é\n",
           "# a,b,kind\n1.5,-2000,é\n1234.25,4,x y\n0.5,7,é\n",
           Utf16(u"\uFEFFa\tb\tkind\r\n1.5\t-2000\té\r\n1234.25\t4\tx y\r\n0.5\t7\té\r\n")}) {
    EXPECT_EQ(Cleaned(text), kClean) << text;
  }
}
// NOLINTEND(bugprone-suspicious-missing-comma)

TEST(Table, NamesTheFlagThatSettlesWhatIsAmbiguous) {
  const std::string legacy = "a,b,kind\n1.5,-2000,\xE9\n1234.25,4,x y\n0.5,7,\xE9\n";
  ExpectBad(legacy, {"line 2", "--encoding windows-1252"});
  EXPECT_EQ(Cleaned(legacy, {.encoding = "windows-1252"}), kClean);
  ExpectBad(legacy, {"\"klingon\""}, {.encoding = "klingon"});

  ExpectBad("a;b\n1;2\n1.234;3\n", {"row 3, column 1 (\"a\")", "--decimal"});
  ExpectBad("a,b\n1,2\n\"1,234\",3\n", {"row 3", "--decimal"});
  EXPECT_EQ(Cleaned("a;b\n1.234;3\n", {.decimal = ','}), "a|b / 1234|3");
  EXPECT_EQ(Cleaned("a;b\n1.234;3\n", {.decimal = '.'}), "a|b / 1.234|3");
  EXPECT_EQ(Cleaned("a,b\n1.234,3\n"), "a|b / 1.234|3");
  ExpectBad("a;b\n1.5;3\n", {"row 2", "decimal comma"}, {.decimal = ','});

  ExpectBad("a,b\ncm,kg\n1,2\n3,4\n", {"row 1", "row 2", "--header-row"});
  EXPECT_EQ(Cleaned("a,b\ncm,kg\n1,2\n3,4\n", {.header_row = 1}), "a|b / 1|2 / 3|4");
  EXPECT_EQ(Cleaned("2020,2021\n1,2\n", {.header_row = 1}), "2020|2021 / 1|2");
  EXPECT_EQ(Cleaned("  1   2\n 30   4\n", {.separator = ' '}), "| / 1|2 / 30|4");
}

TEST(Table, TellsAHeaderFromData) {
  EXPECT_EQ(Cleaned("1,2,x\n3,4,y\n"), "|| / 1|2|x / 3|4|y");
  EXPECT_EQ(Cleaned("A title\n1,2\n3,4\n"), "| / 1|2 / 3|4");
  EXPECT_EQ(Cleaned("1,5;2\n3,5;4\n"), "| / 1.5|2 / 3.5|4");
  EXPECT_EQ(Cleaned(",0,1,2\n0,5,6,7\n1,8,9,9\n"), "|0|1|2 / 0|5|6|7 / 1|8|9|9");
  EXPECT_EQ(Cleaned("A title\nsky,mood\nblue,glad\ngrey,sad\n"), "sky|mood / blue|glad / grey|sad");
  EXPECT_EQ(Cleaned("x\n7\n"), "x / 7");
}

TEST(Table, FindsAHeaderThatHasNoWordsAboveNumbers) {
  const auto has_header = [](const std::string& text) {
    return Table(SharedBytes{text}, {}).has_header();
  };
  const std::string rows = "0.5,1.5,x\n1.5,0.5,y\n2.5,3.5,x\n0.5,2.5,y\n3.5,1.5,x\n";
  for (const char* header : {"2019,2020,label\n", "400,410,kind\n", "0,1,kind\n"}) {
    EXPECT_TRUE(has_header(header + rows)) << header;
  }
  for (const char* sample : {"0,1,x\n", "0.25,2.75,rare\n", "3,1400,y\n"}) {
    EXPECT_FALSE(has_header(sample + rows)) << sample;
  }
  EXPECT_FALSE(has_header("red,x\nblue,y\nred,y\n"));
  EXPECT_EQ(Cleaned(",city\n0,Oslo\n1,Rome\n"), "|city / 0|Oslo / 1|Rome");
}

TEST(Table, ReadsWhatRAndNumPyWriteByDefault) {
  EXPECT_EQ(Cleaned("\"a\" \"b\"\n\"1\" 5 6\n\"2\" 7 9\n"), "|a|b / 1|5|6 / 2|7|9");
  EXPECT_EQ(Cleaned("# a b\n5.0e+00 6.0e+00\n7.0e+00 9.0e+00\n"), "a|b / 5|6 / 7|9");
  EXPECT_EQ(Cleaned("city\nNew York\nSan Remo\n"), "city / New York / San Remo");
  EXPECT_EQ(Cleaned("a;b\n1 234,567;5,725\n"), "a|b / 1234.57|5.725");
}

TEST(Table, SkipsAndListsWhatIsNoSample) {
  using enum SkippedRows::Kind;
  const std::string head = "k,a,b\nx,1,20\ny,2,10\n";
  const std::string tail = "x,4,30\ny,3,20\n";
  for (const auto& [text, kind] : {std::pair(head + tail + "Total,10,80\n", kSummary),
                                   std::pair(head + tail + "Summe,10,80\n", kSummary),
                                   std::pair(head + tail + "Average,2.5,20\n", kSummary),
                                   std::pair(head + tail + "(4 rows)\n", kNote),
                                   std::pair(head + tail + "\nSource: Smith, 2020\n", kNote),
                                   std::pair(head + ",,\n" + tail + ",,\n", kEmpty),
                                   std::pair(head + "\uFEFFk,a,b\n" + tail, kHeader)}) {
    EXPECT_EQ(Cleaned(text), Cleaned(head + tail)) << text;
    EXPECT_THAT(Table(SharedBytes{text}, {}).skipped(),
                ElementsAre(::testing::Field(&SkippedRows::kind, kind)))
        << text;
  }
  for (const char* last : {"average,9,70\n", "total,5,5\nx,1,1\n", "total,5,5\ntotal,6,6\n"}) {
    EXPECT_THAT(Table(SharedBytes{head + tail + last}, {}).skipped(), ::testing::IsEmpty()) << last;
  }
}

TEST(Table, LosesNoRowToAStrayQuote) {
  EXPECT_EQ(Cleaned("name,a\n\"Heroes\" live,1\nx,2\nSingle 12\",3\n"),
            "name|a / \"Heroes\" live|1 / x|2 / Single 12\"|3");
  ExpectBad("name,a\nw,0\n\"Heroes,1\nx,2\nSingle 12\",3\n", {"row 3, column 1", "next 2 rows"});
  EXPECT_EQ(Cleaned("name,a\n\"x, y\nz\",1\n"), "name|a / x, y\nz|1");
}

TEST(Table, RefusesAColumnInTwoUnits) {
  ExpectBad("a,b\n$5,1\n6,1\n\u20AC7,1\n", {"row 4", "row 2 is in $"});
  ExpectBad("a,b\n12,1\n5%,1\n", {"row 2", "row 3 is in %"});
  EXPECT_EQ(Cleaned("a,b\n$5,0\n6,50 %\n"), "a|b / 5|0 / 6|0.5");
}

TEST(Table, ReadsACharacterThatLiesAcrossTwoPieces) {
  std::string text = "a,k\n";
  for (int row = 0; row < 20'000; ++row) text += "1,\u20AC\u20ACx\n";
  for (const char* shift : {"", "\n", "\n\n", "\n\n\n"}) {
    EXPECT_EQ(Table(SharedBytes{shift + text}, {}).columns()[1].words, 20'000);
  }
}

TEST(CsvCell, IsNeverAFormula) {
  EXPECT_EQ(CsvCell("=1+1"), "'=1+1");
  EXPECT_EQ(CsvCell("@SUM(1,2)"), "\"'@SUM(1,2)\"");
  EXPECT_EQ(CsvCell("-2+3"), "'-2+3");
  EXPECT_EQ(CsvCell("\t+A1"), "\"'\t+A1\"");
  EXPECT_EQ(CsvCell("-1"), "-1");
}

TEST(Table, NamesABadCellByTheRowThatASpreadsheetShows) {
  const std::string head = "Title\r\n\r\na,b,kind\r\n";
  const std::string rest = "3,4,y\r\n5,6,y\r\n7,8,y\r\n";
  ExpectBad(head + "1,n/a,x\r\n" + rest, {"row 4, column 2 (\"b\")", "\"n/a\""});
  ExpectBad(head + rest + "1,,x\r\n", {"row 7, column 2", "empty"});
  ExpectBad(head + rest + "1,2\r\n", {"row 7, column 3", "empty"});
  ExpectBad(head + "1,2,\"two\nlines\"\r\n1 kg,2,x\r\n" + rest, {"row 5, column 1", "\"1 kg\""});
  ExpectBad(head + rest + "1,5,2,x\r\n", {"row 7 has 4 cells", "quotes"});
  ExpectBad(head + rest + "1,2,\"x\r\n" + rest, {"row 7, column 3", "never closes"});
  ExpectBad(head, {"no rows"});
  ExpectBad("", {"empty"});
  ExpectBad("version https://git-lfs.github.com/spec/v1\nsize 5\n", {"git lfs pull"});
}

TEST(Table, SurveysAColumnWithALargeOffset) {
  const std::string text = "t\n1700000000001\n1700000000002\n1700000000006\n";
  const ColumnFacts column = Table(SharedBytes{text}, {}).columns()[0];
  EXPECT_EQ(column.moments.mean(), 1700000000003);
  EXPECT_DOUBLE_EQ(column.moments.variance(), 14.0 / 3);
}

TEST(Moments, OfTwoPartsAreThoseOfTheWhole) {
  Moments first;
  Moments second;
  Moments all;
  for (const double number : {1e12 + 2, 1e12 + 4, 1e12 + 4}) first.Add(number);
  for (const double number : {1e12 + 9, 1e12 + 4, 1e12 + 5, 1e12 + 5, 1e12 + 7}) second.Add(number);
  for (const Moments& part : {Moments(), first, Moments(), second}) all.Add(part);
  EXPECT_EQ(all.mean(), 1e12 + 5);
  EXPECT_EQ(all.variance(), 4);
}

TEST(Table, PadsAShortRowWithEmptyCellsAndNoEarlierOnes) {
  std::vector<std::string> rows;
  Table(SharedBytes{"a,b,c\n1,2\n3\n4,5,6\n7\n"}, {.header_row = 1})
      .ForEachRow([&](int64_t, Cells cells) { rows.push_back(absl::StrJoin(cells, "|")); });
  EXPECT_THAT(rows, ElementsAre("1|2|", "3||", "4|5|6", "7||"));
}

TEST(ParseNumber, TakesNoDateWordOrBrokenGroupForANumber) {
  for (const char* cell : {"2024-01-05", "1.2.2024", "12:30", "1,23,4", "1 2", "inf", "-nan",
                           "1e999", "0x10", "--1", "-", "%", "()", "1e", "5 kg", "."}) {
    EXPECT_FALSE(ParseNumber(cell)) << cell;
  }
  EXPECT_FALSE(ParseNumber("0.123").ambiguous());
  EXPECT_FALSE(ParseNumber("1234,567").ambiguous());
}

TEST(Table, AnswersOrRefusesAnyJumble) {
  constexpr absl::string_view kPieces[] = {",", ";", "\t", "\"", "\n", "\n", "\r",
                                           " ", "1", "23", ".",  "a",  "-",  "sep="};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): so that a failure repeats.
  int read = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text;
    for (size_t count = random() % 20; count > 0; --count)
      absl::StrAppend(&text, kPieces[random() % std::size(kPieces)]);
    read += Guarded([&] { Cleaned(text); }).ok();
  }
  EXPECT_GT(read, 100);
}

}  // namespace
}  // namespace flatgrad

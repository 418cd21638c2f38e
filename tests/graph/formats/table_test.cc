#include "flatgrad/graph/formats/tables/table.h"

#include <random>

#include "absl/strings/str_join.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/tests/fuzz/seeds.h"
#include "flatgrad/tests/graph/helpers.h"

namespace flatgrad {
namespace {

// The table in one spelling: its names, and then its rows.
std::string Cleaned(const std::string& text, const CsvOptions& options = {}) {
  const Table table({text}, options);
  testing::KeepSeed("csv", text);
  std::vector<std::string> cells;
  for (const Table::Column& column : table.columns()) cells.push_back(column.name);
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
           "sep=|\na|b|kind|\n1,5|\u22122\u00A0000|é|\n1 234,25|4|x y|\n50 %|7|é|\n",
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

TEST(Table, NamesABadCellByTheRowThatASpreadsheetShows) {
  const std::string head = "Title\r\n\r\na,b,kind\r\n";
  const std::string rest = "3,4,y\r\n5,6,y\r\n7,8,y\r\n";
  ExpectBad(head + "1,n/a,x\r\n" + rest, {"row 4, column 2 (\"b\")", "\"n/a\""});
  ExpectBad(head + rest + "1,,x\r\n", {"row 7, column 2", "empty"});
  ExpectBad(head + rest + "1,2\r\n", {"row 7, column 3", "empty"});
  ExpectBad(head + "1,2,\"two\nlines\"\r\n1 kg,2,x\r\n" + rest, {"row 5, column 1", "\"1 kg\""});
  ExpectBad(head + rest + "1,5,2,x\r\n", {"row 7 has 4 cells", "quotes"});
  ExpectBad(head + rest + "1,2,\"x\r\n" + rest, {"row 7, column 3", "never closes"});
  ExpectBad(head + rest + "15,18,Total\r\n" + "Total,18,y\r\n", {"row 8", "totals"});
  ExpectBad(head, {"no rows"});
  ExpectBad("", {"empty"});
  ExpectBad("version https://git-lfs.github.com/spec/v1\nsize 5\n", {"git lfs pull"});
}

TEST(Table, SurveysAColumnWithALargeOffset) {
  const std::string text = "t\n1700000000001\n1700000000002\n1700000000006\n";
  const Table::Column column = Table({text}, {}).columns()[0];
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
  Table({"a,b,c\n1,2\n3\n4,5,6\n7\n"}, {.header_row = 1}).ForEachRow([&](int64_t, Cells cells) {
    rows.push_back(absl::StrJoin(cells, "|"));
  });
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

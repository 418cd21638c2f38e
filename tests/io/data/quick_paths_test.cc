// The quick ways to split and parse a table against the general ones, and wide columns of words.
#include <gmock/gmock.h>

#include <charconv>
#include <random>

#include "io/data/columns/table_samples.h"
#include "io/data/tables/cell.h"
#include "io/data/tables/csv.h"

namespace flatgrad::runtime {
namespace {

std::string RandomText(std::mt19937& random, absl::string_view letters, size_t size) {
  std::string text;
  while (text.size() < size) text += letters[random() % letters.size()];
  return text;
}

// Each row's number and cells, without the last cell if `drops_last`.
std::vector<std::vector<std::string>> RowsOf(const std::string& text, bool drops_last) {
  std::vector<std::vector<std::string>> rows;
  ForEachCsvRow({SharedBytes::Own(text)}, [&](int64_t row, Cells cells) {
    rows.emplace_back(cells.begin(), cells.end() - (drops_last ? 1 : 0))
        .push_back(absl::StrCat(row));
    return true;
  });
  return rows;
}

// A doubled quote in a last cell sends a line to libcsv. The text is longer than one piece.
TEST(QuickPaths, LinesAreSplitAsByLibcsv) {
  std::mt19937 random(1);
  std::string plain;
  std::string awkward;
  while (plain.size() < 100'000) {
    std::string line = "1";
    for (size_t cell = random() % 5; cell > 0; --cell) {
      line += random() % 3 == 0
                  ? absl::StrCat(",\"", RandomText(random, "a, \t", random() % 4), "\"")
                  : "," + RandomText(random, "a1 \t", random() % 4);
    }
    constexpr const char* kEndings[] = {"\n", "\r\n", "\r", "\n \t\n", "\r\n\r\n"};
    const char* ending = kEndings[random() % std::size(kEndings)];
    absl::StrAppend(&plain, line, ending);
    absl::StrAppend(&awkward, line, R"(,"a""b")", ending);
  }
  EXPECT_EQ(RowsOf(plain, false), RowsOf(awkward, true));
}

// A plus sign sends a number the general way.
TEST(QuickPaths, ShortNumbersAreRoundedAndGroupedAsLongOnes) {
  std::mt19937 random(2);
  for (int i = 0; i < 5000; ++i) {
    std::string text = RandomText(random, "00123456789", 1 + random() % 17);
    if (i % 4 != 0) text.insert(random() % (text.size() + 1), ".");
    double want = 0;
    std::from_chars(text.data(), text.data() + text.size(), want);
    EXPECT_EQ(ParseNumber(text).with_point, want) << text;
    EXPECT_EQ(ParseNumber("-" + text).with_point, -want) << text;
    EXPECT_THAT(ParseNumber(text).with_comma,
                testing::NanSensitiveDoubleEq(ParseNumber("+" + text).with_comma))
        << text;
  }
  for (const char* text : {"-", ".", "-.", "1.2.3", "1-2"}) EXPECT_FALSE(IsNumber(text)) << text;
}

TEST(QuickPaths, AColumnOfManyWordsIsKeptAsNumbersAndReadAsZerosAndOnes) {
  const Feature wide = {.words = std::vector<std::string>(9), .one_hot = true};
  TableSamples samples({{kFloat32, {20}}, {wide, {}, wide, {}}}, 2);
  const std::vector<int> cells = {8, 5, 0, 6, 1, 7, 3, 8};
  for (size_t i = 0; i < cells.size(); ++i) {
    const TableSamples::Place& place = samples.places()[i % 4];
    EXPECT_EQ(place.stride, 2);
    place.array->Set(static_cast<int64_t>(i / 4) * place.stride + place.offset, cells[i]);
  }
  EXPECT_THAT(
      samples.Take({1, 0}).ToDoubles(),
      testing::ElementsAreArray({0, 1, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 1, 0, 0, 0, 0, 0, 8,  //
                                 0, 0, 0, 0, 0, 0, 0, 0, 1, 5, 1, 0, 0, 0, 0, 0, 0, 0, 0, 6}));
}

}  // namespace
}  // namespace flatgrad::runtime

// CSV tables: our code around libcsv.
#include "io/data/tables/table.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

void ReadCells(const Table& table) {
  table.ForEachRow([&](int64_t row, Cells cells) {
    for (size_t column = 0; column < cells.size(); ++column) {
      if (table.columns()[column].is_empty()) continue;
      table.Word(row, column, cells[column]);
    }
  });
}

}  // namespace

// The size chooses the options, so that any CSV file is a seed.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const CsvOptions kOptions[] = {
      {}, {.separator = ' ', .header_row = 0}, {.decimal = ',', .header_row = 2}, {}, {}};
  static const std::vector<std::string> kExpected[] = {{}, {"a", "é"}};
  Attempt([&] { ReadCells(Table(FileOf(data, size), kOptions[size % 5], kExpected[size % 2])); });
  return 0;
}

}  // namespace flatgrad::testing

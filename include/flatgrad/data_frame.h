// A table that lies in memory, for wherever a CSV file may be named. docs/data.md says what is made
// of its columns.
//
//   flatgrad::DataFrame frame;
//   frame.AddNumbers("age", {ages, {2}}).AddTexts("town", {"Leeds", ""});
//   flatgrad::Predict(model, frame);
#pragma once

#include <optional>

#include "flatgrad/array.h"

namespace flatgrad {

// Adding a column checks nothing. One of another length is an error of the call that gets it.
class DataFrame {
 public:
  struct Column {
    std::string name;
    std::optional<Array> values;
    std::optional<std::vector<std::string>> texts;
  };

  // A vector of any dtype, in which NaN is an empty cell.
  DataFrame& AddNumbers(std::string name, Array numbers) {
    columns_.push_back({std::move(name), std::move(numbers), std::nullopt});
    return *this;
  }
  // Each is read as a CSV file's cell is, and so may also be a date, a number or empty.
  DataFrame& AddTexts(std::string name, std::vector<std::string> texts) {
    columns_.push_back({std::move(name), std::nullopt, std::move(texts)});
    return *this;
  }
  // The same, where `codes` has each row's place among `texts`, or -1 for an empty cell.
  DataFrame& AddCodes(std::string name, Array codes, std::vector<std::string> texts) {
    columns_.push_back({std::move(name), std::move(codes), std::move(texts)});
    return *this;
  }

  const std::vector<Column>& columns() const { return columns_; }

 private:
  std::vector<Column> columns_;
};

}  // namespace flatgrad

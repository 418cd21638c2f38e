// Gathers what each column holds, from the rows that are samples. Internal.
#pragma once

#include "io/data/tables/readings.h"
#include "io/data/tables/survey.h"

namespace flatgrad {

class ColumnSurvey {
 public:
  // `width` is at least the number of names.
  ColumnSurvey(absl::Span<const std::string> names, size_t width);

  // `numbers` are those of the cells, up to the last that is written.
  void Add(int64_t row, Cells cells, absl::Span<const CellNumber> numbers);

  // Both describe the samples so far.
  const Survey& survey() const { return survey_; }
  const std::vector<Readings>& readings() const { return readings_; }

  // Keeps the first `width` columns. `decimal` is the user's mark, or 0.
  Survey Finish(size_t width, char decimal) &&;

 private:
  Survey survey_;
  std::vector<Readings> readings_;
};

}  // namespace flatgrad

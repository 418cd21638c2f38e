// Tells rows of totals and means from samples, while a table is read from the top. Internal.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "io/data/tables/readings.h"
#include "io/data/tables/survey.h"

namespace flatgrad {

enum class Summary : uint8_t { kNo, kUnlessSamplesFollow, kYes };

class SummaryFinder {
 public:
  // Both describe the samples so far, and outlive the finder.
  SummaryFinder(const Survey& survey, const std::vector<Readings>& readings)
      : survey_(survey), readings_(readings) {}

  // For each row in turn. It has a cell that is not empty, and none past the table's columns.
  Summary Judge(int64_t row, Cells cells, absl::Span<const CellNumber> numbers);

  // After the last row: the first sample's, if it holds the totals of all the others; or 0.
  int64_t TotalsOnTop() const;

 private:
  using Numbers = absl::Span<const CellNumber>;
  using Test = bool (*)(double, const Moments&);

  std::vector<CellNumber> Sums() const;
  bool AddUp(Numbers numbers, Numbers before, int64_t rows) const;
  int64_t Count(Numbers numbers, Test test) const;
  bool All(Numbers numbers, Test test) const;
  bool LooksLikeASample(Cells cells, Numbers numbers) const;
  bool IsNamedLikeAFooter(Cells cells, size_t first, Numbers numbers) const;

  const Survey& survey_;
  const std::vector<Readings>& readings_;
  absl::flat_hash_set<std::string> used_;  // Words like "total" or "mean" that started a row.
  std::vector<CellNumber> subtotalled_;    // The columns' sums at the last subtotal.
  int64_t samples_subtotalled_ = 0;
  int64_t samples_at_summary_ = -1;
  int64_t top_row_ = 0;  // The first sample's, if it says "total".
  std::vector<CellNumber> top_numbers_;
};

}  // namespace flatgrad

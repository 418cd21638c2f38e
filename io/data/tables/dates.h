// Dates and times in a table's cells. Internal.
#pragma once

#include <cmath>

#include "absl/strings/string_view.h"
#include "graph/preparation.h"

namespace flatgrad {

// In days since the start of 1970, with either order of day and month, or NaN where the cell cannot
// have that order: "01/02/2024" has both, but "31/01/2024" only one.
struct CellDate {
  double day_first = NAN;
  double month_first = NAN;
  bool is_dotted = false;  // As "1.2.2024" is. Those who write so put the day first.

  explicit operator bool() const { return !std::isnan(day_first) || !std::isnan(month_first); }
  // With that order, or else with the day first if it can have that.
  double Preferring(DateOrder order) const {
    return order == DateOrder::kMonthFirst || std::isnan(day_first) ? month_first : day_first;
  }
  // The only order that it can have, if there is just one.
  DateOrder SoleOrder() const {
    if (std::isnan(day_first) == std::isnan(month_first)) return DateOrder::kUnknown;
    return std::isnan(day_first) ? DateOrder::kMonthFirst : DateOrder::kDayFirst;
  }
};

// Takes "2024-01-31", "31.1.24", "1/31/2024", "31-Jan-24", "Wed, January 31st, 2024" and "2024-01".
// A time of day may follow, as "T13:45:07.5+01:00" or " 1:45 PM". One with a zone becomes UTC.
CellDate ParseDate(absl::string_view cell);

// `part` is kDays, or a coordinate on one of the circles.
double PartOfDate(double days, CellPart part);

}  // namespace flatgrad

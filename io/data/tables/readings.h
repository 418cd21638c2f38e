// A column's numbers with both decimal marks, while the file has yet to show which it uses.
// Internal.
#pragma once

#include "io/data/tables/cell.h"
#include "io/data/tables/moments.h"

namespace flatgrad {

// With one mark.
struct Reading {
  Moments moments;
  bool is_whole = true;

  void Add(double number) {
    moments.Add(number);
    is_whole = is_whole && number == std::trunc(number);
  }
};

// Which decimal marks some cells can only be read with.
struct Marks {
  bool point = false;
  bool comma = false;

  char Sole() const { return point == comma ? '\0' : point ? '.' : ','; }
};

struct Readings {
  Reading with_point;
  Reading with_comma;
  Marks marks;
  double last = 0;

  void Add(const CellNumber& number) {
    with_point.Add(last = number.Preferring(/*comma=*/false));
    with_comma.Add(number.Preferring(/*comma=*/true));
    marks.point |= std::isnan(number.with_comma);
    marks.comma |= std::isnan(number.with_point);
  }

  // Whether `test` holds for the number and those above it, with either mark.
  bool Either(const CellNumber& number, bool (*test)(double, const Moments&)) const {
    return test(number.with_point, with_point.moments) ||
           test(number.with_comma, with_comma.moments);
  }
};

}  // namespace flatgrad

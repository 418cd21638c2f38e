// A list of tensors while an op expands. In a graph it is two values (docs/control-flow.md): the
// items' elements end to end, and a table of their shapes, which is read.
#pragma once

#include <optional>
#include <vector>

#include "ops/language/expr.h"

namespace flatgrad::ops {

class List {
 public:
  static constexpr int64_t kMaxSize = int64_t{1} << 24;

  List(Tracer& tracer, DType dtype) : tracer_(tracer), dtype_(dtype) {}
  List(Expr items, Expr shapes);  // Refuses a pair that does not fit together.

  int64_t size() const { return std::ssize(places_); }
  void Resize(int64_t size);  // New places are unwritten.

  // An index may count from the end. Each refuses one that is out of range.
  void Insert(int64_t index, Expr x);
  void Erase(int64_t index);
  void WriteRows(IntSpan indices, Expr rows);  // The list grows to reach them.

  // These refuse an unwritten place too.
  Expr Stack(IntSpan indices) const;
  Expr Concatenated(int64_t axis) const;

  Exprs Values() const;  // The items and the shapes.

 private:
  // An item is a range of one of the sources, so that a list of a million rows is a few Exprs.
  struct Place {
    std::optional<Shape> shape;
    size_t source = 0;
    int64_t offset = 0;
  };

  int64_t Position(int64_t index, int64_t end) const;
  const Place& Written(int64_t index) const;
  size_t AddSource(Expr x);
  Expr Joined(IntSpan positions) const;  // The elements of those places, end to end.

  Tracer& tracer_;
  DType dtype_;
  Exprs sources_;  // Each has one axis.
  std::vector<Place> places_;
};

}  // namespace flatgrad::ops

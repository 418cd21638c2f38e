#include "ops/support/list.h"

#include <algorithm>

#include "base/refusal.h"
#include "ops/language/tracer.h"

namespace flatgrad::ops {

List::List(Expr items, Expr shapes)
    : tracer_(items.tracer()), dtype_(items.dtype()), sources_{items} {
  const auto require = [&](bool fits) {
    if (fits) return;
    Refuse("items ", ToString(items), " and shapes ", ToString(shapes),
           " are not the two halves of a list");
  };
  require(items.rank() == 1 && shapes.rank() == 2 && shapes.dim(1) > 0);
  Resize(shapes.dim(0));
  const Ints table = shapes.ReadInts();
  const int64_t columns = shapes.dim(1);
  int64_t offset = 0;
  for (int64_t index = 0; index < size(); ++index) {
    const int64_t* row = &table[index * columns];
    if (row[0] < 0) continue;
    require(row[0] < columns && offset <= items.size());
    const IntSpan shape(row + 1, row[0]);
    CheckShape(shape);
    places_[index] = {Shape(shape.begin(), shape.end()), 0, offset};
    offset += ElementCount(shape);
  }
  require(offset == items.size());
}

void List::Resize(int64_t size) {
  Require(size >= 0 && size <= kMaxSize, "a list has 0 to ", kMaxSize, " places, not ", size);
  places_.resize(size);
}

int64_t List::Position(int64_t index, int64_t end) const {
  if (index < -size() || index >= end) {
    Refuse("index ", index, " is out of range for a list of ", size());
  }
  return index < 0 ? index + size() : index;
}

const List::Place& List::Written(int64_t index) const {
  const Place& place = places_[Position(index, size())];
  if (!place.shape) Refuse("place ", index, " of the list was never written");
  return place;
}

size_t List::AddSource(Expr x) {
  if (std::ranges::all_of(sources_, [](Expr source) { return source.size() == 0; })) {
    dtype_ = x.dtype();
  }
  Require(x.dtype() == dtype_, "the list holds ", NameOf(dtype_), ", but is given ",
          NameOf(x.dtype()));
  sources_.push_back(Reshape(x, {x.size()}));
  return sources_.size() - 1;
}

void List::Insert(int64_t index, Expr x) {
  places_.insert(places_.begin() + Position(index, size() + 1), {x.shape(), AddSource(x)});
}

void List::Erase(int64_t index) { places_.erase(places_.begin() + Position(index, size())); }

void List::WriteRows(IntSpan indices, Expr rows) {
  Require(rows.dim(0) == std::ssize(indices), "there are ", indices.size(),
          " indices, but the rows are ", ToString(rows));
  if (indices.empty() && sources_.size() == 1 && sources_[0].size() > 0) return;
  Place place{Shape(rows.shape().begin() + 1, rows.shape().end()), AddSource(rows)};
  for (const int64_t index : indices) {
    Require(index < kMaxSize, "index ", index, " is past a list's limit of ", kMaxSize, " places");
    const int64_t position = Position(index, kMaxSize);
    if (position >= size()) Resize(position + 1);
    places_[position] = place;
    place.offset += rows.size() / rows.dim(0);
  }
}

Expr List::Joined(IntSpan positions) const {
  struct Run {
    size_t source;
    int64_t begin;
    int64_t end;
  };
  std::vector<Run> runs;
  for (const int64_t position : positions) {
    const Place& place = places_[Position(position, size())];
    const int64_t count = place.shape ? ElementCount(*place.shape) : 0;
    if (count == 0) continue;
    if (runs.empty() || runs.back().source != place.source || runs.back().end != place.offset) {
      runs.push_back({place.source, place.offset, place.offset});
    }
    runs.back().end += count;
  }
  if (runs.empty()) return tracer_.Constant(Tensor::Zeros({dtype_, {0}}));
  Exprs pieces;
  for (const Run& run : runs) {
    pieces.push_back(Slice(sources_[run.source], 0, run.begin, run.end - run.begin));
  }
  return Concat(pieces, 0);
}

Expr List::Stack(IntSpan indices) const {
  Shape shape;
  if (!indices.empty()) {
    shape = Written(indices[0]).shape.value();
  } else if (!places_.empty()) {
    shape = places_[0].shape.value_or(shape);
  }
  for (const int64_t index : indices) {
    if (Written(index).shape == shape) continue;
    Refuse("items of shapes ", ToString(shape), " and ", ToString(Written(index).shape.value()),
           " cannot be stacked");
  }
  shape.insert(shape.begin(), std::ssize(indices));
  return Reshape(Joined(indices), shape);
}

Expr List::Concatenated(int64_t axis) const {
  if (places_.empty()) return Joined({});
  // Neighbours of one shape are joined by a view.
  Exprs pieces;
  for (int64_t begin = 0, end = 0; begin < size(); begin = end) {
    Shape shape = Written(begin).shape.value();
    Ints indices;
    while (end < size() && places_[end].shape == shape) indices.push_back(end++);
    const Expr stacked = Stack(indices);
    const int along = Squeeze(Slice(stacked, 0, 0, 1), 0).Axis(axis);
    shape[along] *= end - begin;
    pieces.push_back(Reshape(MoveAxis(stacked, 0, along), shape));
  }
  return Concat(pieces, axis);
}

Exprs List::Values() const {
  int64_t columns = 1;
  for (const Place& place : places_) {
    if (place.shape) columns = std::max(columns, 1 + std::ssize(*place.shape));
  }
  Tensor table = Tensor::Zeros({kInt64, {size(), columns}});
  int64_t* row = table.mutable_data<int64_t>();
  for (const Place& place : places_) {
    row[0] = place.shape ? std::ssize(*place.shape) : -1;
    if (place.shape) std::ranges::copy(*place.shape, row + 1);
    row += columns;
  }
  return {Joined(Iota(size())), tracer_.Constant(std::move(table))};
}

}  // namespace flatgrad::ops

#include "io/models/onnx/module/copies.h"

#include <algorithm>
#include <cmath>

#include "graph/elements.h"

namespace flatgrad::importers::onnx_format {
namespace {

// onnxscript's optimizer folds no node that has a larger input.
constexpr size_t kMostFoldedElements = 8192;

// Whether `data` is `outer` runs, each of which is one stretch of bytes `count` times over.
bool Repeats(const Tensor& data, int64_t outer, int64_t count) {
  const size_t run = data.bytes() / outer;
  const size_t stretch = run / count;
  for (absl::string_view rest = BytesOf(data); !rest.empty(); rest.remove_prefix(run)) {
    if (rest.substr(0, run - stretch) != rest.substr(stretch, run - stretch)) return false;
  }
  return true;
}

bool RepeatsAlong(const Tensor& data, int axis) {
  return Repeats(data, ElementCount(IntSpan(data.shape()).first(axis)), data.shape()[axis]);
}

Tensor FirstAlong(const Tensor& data, int axis) {
  Shape shape = data.shape();
  shape[axis] = 1;
  return Strided(data, shape, DenseStrides(data.shape()));
}

// In tiles, since a tied embedding has tens of millions of elements.
template <typename Bits>
bool IsTransposeOf(const Tensor& a, const Tensor& b) {
  constexpr int64_t kTile = 32;
  const int64_t rows = a.shape()[0];
  const int64_t columns = a.shape()[1];
  for (int64_t top = 0; top < rows; top += kTile) {
    for (int64_t left = 0; left < columns; left += kTile) {
      Bits difference = 0;
      for (int64_t i = top; i < std::min(rows, top + kTile); ++i) {
        for (int64_t j = left; j < std::min(columns, left + kTile); ++j) {
          difference |= a.data<Bits>()[i * columns + j] ^ b.data<Bits>()[j * rows + i];
        }
      }
      if (difference != 0) return false;
    }
  }
  return true;
}

bool AreTransposes(const Tensor& a, const Tensor& b) {
  if (a.rank() != 2 || b.shape() != Shape{a.shape()[1], a.shape()[0]}) return false;
  if (IsHalf(a.dtype())) return IsTransposeOf<uint16_t>(a, b);
  return a.dtype() == kFloat32 ? IsTransposeOf<uint32_t>(a, b) : IsTransposeOf<uint64_t>(a, b);
}

std::string AddShapeOf(ModelEditor& editor, const std::string& name) {
  const Shape shape = editor.Floats(name).shape();
  return editor.AddTensor(absl::StrCat("/", name, "/shape"),
                          Tensor::FromInts({kInt64, {std::ssize(shape)}}, shape));
}

}  // namespace

bool JoinCopy(ModelEditor& editor, const std::string& copy, const std::string& original,
              bool transposed) {
  const Tensor a = editor.Floats(copy);
  const Tensor b = editor.Floats(original);
  if (!a || !b || copy == original || a.dtype() != b.dtype()) return false;
  if (transposed ? !AreTransposes(a, b) : BytesOf(a) != BytesOf(b)) return false;
  if (transposed || a.shape() == b.shape()) {
    editor.Compute(copy, transposed ? "Transpose" : "Identity", {original});
  } else {
    editor.Compute(copy, "Reshape", {original, AddShapeOf(editor, copy)});
  }
  return true;
}

std::string UnfoldExpansion(ModelEditor& editor, const std::string& name, absl::string_view wanted,
                            bool was_expanded) {
  const Tensor whole = editor.Floats(name);
  Tensor part = whole;
  const int axes = !IsFilled(whole) ? whole.rank() : was_expanded && whole.rank() > 1 ? 1 : 0;
  for (int axis = 0; axis < axes; ++axis) {
    if (part.shape()[axis] > 1 && RepeatsAlong(part, axis)) part = FirstAlong(part, axis);
  }
  if (part.size() == whole.size()) return name;
  std::string stored = editor.AddTensor(wanted, part);
  editor.Compute(name, "Expand", {stored, AddShapeOf(editor, name)});
  return stored;
}

std::string UnfoldLookup(ModelEditor& editor, const std::string& name) {
  const Tensor whole = editor.Floats(name);
  if (IsHalf(whole.dtype())) return name;
  absl::flat_hash_map<uint64_t, int64_t> places;
  std::vector<double> table;
  Ints picks;
  for (int64_t index = 0; index < whole.size(); ++index) {
    const double value = whole.DoubleAt(index);
    const auto [entry, added] = places.try_emplace(std::bit_cast<uint64_t>(value), table.size());
    if (added) table.push_back(value);
    if (table.size() > kMostFoldedElements || 2 * std::ssize(table) > whole.size()) return name;
    picks.push_back(entry->second);
  }
  // Numbers that were once stored in 16 bits are often equal by chance, and so are fresh ones.
  const Tensor values = Tensor::FromDoubles({whole.dtype(), {std::ssize(table)}}, table);
  const auto fits = [&](DType dtype) {
    return values.Cast(dtype).Cast(whole.dtype()).Identical(values);
  };
  if (table.size() < 3 || fits(kFloat16) || fits(kBFloat16)) return name;
  std::string stored = editor.AddTensor(name + ".table", values);
  editor.Compute(name, "Gather",
                 {stored, editor.AddTensor(absl::StrCat("/", name, "/picks"),
                                           Tensor::FromInts({kInt32, whole.shape()}, picks))});
  return stored;
}

std::string UnfoldExponential(ModelEditor& editor, const std::string& name,
                              absl::string_view wanted) {
  const Tensor powers = editor.Floats(name);
  std::vector<double> values = powers.ToDoubles();
  for (double& value : values) {
    value = std::log(value);
    if (!std::isfinite(value) || IsHalf(powers.dtype())) return name;
  }
  std::string stored = editor.AddTensor(wanted, Tensor::FromDoubles(powers.type(), values));
  editor.Compute(name, "Exp", {stored});
  return stored;
}

}  // namespace flatgrad::importers::onnx_format

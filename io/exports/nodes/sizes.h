// Turns numbers that differ between trials (trials.h) into nodes that compute them from the sizes
// of a run's own tensors. Internal; SizeIsBound is thrown where that cannot be done.
#pragma once

#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "io/exports/nodes/builder.h"

namespace flatgrad::exporting {

// An integer in each trial. One entry stands for all.
class Size {
 public:
  Size(int64_t fixed = 0);
  explicit Size(std::vector<int64_t> by_trial);
  Size(const Size&);
  Size& operator=(const Size&);
  ~Size();

  int64_t operator[](size_t trial) const { return by_trial_[is_fixed() ? 0 : trial]; }
  size_t trials() const { return by_trial_.size(); }
  bool is_fixed() const { return by_trial_.size() == 1; }
  int64_t Fixed() const;  // For a number that must be the same in all.
  int64_t least() const;
  int64_t most() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  bool operator==(const Size&) const = default;
  bool operator<(const Size& other) const { return by_trial_ < other.by_trial_; }

 private:
  std::vector<int64_t> by_trial_;
};
using Dims = std::vector<Size>;
using DimSpan = absl::Span<const Size>;

class Sizes {
 public:
  explicit Sizes(Builder& builder) : builder_(builder) {}

  // Tells a value's shape. Its sizes then serve for equal ones, and an input's before any other's.
  void Note(Value value, const Dims& shape);

  Value List(DimSpan sizes);  // int64[n]
  Value Reshaped(Value x, const Dims& shape);
  Value Expanded(Value x, DimSpan shape) { return Op("Expand", {x, List(shape)}); }
  Value Sliced(Value x, int64_t axis, const Size& start, const Size& count, int64_t step = 1);
  Value Constant(absl::Span<const Tensor> by_trial, const Dims& shape);

 private:
  struct Source {
    Value value;
    int64_t axis;
  };

  Value Known(const Size& size);  // Nothing if no value in sight has it.
  Value Derived(const Size& size);
  Value Number(const std::vector<double>& by_trial, DType dtype);
  // The first value that `fit` gives for a product of known sizes, which `compute` would add.
  using Fit = absl::FunctionRef<Value(const Size& product, absl::FunctionRef<Value()> compute)>;
  Value FindProduct(Fit fit);
  std::vector<Size> InSight();

  Builder& builder_;
  std::map<Size, std::vector<Source>> sources_;  // The latest last.
  std::map<int, Dims> shapes_;
  std::map<int, Value> reshaped_from_;
};

}  // namespace flatgrad::exporting

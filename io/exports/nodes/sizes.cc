#include "io/exports/nodes/sizes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/match.h"
#include "io/exports/traces/trials.h"

namespace flatgrad::exporting {
namespace {

__extension__ using Exact = __int128;

Size Combined(const Size& a, const Size& b, uint64_t (*combine)(uint64_t, uint64_t)) {
  std::vector<int64_t> results(std::max(a.trials(), b.trials()));
  for (size_t trial = 0; trial < results.size(); ++trial) {
    results[trial] = static_cast<int64_t>(combine(a[trial], b[trial]));
  }
  return Size(std::move(results));
}

// The trials in which it is least and most.
std::pair<size_t, size_t> EndsOf(const Size& size) {
  std::pair<size_t, size_t> ends;
  for (size_t trial = 0; trial < size.trials(); ++trial) {
    if (size[trial] < size[ends.first]) ends.first = trial;
    if (size[trial] > size[ends.second]) ends.second = trial;
  }
  return ends;
}

// y = (factor * x + offset) / divisor, rounded down.
struct Line {
  int64_t factor;
  int64_t offset;
  int64_t divisor;

  Value Of(Value x) const {
    if (factor != 1) x = x * x.builder->List({factor});
    if (offset != 0) x = x + x.builder->List({offset});
    return divisor == 1 ? x : x / x.builder->List({divisor});
  }
};

// If it rounds, the trials must leave no doubt about the offset.
std::optional<Line> LineThrough(const Size& x, const Size& y) {
  const auto [low, high] = EndsOf(x);
  const Exact run = Exact{x[high]} - x[low];
  const Exact rise = Exact{y[high]} - y[low];
  if (rise == 0 || std::max({run, rise, -rise}) > kMaxElements) return std::nullopt;
  const int64_t common = std::gcd(static_cast<int64_t>(run), static_cast<int64_t>(rise));
  for (const bool rounds : {false, true}) {
    const Exact factor = rounds ? 1 : rise / common;
    const Exact divisor = rounds ? (run + rise / 2) / rise : run / common;
    Exact least = divisor * y[0] - factor * x[0];
    Exact most = least;
    for (size_t trial = 0; trial < x.trials(); ++trial) {
      least = std::min(least, divisor * y[trial] - factor * x[trial]);
      most = std::max(most, divisor * y[trial] - factor * x[trial]);
    }
    if (most - least == (rounds ? divisor - 1 : 0) && (!rounds || y.least() >= 0)) {
      return Line{static_cast<int64_t>(factor), static_cast<int64_t>(most),
                  static_cast<int64_t>(divisor)};
    }
  }
  return std::nullopt;
}

// For lists such as 0, 1, 2, ... or 0, 0, 1, 1, ..., each of which is the start of the longest.
std::optional<Line> LineAlong(absl::Span<const Tensor> lists) {
  const Tensor& longest = *std::ranges::max_element(lists, {}, &Tensor::size);
  std::vector<int64_t> places(longest.size());
  std::iota(places.begin(), places.end(), 0);
  std::vector<int64_t> elements;
  for (const int64_t place : places) {
    elements.push_back(longest.IntAt(place));
    if (static_cast<double>(elements.back()) != longest.DoubleAt(place)) return std::nullopt;
  }
  const auto starts_it = [&](const Tensor& list) {
    return absl::StartsWith(BytesOf(longest), BytesOf(list));
  };
  if (!std::ranges::all_of(lists, starts_it)) return std::nullopt;
  return LineThrough(Size(std::move(places)), Size(std::move(elements)));
}

}  // namespace

Size::Size(int64_t fixed) : by_trial_{fixed} {}
Size::Size(const Size&) = default;
Size& Size::operator=(const Size&) = default;
Size::~Size() = default;

Size::Size(std::vector<int64_t> by_trial) : by_trial_(std::move(by_trial)) {
  if (least() == most()) by_trial_.resize(1);
}

int64_t Size::least() const { return std::ranges::min(by_trial_); }
int64_t Size::most() const { return std::ranges::max(by_trial_); }

// The last group that it follows is blamed, since the batch comes first.
int64_t Size::Fixed() const {
  for (size_t trial = trials(); trial-- > 0;) {
    if (by_trial_[trial] != by_trial_[0]) throw SizeIsBound{trial};
  }
  return by_trial_[0];
}

Size operator+(const Size& a, const Size& b) {
  return Combined(a, b, [](uint64_t x, uint64_t y) { return x + y; });
}
Size operator-(const Size& a, const Size& b) {
  return Combined(a, b, [](uint64_t x, uint64_t y) { return x - y; });
}
Size operator*(const Size& a, const Size& b) {
  return Combined(a, b, [](uint64_t x, uint64_t y) { return x * y; });
}

void Sizes::Note(Value value, const Dims& shape) {
  if (!shapes_.try_emplace(value.id, shape).second) return;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis].is_fixed()) continue;
    std::vector<Source>& sources = sources_[shape[axis]];
    const Builder::Slot* first = sources.empty() ? nullptr : &builder_.slots[sources[0].value.id];
    if (first == nullptr || first->step >= 0 || first->graph > 0) sources.push_back({value, axis});
  }
}

std::vector<Size> Sizes::InSight() {
  std::vector<Size> sizes;
  for (auto& [size, sources] : sources_) {
    while (!sources.empty() && !builder_.Sees(sources.back().value)) sources.pop_back();
    if (!sources.empty()) sizes.push_back(size);
  }
  return sizes;
}

Value Sizes::Known(const Size& size) {
  if (size.is_fixed()) return builder_.List({size[0]});
  if (std::ranges::count(InSight(), size) == 0) return {};
  const auto [value, axis] = sources_[size].back();
  return Op("Shape", {value}, {{"start", axis}, {"end", axis + 1}});
}

Value Sizes::FindProduct(Fit fit) {
  constexpr size_t kMostFactors = 4;  // A batch of volumes.
  constexpr size_t kMostProducts = 1 << 16;
  struct Product {
    Size size;
    Ints factors;
  };
  const std::vector<Size> known = InSight();
  std::deque<Product> products = {{1, {}}};
  for (size_t next = 0; next < products.size() && products.size() < kMostProducts; ++next) {
    const Product shorter = products[next];
    if (shorter.factors.size() == kMostFactors) break;
    for (int64_t last = next == 0 ? 0 : shorter.factors.back(); last < std::ssize(known); ++last) {
      Product& product = products.emplace_back(shorter);
      product.size = product.size * known[last];
      product.factors.push_back(last);
      const Value found = fit(product.size, [&] {
        Value result;
        for (const int64_t factor : product.factors) {
          result = result ? result * Known(known[factor]) : Known(known[factor]);
        }
        return result;
      });
      if (found) return found;
    }
  }
  return {};
}

Value Sizes::Derived(const Size& size) {
  if (const Value known = Known(size)) return known;
  const auto along_line = [&](const Size& wanted) {
    return FindProduct([&](const Size& product, absl::FunctionRef<Value()> compute) {
      const std::optional<Line> line = LineThrough(product, wanted);
      return line ? line->Of(compute()) : Value();
    });
  };
  if (const Value found = along_line(size)) return found;
  for (const Size& other : InSight()) {
    if (const Value found = along_line(size - other)) return found + Known(other);
    if (const Value found = along_line(size + other)) return found - Known(other);
  }
  return builder_.List({size.Fixed()});
}

Value Sizes::List(DimSpan sizes) {
  Ints fixed;
  Values pieces;
  for (const Size& size : sizes) {
    if (size.is_fixed()) {
      fixed.push_back(size[0]);
      continue;
    }
    if (!fixed.empty()) pieces.push_back(builder_.List(std::exchange(fixed, {})));
    pieces.push_back(Derived(size));
  }
  if (!fixed.empty() || pieces.empty()) pieces.push_back(builder_.List(fixed));
  return pieces.size() == 1 ? pieces[0]
                            : builder_.Add("Concat", pieces, {{"axis", 0}}, {kInt64})[0];
}

Value Sizes::Reshaped(Value x, const Dims& shape) {
  const auto has_shape = [&] { return shapes_.contains(x.id) && shapes_[x.id] == shape; };
  if (has_shape()) return x;
  if (reshaped_from_.contains(x.id)) x = reshaped_from_[x.id];
  if (has_shape()) return x;
  Ints sizes;
  for (const Size& size : shape) sizes.push_back(size.is_fixed() ? size[0] : -1);
  const Value y = std::ranges::count(sizes, -1) < 2 && std::ranges::count(sizes, 0) == 0
                      ? Reshape(x, sizes)
                      : Op("Reshape", {x, List(shape)}, {{"allowzero", 1}});
  reshaped_from_[y.id] = x;
  Note(y, shape);
  return y;
}

// ONNX counts a negative bound from the end, and cuts one that is past it.
Value Sizes::Sliced(Value x, int64_t axis, const Size& start, const Size& count, int64_t step) {
  const Size last = start + (count - 1) * step;
  Size first = start;
  Size end = last + (step > 0 ? 1 : -1);
  if (end == -1) end = INT64_MIN;
  if (shapes_.contains(x.id)) {
    const Size& size = shapes_[x.id][axis];
    if (step == 1 && count == size) return x;
    if (step > 0 && (last + step - size).least() >= 0) end = INT64_MAX;
    if (!first.is_fixed() && (first - size).is_fixed()) first = first - size;
  }
  if (step < 0 && (last + step).most() < 0) end = INT64_MIN;
  if (end.least() == -1) end.Fixed();
  return Op("Slice", {x, List({first}), List({end}), List({axis}), List({step})});
}

// A float is often a count, its inverse, or the root of either.
Value Sizes::Number(const std::vector<double>& by_trial, DType dtype) {
  const double tolerance = dtype == kFloat64 ? 1e-14 : 4e-7;  // A few roundings.
  for (const double power : {1.0, -1.0, 2.0, -2.0}) {
    const auto y = [&](size_t trial) { return std::pow(by_trial[trial], power); };
    const Value found = FindProduct([&](const Size& product, absl::FunctionRef<Value()> compute) {
      const auto x = [&](size_t trial) { return static_cast<double>(product[trial]); };
      const auto whole_if_near = [&](double number, double scale) {
        return std::abs(number - std::round(number)) <= tolerance * std::abs(scale)
                   ? std::round(number)
                   : number;
      };
      const auto [low, high] = EndsOf(product);
      const double slope = (y(high) - y(low)) / (x(high) - x(low));
      const double factor = whole_if_near(slope, slope);
      const double offset = whole_if_near(y(low) - factor * x(low), y(low));
      for (size_t trial = 0; trial < by_trial.size(); ++trial) {
        const double error = std::abs(factor * x(trial) + offset - y(trial));
        if (!(error <= tolerance * std::abs(y(trial))) ||
            (power * power > 1 && by_trial[trial] < 0))
          return Value();
      }
      Value result = Cast(compute(), dtype == kFloat64 ? kFloat64 : kFloat32);
      if (factor != 1) result = result * factor;
      if (offset != 0) result = result + offset;
      if (power * power > 1) result = Op("Sqrt", {result});
      return Cast(power < 0 ? 1 / result : result, dtype);
    });
    if (found) return found;
  }
  return {};
}

Value Sizes::Constant(absl::Span<const Tensor> by_trial, const Dims& shape) {
  constexpr int64_t kMostDerived = 64;  // Elements. A list of sizes has no more.
  const Tensor& first = by_trial[0];
  size_t other = by_trial.size();
  while (other > 0 && by_trial[other - 1].Identical(first)) --other;
  if (other == 0) return builder_.Constant(first.Resident());
  if (!std::ranges::all_of(shape, &Size::is_fixed)) {
    const std::optional<Line> line = shape.size() == 1 ? LineAlong(by_trial) : std::nullopt;
    if (!line) throw SizeIsBound{other - 1};
    return Cast(line->Of(Range(List(shape))), first.dtype());
  }
  if (first.size() > kMostDerived || first.dtype() == kBool) throw SizeIsBound{other - 1};
  Values elements;
  for (int64_t index = 0; index < first.size(); ++index) {
    std::vector<int64_t> integers;
    std::vector<double> numbers;
    for (const Tensor& tensor : by_trial) {
      integers.push_back(tensor.IntAt(index));
      numbers.push_back(tensor.DoubleAt(index));
    }
    if (!IsFloat(first.dtype())) {
      elements.push_back(Cast(List({Size(integers)}), first.dtype()));
    } else if (std::ranges::count(numbers, numbers[0]) == std::ssize(numbers)) {
      elements.push_back(
          builder_.Constant(Tensor::Scalar(first.dtype(), numbers[0]).Reshaped({1})));
    } else {
      elements.push_back(Number(numbers, first.dtype()));
    }
    if (!elements.back()) throw SizeIsBound{other - 1};
  }
  if (elements.size() > 1)
    elements = builder_.Add("Concat", elements, {{"axis", 0}}, {first.dtype()});
  return Reshaped(elements[0], shape);
}

}  // namespace flatgrad::exporting

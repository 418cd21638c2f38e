#include "ops/primitives/factorise.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <limits>
#include <numeric>

#include "base/memory.h"
#include "ops/primitives/factorise_lapack.h"

namespace flatgrad::primitives {
namespace {

using lapack::Routines;

// Beyond this, the sizes of LAPACK's workspaces overflow its 32-bit integers.
constexpr int64_t kMaxMatrixElements = int64_t{1} << 28;

constexpr int kFewRows = 16;  // Up to here, a column at a time is faster than recursion.

// LAPACK's getf2, whose calls of the BLAS cost a small matrix more than its arithmetic. `swaps`
// count from 1.
template <typename T>
void EliminateSmall(T* a, int n, int* swaps) {
  for (int j = 0; j < n; ++j) {
    T* const column = a + j * n;
    int pivot = j;
    for (int i = j + 1; i < n; ++i)
      pivot = std::abs(column[i]) > std::abs(column[pivot]) ? i : pivot;
    swaps[j] = pivot + 1;
    const T divisor = column[pivot];
    if (divisor == 0) continue;
    for (T* each = a; each < a + n * n; each += n) std::swap(each[j], each[pivot]);
    for (int i = j + 1; i < n; ++i) column[i] /= divisor;
    for (T* later = column + n; later < a + n * n; later += n) {
      const T factor = later[j];
      for (int i = j + 1; i < n; ++i) later[i] -= factor * column[i];
    }
  }
}

// The columns of a panel of QR, which is cut again into narrow ones.
constexpr int64_t kWidePanel = 64;
constexpr int64_t kNarrowPanel = 16;

// Applies the transpose of a factored panel's q to c. With its reflectors as the columns of v, q is
// 1 - v t v', where the inverse of t is the upper triangle of v' v, with 1 / scales on the
// diagonal.
template <typename T>
void Reflect(const Block<T>& panel, const T* scales, const Block<T>& c, T* room) {
  const int64_t width = panel.columns;
  const Block<T> v = ByColumns(room, panel.rows, width, panel.rows);
  const Block<T> inverse = ByColumns(&v(0, width), width, width, width);
  const Block<T> w = ByColumns(&inverse(0, width), width, c.columns, width);
  std::fill(room, &w(0, c.columns), T{0});
  for (int64_t j = 0; j < width; ++j) {
    if (scales[j] == 0) continue;  // It reflects nothing.
    std::copy(&panel(j, j), &panel(panel.rows, j), &v(j, j));
    v(j, j) = 1;
  }
  const BlasLoops<T>& loops = BlasLoops<T>::Get();
  loops.AddProduct(1, v.Transposed(), v, inverse);
  for (int64_t j = 0; j < width; ++j) inverse(j, j) = scales[j] == 0 ? 1 : 1 / scales[j];
  loops.AddProduct(1, v.Transposed(), c, w);
  loops.Apply({.lower = true, .unit = false, .solves = true}, inverse.Transposed(), w);
  loops.AddProduct(-1, v, w, c);
}

// Gives what LAPACK's geqrf does, with more of the work in large products. `room` holds a panel's
// width for each row and each column of a.
template <typename T>
void Triangularise(const Block<T>& a, T* scales, T* room, int64_t width = kWidePanel) {
  const int64_t count = std::min(a.rows, a.columns);
  if (count <= kNarrowPanel) {
    const int sizes[] = {static_cast<int>(a.rows), static_cast<int>(a.columns),
                         static_cast<int>(a.column_step)};
    int info = 0;
    return Routines<T>::kGeqr2(&sizes[0], &sizes[1], a.data, &sizes[2], scales, room, &info);
  }
  for (int64_t first = 0; first < count; first += width) {
    const Block<T> below = a.Rows(first, a.rows - first);
    const Block<T> panel = below.Columns(first, std::min(width, count - first));
    Triangularise(panel, scales + first, room, kNarrowPanel);
    const int64_t end = first + panel.columns;
    if (end < a.columns) Reflect(panel, scales + first, below.Columns(end, a.columns - end), room);
  }
}

// The sizes of one matrix, and its work. With no `room`, LAPACK is only asked how much it wants.
template <typename T>
class Job {
 public:
  Job(const Factorise& how, TypeSpan inputs, absl::Span<std::byte> room)
      : how_(how),
        m_(static_cast<int>(inputs[0].shape.back())),
        n_(static_cast<int>(inputs[0].shape.end()[-2])),
        k_(std::min(m_, n_)),
        room_(room) {}

  int64_t Measure() {
    const T* const nothing = nullptr;
    Factor(nothing, {});
    return used_;
  }

  // Returns LAPACK's `info`.
  int Factor(const T* a, std::array<T*, 3> results) {
    switch (how_.kind) {
      case Factoring::kCholesky:
        return measures() ? 0 : Cholesky(a, results[0]);
      case Factoring::kLu:
        return Lu(a, results[0], reinterpret_cast<int32_t*>(results[1]));
      case Factoring::kQr:
        return Qr(a, results[0], results[1]);
      case Factoring::kQrTriangle:
        return Qr(a, Take(int64_t{m_} * k_), results[0]);
      case Factoring::kSvd:
      case Factoring::kSingularValues:
        return Svd(a, results[0], results[1], results[2]);
      case Factoring::kEigen:
        return Eigen(a, results[0], results[1]);
      case Factoring::kRoot:
        if constexpr (sizeof(T) == 8) return Schur(a, results[0], results[1]);
        [[fallthrough]];
      default:
        return 0;
    }
  }

 private:
  bool measures() const { return room_.empty(); }

  template <typename U = T>
  U* Take(int64_t count) {
    const int64_t start = used_;
    used_ += RoundUp(count * sizeof(U), kAlignmentBytes);
    return measures() ? nullptr : reinterpret_cast<U*>(room_.data() + start);
  }

  T* Copy(const T* a, T* to) const {
    if (!measures()) std::copy_n(a, int64_t{m_} * n_, to);
    return to;
  }

  // Calls routine(work, size, info) with the rest of the room. A float may round the size that it
  // asks for down, hence the margin.
  template <typename Routine>
  int WithWork(const Routine& routine) {
    int info = 0;
    T wanted = 0;
    int size = -1;
    if (!measures()) size = static_cast<int>((std::ssize(room_) - used_) / sizeof(T));
    routine(measures() ? &wanted : reinterpret_cast<T*>(room_.data() + used_), &size, &info);
    if (measures()) Take(static_cast<int64_t>(wanted * (1 + 0x1p-20)) + 1);
    return info;
  }

  int Cholesky(const T* a, T* u) {
    int info = 0;
    (n_ <= kFewRows ? Routines<T>::kPotf2 : Routines<T>::kPotrf2)("U", &n_, Copy(a, u), &n_, &info,
                                                                  1);
    for (int64_t j = 0; j < n_; ++j) std::fill(u + j * n_ + j + 1, u + (j + 1) * n_, T{0});
    return info;
  }

  int Lu(const T* a, T* lu, int32_t* rows) {
    int* const swaps = Take<int>(n_);
    if (measures()) return 0;
    int info = 0;  // It tells of a zero pivot, which is no fault here.
    if (n_ <= kFewRows) {
      EliminateSmall(Copy(a, lu), n_, swaps);
    } else {
      Routines<T>::kGetrf2(&n_, &n_, Copy(a, lu), &n_, swaps, &info);
    }
    for (int i = 0; i < n_; ++i) std::swap(rows[i], rows[swaps[i] - 1]);
    return 0;
  }

  int Qr(const T* a, T* q, T* r) {
    const int inner = how_.full ? m_ : k_;
    T* const scales = Take(k_);
    T* const both = Copy(a, m_ >= n_ ? q : r);
    T* const room =
        Take(k_ <= kNarrowPanel ? n_ : std::min<int64_t>(kWidePanel, k_) * (int64_t{m_} + n_));
    if (!measures()) Triangularise(ByColumns(both, m_, n_, m_), scales, room);
    if (m_ < n_ && !measures()) std::copy_n(r, int64_t{m_} * m_, q);
    for (int64_t j = 0; j < n_ && !measures(); ++j) {
      const int64_t kept = std::min<int64_t>(j + 1, inner);
      if (m_ >= n_) std::copy_n(q + j * m_, kept, r + j * inner);
      std::fill_n(r + j * inner + kept, inner - kept, T{0});
    }
    if (how_.kind == Factoring::kQrTriangle) return 0;
    return WithWork([&](T* work, int* size, int* info) {
      Routines<T>::kOrgqr(&m_, &inner, &k_, q, &m_, scales, work, size, info);
    });
  }

  int Svd(const T* a, T* s, T* u, T* v) {
    T* const copy = Copy(a, Take(int64_t{m_} * n_));
    int* const integers = Take<int>(8 * int64_t{k_});
    const int v_rows = how_.full ? n_ : k_;
    const char* const job = how_.kind == Factoring::kSingularValues ? "N" : how_.full ? "A" : "S";
    return WithWork([&](T* work, int* size, int* info) {
      Routines<T>::kGesdd(job, &m_, &n_, copy, &m_, s, u, &m_, v, &v_rows, work, size, integers,
                          info, 1);
    });
  }

  // LAPACK gives a pair of conjugate vectors as their real part and then the first's imaginary
  // part.
  int Eigen(const T* a, T* values, T* vectors) {
    const int64_t n = n_;
    T* const copy = Copy(a, Take(n * n));
    T* const parts = Take(n * n);
    T* const real = Take(n);
    T* const imaginary = Take(n);
    const int failed = WithWork([&](T* work, int* size, int* info) {
      Routines<T>::kGeev("N", "V", &n_, copy, &n_, real, imaginary, nullptr, &n_, parts, &n_, work,
                         size, info, 1, 1);
    });
    for (int64_t j = 0; j < n && failed == 0 && !measures(); ++j) {
      const T part = imaginary[j];
      values[2 * j] = real[j];
      values[2 * j + 1] = part;
      const T* const pair = parts + (part < 0 ? j - 1 : j) * n;
      T largest = 0;  // LAPACK makes it real, but leaves its sign to chance.
      for (int64_t i = 0; i < n; ++i) {
        if ((part == 0 || pair[n + i] == 0) && std::abs(pair[i]) > std::abs(largest))
          largest = pair[i];
      }
      const T sign = largest < 0 ? -1 : 1;
      for (int64_t i = 0; i < n; ++i, vectors += 2) {
        vectors[0] = sign * pair[i];
        vectors[1] = part == 0 ? 0 : (part > 0 ? sign : -sign) * pair[n + i];
      }
    }
    return failed;
  }

  int Schur(const T* a, T* z, T* t) {
    T* const real = Take(n_);
    T* const imaginary = Take(n_);
    int selected = 0;
    return WithWork([&](T* work, int* size, int* info) {
      lapack::fg_dgees_("V", "N", nullptr, &n_, Copy(a, t), &n_, &selected, real, imaginary, z, &n_,
                        work, size, nullptr, info, 1, 1);
    });
  }

  const Factorise& how_;
  const int m_;
  const int n_;
  const int k_;
  absl::Span<std::byte> room_;
  int64_t used_ = 0;
};

// Where to cut a quasi-triangular matrix, but not through one of its blocks of two rows.
int64_t MiddleOf(const Block<double>& t) {
  const int64_t half = t.rows / 2;
  return t(half, half - 1) != 0 ? half + 1 : half;
}

// c becomes the x with a x + x b = c. Large ones are cut in two, so that products do the work.
void SolveSylvester(const BlasLoops<double>& loops, const Block<double>& a, const Block<double>& b,
                    const Block<double>& c) {
  constexpr int64_t kSmall = 16;
  if (a.rows > kSmall && a.rows >= b.rows) {
    const int64_t top = MiddleOf(a);
    const int64_t rest = a.rows - top;
    SolveSylvester(loops, a.Corner(top, rest), b, c.Rows(top, rest));
    loops.AddProduct(-1, a.Rows(0, top).Columns(top, rest), c.Rows(top, rest), c.Rows(0, top));
    return SolveSylvester(loops, a.Corner(0, top), b, c.Rows(0, top));
  }
  if (b.rows > kSmall) {
    const int64_t left = MiddleOf(b);
    const int64_t rest = b.rows - left;
    SolveSylvester(loops, a, b.Corner(0, left), c.Columns(0, left));
    loops.AddProduct(-1, c.Columns(0, left), b.Rows(0, left).Columns(left, rest),
                     c.Columns(left, rest));
    return SolveSylvester(loops, a, b.Corner(left, rest), c.Columns(left, rest));
  }
  const int sizes[] = {static_cast<int>(a.rows), static_cast<int>(b.rows),
                       static_cast<int>(c.column_step), 1};
  double scale = 1;  // Less only if x would overflow.
  int info = 0;
  lapack::fg_dtrsyl_("N", "N", &sizes[3], &sizes[0], &sizes[1], a.data, &sizes[2], b.data,
                     &sizes[2], c.data, &sizes[2], &scale, &info, 1, 1);
  for (int64_t i = 0; i < c.rows * c.columns && scale != 1; ++i) c(i % c.rows, i / c.rows) /= scale;
}

// A Schur form becomes its principal root. Returns false if an eigenvalue is below `least`.
bool TakeRoot(const BlasLoops<double>& loops, const Block<double>& t, double least) {
  if (t.rows == 1) {
    const double value = std::exchange(t(0, 0), std::sqrt(std::abs(t(0, 0))));
    return value >= least;
  }
  if (t.rows == 2 && t(1, 0) != 0) {  // Its two diagonal elements are equal.
    const double imaginary = std::sqrt(std::abs(t(0, 1))) * std::sqrt(std::abs(t(1, 0)));
    const double real = std::sqrt(std::complex(t(0, 0), imaginary)).real();
    t(0, 0) = t(1, 1) = real;
    t(0, 1) /= 2 * real;
    t(1, 0) /= 2 * real;
    return true;
  }
  const int64_t top = MiddleOf(t);
  const Block<double> first = t.Corner(0, top);
  const Block<double> second = t.Corner(top, t.rows - top);
  if (!TakeRoot(loops, first, least) || !TakeRoot(loops, second, least)) return false;
  SolveSylvester(loops, first, second, t.Rows(0, top).Columns(top, second.rows));
  return true;
}

template <typename T>
bool AllFinite(const T* x, int64_t count) {
  constexpr int64_t kGroup = 8;  // Of independent sums, which the compiler makes vectors.
  T sums[kGroup] = {};
  for (; count >= kGroup; count -= kGroup, x += kGroup) {
    for (int64_t i = 0; i < kGroup; ++i) sums[i] += x[i] * 0;
  }
  const auto is_finite = [](T value) { return std::isfinite(value); };
  return std::all_of(x, x + count, is_finite) && std::ranges::all_of(sums, is_finite);
}

}  // namespace

Attrs Factorise::Parameters() const {
  return {{"flags", Ints{static_cast<int>(kind), full, lower, unit, transposed, checks}},
          {"noise", noise}};
}

double Factorise::Flops(TypeSpan inputs) const {
  constexpr double kPasses[] = {0.5, 1,  4, 2,  24,
                                8,   64, 1, 64, 2};  // For each element and each row.
  const Shape& shape = inputs[0].shape;
  const auto rows = static_cast<double>(std::min(shape.back(), shape.end()[-2]));
  return static_cast<double>(inputs.back().size()) * kPasses[static_cast<int>(kind)] * (rows + 128);
}

Types Factorise::Infer(TypeSpan inputs) const {
  const TensorType& a = inputs[0];
  const int64_t m = a.shape.back();
  const int64_t n = a.shape.end()[-2];
  const int64_t k = std::min(m, n);
  const auto each = [&](IntSpan sizes) {
    TensorType type = {a.dtype, {a.shape.begin(), a.shape.end() - 2}};
    type.shape.insert(type.shape.end(), sizes.begin(), sizes.end());
    return type;
  };
  switch (kind) {
    case Factoring::kLu:
      return {a, {kInt32, each({n}).shape}};
    case Factoring::kQr:
      return {each({full ? m : k, m}), each({n, full ? m : k})};
    case Factoring::kQrTriangle:
      return {each({n, k})};
    case Factoring::kSvd:
      return {each({k}), each({full ? m : k, m}), each({n, full ? n : k})};
    case Factoring::kSingularValues:
      return {each({k})};
    case Factoring::kEigen:
      return {each({n, 2}), each({n, n, 2})};
    case Factoring::kRoot:
      return {a, a};
    default:
      return {inputs.back()};
  }
}

int64_t Factorise::CountOf(TypeSpan inputs) {
  return ElementCount(IntSpan(inputs[0].shape).first(inputs[0].shape.size() - 2));
}

int64_t Factorise::WorkBytes(TypeSpan inputs) const {
  const Shape& shape = inputs[0].shape;
  const int64_t longer = std::max(shape.back(), shape.end()[-2]);
  const int64_t other = full ? longer : std::min(shape.back(), shape.end()[-2]);
  Require(other <= kMaxMatrixElements / longer, "a matrix of ", longer, " by ", other,
          " is over the limit of ", kMaxMatrixElements, " elements for a factorisation");
  return kAlignmentBytes + VisitFloat(inputs[0].dtype, [&]<typename T>(T) {
           return Job<T>(*this, inputs, {}).Measure();
         });
}

template <typename T>
void Factorise::Run(const Arrays& arrays, int64_t index, const BlasLoops<T>& loops,
                    absl::Span<std::byte> work) const {
  const int64_t count = CountOf(arrays.input_types);
  const int64_t n = arrays.input_types[0].shape.back();
  const int64_t size = arrays.input_types[0].size() / count;
  const T* const a = arrays.input<T>(0) + index * size;
  std::array<T*, 3> results = {};
  std::array<int64_t, 3> sizes = {};
  for (size_t i = 0; i < arrays.output_types.size(); ++i) {
    const TensorType& type = arrays.output_types[i];
    results[i] = reinterpret_cast<T*>(arrays.outputs[i] + type.bytes() / count * index);
    if (IsFloat(type.dtype)) sizes[i] = type.size() / count;
  }
  const auto refuse = [&](const char* fault) {
    Refuse(count > 1 ? absl::StrCat("matrix ", index, " of a") : "a", fault);
  };
  if (arrays.input_types.size() > 1)
    std::copy_n(arrays.input<T>(1) + index * sizes[0], sizes[0], results[0]);
  const Block<T> matrix = ByColumns(a, n, n, n);
  if (kind == Factoring::kSubstitute) {
    const Block<T> meant = transposed ? matrix : matrix.Transposed();
    for (int64_t i = 0; i < n && checks; ++i) {
      T before = 0;
      for (int64_t j = 0; j < i && noise > 0; ++j)
        before = std::max(before, std::abs(lower ? meant(i, j) : meant(j, i)));
      if (std::abs(matrix(i, i)) <= noise * before) refuse(" is singular: its rank is not full");
    }
    const int64_t columns = sizes[0] / n;
    return loops.Apply({lower, unit, /*solves=*/true}, meant,
                       ByColumns(results[0], columns, n, columns).Transposed());
  }
  if (kind == Factoring::kLu)
    std::iota(reinterpret_cast<int32_t*>(results[1]), reinterpret_cast<int32_t*>(results[1]) + n,
              0);
  if (!AllFinite(a, size)) {
    for (int i = 0; i < 3; ++i)
      std::fill_n(results[i], sizes[i], std::numeric_limits<T>::quiet_NaN());
    return;
  }
  if (Job<T>(*this, arrays.input_types, work).Factor(a, results) != 0) {
    refuse(kind == Factoring::kCholesky
               ? " is not positive definite. If it should be, add a little to its diagonal."
               : " could not be factorised: the iteration does not converge");
  }
  if constexpr (sizeof(T) == 8) {
    if (kind == Factoring::kSylvester)
      SolveSylvester(loops, matrix, matrix, ByColumns(results[0], n, n, n));
    if (kind != Factoring::kRoot) return;
    const auto [low, high] = std::minmax_element(results[1], results[1] + size);
    if (!TakeRoot(loops, ByColumns(results[1], n, n, n), -noise * std::max(-*low, *high)))
      refuse(" has a negative eigenvalue, and so no principal root");
  }
}

template void Factorise::Run(const Arrays&, int64_t, const BlasLoops<float>&,
                             absl::Span<std::byte>) const;
template void Factorise::Run(const Arrays&, int64_t, const BlasLoops<double>&,
                             absl::Span<std::byte>) const;

void Factorise::Reference(const Arrays& arrays) const {
  std::vector<std::byte> work(WorkBytes(arrays.input_types));
  VisitFloat(arrays.input_types[0].dtype, [&]<typename T>(T) {
    const BlasLoops<T> loops;
    for (int64_t index = 0; index < CountOf(arrays.input_types); ++index)
      Run(arrays, index, loops, absl::MakeSpan(work));
  });
}

}  // namespace flatgrad::primitives

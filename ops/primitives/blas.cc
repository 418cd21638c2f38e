#include "ops/primitives/blas.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "base/memory.h"
#include "base/refusal.h"

namespace flatgrad::primitives {
namespace {

// Where a recursion cuts a triangle, so that its small ones are whole.
template <typename T>
int64_t HalfOf(int64_t size) {
  return RoundUp(size / 2, BlasLoops<T>::kSmallTriangle);
}

// One triangle of c += factor a a'.
template <typename T>
void AddSquare(bool lower, T factor, const Block<T>& a, const Block<T>& c) {
  constexpr int64_t kSmall = BlasLoops<T>::kSmallTriangle;
  const int64_t n = c.rows;
  if (n <= kSmall) {
    T room[kSmall * kSmall];
    std::fill_n(room, n * n, T{0});
    const Block<T> whole = ByColumns(room, n, n, n);
    BlasLoops<T>::Get().AddProduct(factor, a, a.Transposed(), whole);
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = lower ? j : 0; i < (lower ? n : j + 1); ++i) c(i, j) += whole(i, j);
    }
    return;
  }
  const int64_t half = HalfOf<T>(n);
  const Block<T> top = a.Rows(0, half);
  const Block<T> bottom = a.Rows(half, n - half);
  AddSquare(lower, factor, top, c.Corner(0, half));
  BlasLoops<T>::Get().AddProduct(
      factor, bottom, top.Transposed(),
      (lower ? c : c.Transposed()).Rows(half, n - half).Columns(0, half));
  AddSquare(lower, factor, bottom, c.Corner(half, n - half));
}

// Fortran passes everything by address, and a flag as a word of which the first letter counts.
using Size = const int*;
using Flag = const char*;

bool Is(Flag flag, char capital) { return (*flag & ~0x20) == capital; }

template <typename T>
Block<T> Operand(Flag transposed, const T* data, int64_t rows, int64_t columns, Size step) {
  return Is(transposed, 'N') ? ByColumns(data, rows, columns, *step)
                             : ByColumns(data, columns, rows, *step).Transposed();
}

// As a column. With a negative step, it starts from its end.
template <typename T>
Block<T> Vector(const T* data, int64_t count, Size step) {
  return {const_cast<T*>(data) + (*step < 0 ? (1 - count) * *step : 0), count, 1, *step, 1};
}

// A factor of 0 overwrites, since the block may be uninitialised.
template <typename T>
void Scale(T factor, const Block<T>& x) {
  if (factor == 1) return;
  for (int64_t j = 0; j < x.columns; ++j) {
    T* const column = &x(0, j);
    if (x.row_step != 1) {
      for (int64_t i = 0; i < x.rows; ++i) x(i, j) = factor == 0 ? 0 : factor * x(i, j);
    } else if (factor == 0) {
      std::fill_n(column, x.rows, T{0});
    } else {
      for (int64_t i = 0; i < x.rows; ++i) column[i] *= factor;
    }
  }
}

template <typename T>
void Gemm(Flag transpose_a, Flag transpose_b, Size m, Size n, Size k, const T* alpha, const T* a,
          Size a_step, const T* b, Size b_step, const T* beta, T* c, Size c_step) {
  const Block<T> result = ByColumns(c, *m, *n, *c_step);
  Scale(*beta, result);
  BlasLoops<T>::Get().AddProduct(*alpha, Operand(transpose_a, a, *m, *k, a_step),
                                 Operand(transpose_b, b, *k, *n, b_step), result);
}

template <typename T>
void Gemv(Flag transpose, Size m, Size n, const T* alpha, const T* a, Size a_step, const T* x,
          Size x_step, const T* beta, T* y, Size y_step) {
  if (*m == 0 || *n == 0) return;
  const Block<T> stored = ByColumns(a, *m, *n, *a_step);
  const Block<T> matrix = Is(transpose, 'N') ? stored : stored.Transposed();
  const Block<T> result = Vector(y, matrix.rows, y_step);
  Scale(*beta, result);
  BlasLoops<T>::Get().AddProduct(*alpha, matrix, Vector(x, matrix.columns, x_step), result);
}

template <typename T>
void Ger(Size m, Size n, const T* alpha, const T* x, Size x_step, const T* y, Size y_step, T* a,
         Size a_step) {
  BlasLoops<T>::Get().AddProduct(*alpha, Vector(x, *m, x_step), Vector(y, *n, y_step).Transposed(),
                                 ByColumns(a, *m, *n, *a_step));
}

template <typename T>
void Syrk(Flag part, Flag transpose, Size n, Size k, const T* alpha, const T* a, Size a_step,
          const T* beta, T* c, Size c_step) {
  FLATGRAD_CHECK(*beta == 1);  // As in potrf2, its only caller.
  AddSquare(Is(part, 'L'), *alpha, Operand(transpose, a, *n, *k, a_step),
            ByColumns(c, *n, *n, *c_step));
}

// A triangle on the right of b is its transpose on the left of b'.
template <typename T>
void Triangular(bool solves, Flag side, Flag part, Flag transpose, Flag diagonal, Size m, Size n,
                const T* alpha, const T* a, Size a_step, T* b, Size b_step) {
  const bool left = Is(side, 'L');
  const bool flips = Is(transpose, 'N') != left;
  const Block<T> operand = ByColumns(b, *m, *n, *b_step);
  const Block<T> stored = ByColumns(a, left ? *m : *n, left ? *m : *n, *a_step);
  Scale(*alpha, operand);
  BlasLoops<T>::Get().Apply({Is(part, 'L') != flips, Is(diagonal, 'U'), solves},
                            flips ? stored.Transposed() : stored,
                            left ? operand : operand.Transposed());
}

template <typename T>
void Trmv(Flag part, Flag transpose, Flag diagonal, Size n, const T* a, Size a_step, T* x,
          Size x_step) {
  BlasLoops<T>::Get().Apply(
      {Is(part, 'L') == Is(transpose, 'N'), Is(diagonal, 'U'), /*solves=*/false},
      Operand(transpose, a, *n, *n, a_step), Vector(x, *n, x_step));
}

template <typename T, typename Visit>
void ForPairs(Size count, const T* x, Size x_step, const T* y, Size y_step, const Visit& visit) {
  const Block<T> first = Vector(x, *count, x_step);
  const Block<T> second = Vector(y, *count, y_step);
  for (int64_t i = 0; i < first.rows; ++i) visit(first(i, 0), second(i, 0));
}

template <typename T>
void Copy(Size count, const T* x, Size x_step, T* y, Size y_step) {
  if (*x_step == 1 && *y_step == 1) return void(std::copy_n(x, *count, y));
  ForPairs(count, x, x_step, y, y_step, [](T from, T& to) { to = from; });
}

// From 1.
template <typename T>
int Largest(Size count, const T* x, Size step) {
  int found = std::min(*count, 1);
  T largest = 0;
  for (int i = 0; i < *count; ++i) {
    const T size = std::abs(x[int64_t{i} * *step]);
    if (size > largest) std::tie(largest, found) = std::pair(size, i + 1);
  }
  return found;
}

template <typename T>
T Norm(Size count, const T* x, Size step) {
  const auto sum_of_squares = [&](double factor) {
    double sums[2] = {};
    for (int i = 0; i < *count; ++i) {
      const double term = factor * x[int64_t{i} * *step];
      sums[0] = std::exchange(sums[1], sums[0] + term * term);
    }
    return sums[0] + sums[1];
  };
  const double plain = sum_of_squares(1);
  if (plain > 0x1p-900 && plain < 0x1p900) return static_cast<T>(std::sqrt(plain));
  const double factor = plain < 1 ? 0x1p600 : 0x1p-600;
  return static_cast<T>(std::sqrt(sum_of_squares(factor)) / factor);
}

}  // namespace

template <typename T>
void BlasLoops<T>::AddProduct(T factor, const Block<T>& a, const Block<T>& b,
                              const Block<T>& c) const {
  for (int64_t j = 0; j < c.columns; ++j) {
    for (int64_t i = 0; i < c.rows; ++i) {
      T sum = 0;
      for (int64_t k = 0; k < a.columns; ++k) sum += a(i, k) * b(k, j);
      c(i, j) += factor * sum;
    }
  }
}

// A solution needs the new rows beside the diagonal, and a product the old ones.
template <typename T>
void BlasLoops<T>::ApplySmall(Triangle triangle, const Block<T>& a, const Block<T>& b) const {
  const int64_t n = a.rows;
  for (int64_t step = 0; step < n; ++step) {
    const int64_t i = triangle.lower == triangle.solves ? step : n - 1 - step;
    const T own = triangle.unit ? 1 : a(i, i);
    for (int64_t j = 0; j < b.columns; ++j) {
      T sum = 0;
      for (int64_t k = triangle.lower ? 0 : i + 1; k < (triangle.lower ? i : n); ++k)
        sum += a(i, k) * b(k, j);
      b(i, j) = triangle.solves ? (b(i, j) - sum) / own : b(i, j) * own + sum;
    }
  }
}

template <typename T>
void BlasLoops<T>::Apply(Triangle triangle, const Block<T>& a, const Block<T>& b) const {
  if (a.rows <= kSmallTriangle) return ApplySmall(triangle, a, b);
  // One part of b follows from itself alone, and the other needs both.
  std::pair<int64_t, int64_t> alone = {0, HalfOf<T>(a.rows)};
  std::pair<int64_t, int64_t> other = {alone.second, a.rows - alone.second};
  if (!triangle.lower) std::swap(alone, other);
  const auto recurse = [&](std::pair<int64_t, int64_t> part) {
    Apply(triangle, a.Corner(part.first, part.second), b.Rows(part.first, part.second));
  };
  recurse(triangle.solves ? alone : other);
  AddProduct(triangle.solves ? -1 : 1,
             a.Rows(other.first, other.second).Columns(alone.first, alone.second),
             b.Rows(alone.first, alone.second), b.Rows(other.first, other.second));
  recurse(triangle.solves ? other : alone);
}

template class BlasLoops<float>;
template class BlasLoops<double>;

// The names by which cmake/lapack.cmake makes LAPACK call these. The lengths of flags, which
// Fortran passes last, are not read.
// NOLINTBEGIN(readability-identifier-naming,bugprone-macro-parentheses)
#define FLATGRAD_BLAS(p, T)                                                                     \
  void fg_##p##gemm_(Flag ta, Flag tb, Size m, Size n, Size k, T* alpha, T* a, Size as, T* b,   \
                     Size bs, T* beta, T* c, Size cs) {                                         \
    Gemm(ta, tb, m, n, k, alpha, a, as, b, bs, beta, c, cs);                                    \
  }                                                                                             \
  void fg_##p##gemv_(Flag t, Size m, Size n, T* alpha, T* a, Size as, T* x, Size xs, T* beta,   \
                     T* y, Size ys) {                                                           \
    Gemv(t, m, n, alpha, a, as, x, xs, beta, y, ys);                                            \
  }                                                                                             \
  void fg_##p##ger_(Size m, Size n, T* alpha, T* x, Size xs, T* y, Size ys, T* a, Size as) {    \
    Ger(m, n, alpha, x, xs, y, ys, a, as);                                                      \
  }                                                                                             \
  void fg_##p##syrk_(Flag part, Flag t, Size n, Size k, T* alpha, T* a, Size as, T* beta, T* c, \
                     Size cs) {                                                                 \
    Syrk(part, t, n, k, alpha, a, as, beta, c, cs);                                             \
  }                                                                                             \
  void fg_##p##trmm_(Flag side, Flag part, Flag t, Flag unit, Size m, Size n, T* alpha, T* a,   \
                     Size as, T* b, Size bs) {                                                  \
    Triangular(false, side, part, t, unit, m, n, alpha, a, as, b, bs);                          \
  }                                                                                             \
  void fg_##p##trsm_(Flag side, Flag part, Flag t, Flag unit, Size m, Size n, T* alpha, T* a,   \
                     Size as, T* b, Size bs) {                                                  \
    Triangular(true, side, part, t, unit, m, n, alpha, a, as, b, bs);                           \
  }                                                                                             \
  void fg_##p##trmv_(Flag part, Flag t, Flag unit, Size n, T* a, Size as, T* x, Size xs) {      \
    Trmv(part, t, unit, n, a, as, x, xs);                                                       \
  }                                                                                             \
  void fg_##p##scal_(Size n, T* alpha, T* x, Size xs) { Scale(*alpha, Vector(x, *n, xs)); }     \
  void fg_##p##copy_(Size n, T* x, Size xs, T* y, Size ys) { Copy(n, x, xs, y, ys); }           \
  void fg_##p##swap_(Size n, T* x, Size xs, T* y, Size ys) {                                    \
    ForPairs(n, x, xs, y, ys, [](T& u, T& v) { std::swap(u, v); });                             \
  }                                                                                             \
  void fg_##p##axpy_(Size n, T* alpha, T* x, Size xs, T* y, Size ys) {                          \
    ForPairs(n, x, xs, y, ys, [factor = *alpha](T u, T& v) { v += factor * u; });               \
  }                                                                                             \
  void fg_##p##rot_(Size n, T* x, Size xs, T* y, Size ys, T* cosine, T* sine) {                 \
    ForPairs(n, x, xs, y, ys, [c = *cosine, s = *sine](T& u, T& v) {                            \
      std::tie(u, v) = std::pair(c * u + s * v, c * v - s * u);                                 \
    });                                                                                         \
  }                                                                                             \
  T fg_##p##dot_(Size n, T* x, Size xs, T* y, Size ys) {                                        \
    T sum = 0;                                                                                  \
    ForPairs(n, x, xs, y, ys, [&](T u, T v) { sum += u * v; });                                 \
    return sum;                                                                                 \
  }                                                                                             \
  T fg_##p##asum_(Size n, T* x, Size xs) {                                                      \
    T sum = 0;                                                                                  \
    ForPairs(n, x, xs, x, xs, [&](T u, T) { sum += std::abs(u); });                             \
    return sum;                                                                                 \
  }                                                                                             \
  T fg_##p##nrm2_(Size n, T* x, Size xs) { return Norm(n, x, xs); }                             \
  int fg_i##p##amax_(Size n, T* x, Size xs) { return Largest(n, x, xs); }

extern "C" {

FLATGRAD_BLAS(s, float)
FLATGRAD_BLAS(d, double)

// A routine has found fault with an argument, such as a NaN that an overflow has left. It returns.
void fg_xerbla_() {}

// All that LAPACK needs of Fortran's runtime, to join two flags.
void fg_gfortran_concat_string(size_t room, char* joined, size_t first_size, const char* first,
                               size_t second_size, const char* second) {
  FLATGRAD_CHECK(room == first_size + second_size);
  std::copy_n(second, second_size, std::copy_n(first, first_size, joined));
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,bugprone-macro-parentheses)

}  // namespace flatgrad::primitives

#include "backends/cpu/kernels/blas_loops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/blas_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

#ifndef FLATGRAD_BLAS_VECTORS_
#define FLATGRAD_BLAS_VECTORS_
template <typename T>
struct flatgrad::kernels::FastBlasLoops<T>::Vectors {
  // The columns of b that `apply` takes at a time: 8 vectors of AVX2.
  static constexpr int64_t kStrip = 256 / sizeof(T);

  void (*scale)(T factor, T* x, int64_t count);
  // y += factor a x, where a's columns and y are dense.
  void (*add_columns)(T factor, const Block& a, const Block& x, T* y);
  // ApplySmall for a b whose rows are kStrip apart.
  void (*apply)(primitives::Triangle triangle, const Block& a, T* b, int64_t columns);
};
#endif

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using primitives::Block;

// `count` is whole vectors.
template <typename T>
void Scale(T factor, T* x, int64_t count) {
  const hn::ScalableTag<T> d;
  for (int64_t at = 0; at < count; at += kLanesOf<T>)
    hn::StoreU(hn::Mul(hn::Set(d, factor), hn::LoadU(d, x + at)), d, x + at);
}

template <int kCount, typename T>
HWY_INLINE void AddSomeColumns(T factor, const Block<T>& a, const Block<T>& x, int64_t first,
                               T* y) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> weights[kCount];
  for (int j = 0; j < kCount; ++j) weights[j] = hn::Set(d, factor * x(first + j, 0));
  const T* const columns = a.data + first * a.column_step;
  const int64_t step = a.column_step;
  const int64_t rows = a.rows;
  int64_t at = 0;
  for (; at + kLanesOf<T> <= rows; at += kLanesOf<T>) {
    auto sum = hn::LoadU(d, y + at);
    for (int j = 0; j < kCount; ++j)
      sum = hn::MulAdd(weights[j], hn::LoadU(d, columns + j * step + at), sum);
    hn::StoreU(sum, d, y + at);
  }
  if (at == rows) return;
  auto sum = LoadPartial(d, y + at, rows - at);
  for (int j = 0; j < kCount; ++j)
    sum = hn::MulAdd(weights[j], LoadPartial(d, columns + j * step + at, rows - at), sum);
  StorePartial(sum, d, y + at, rows - at);
}

template <typename T>
void AddColumns(T factor, const Block<T>& a, const Block<T>& x, T* y) {
  int64_t first = 0;
  for (; first + 4 <= a.columns; first += 4) AddSomeColumns<4>(factor, a, x, first, y);
  for (; first < a.columns; ++first) AddSomeColumns<1>(factor, a, x, first, y);
}

template <typename T>
void Apply(primitives::Triangle triangle, const Block<T>& a, T* b, int64_t columns) {
  constexpr int64_t kStrip = FastBlasLoops<T>::Vectors::kStrip;
  constexpr int kCount = std::min<int64_t>(8, kStrip / kLanesOf<T>);
  const hn::ScalableTag<T> d;
  const int64_t n = a.rows;
  for (T* const end = b + columns; b < end; b += kCount * kLanesOf<T>) {
    for (int64_t step = 0; step < n; ++step) {
      const int64_t i = triangle.lower == triangle.solves ? step : n - 1 - step;
      hn::Vec<decltype(d)> sums[kCount];
      for (auto& sum : sums) sum = hn::Zero(d);
      for (int64_t k = triangle.lower ? 0 : i + 1; k < (triangle.lower ? i : n); ++k) {
        const auto weight = hn::Set(d, a(i, k));
        for (int j = 0; j < kCount; ++j)
          sums[j] = hn::MulAdd(weight, hn::Load(d, b + k * kStrip + j * kLanesOf<T>), sums[j]);
      }
      const auto own = hn::Set(d, triangle.unit ? 1 : a(i, i));
      for (int j = 0; j < kCount; ++j) {
        T* const at = b + i * kStrip + j * kLanesOf<T>;
        const auto old = hn::Load(d, at);
        hn::Store(
            triangle.solves ? hn::Div(hn::Sub(old, sums[j]), own) : hn::MulAdd(old, own, sums[j]),
            d, at);
      }
    }
  }
}

template <typename T>
constexpr typename FastBlasLoops<T>::Vectors kVectors = {Scale<T>, AddColumns<T>, Apply<T>};

std::pair<const FastBlasLoops<float>::Vectors*, const FastBlasLoops<double>::Vectors*>
FindBlasVectors() {
  return {&kVectors<float>, &kVectors<double>};
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {
namespace {

constexpr int64_t kPlainWork = 48;        // Multiply-adds, up to which a plain loop is faster.
constexpr int64_t kSharedWork = 1 << 19;  // Those of a product that is worth two threads,
constexpr int64_t kSharedElements = 1
                                    << 15;  // and the elements of a matrix that is only read once.
constexpr int64_t kDepth = 256;             // Of a packed block, which stays in the L2 cache.
constexpr int64_t kColumns = 128;
constexpr int64_t kGathered = 2048;  // Elements of a vector that lie on the stack.

template <typename T>
Matrix<T> AsMatrix(const primitives::Block<T>& x) {
  return {x.data, {x.row_step, x.column_step}};
}

// The shape of `to` counts.
template <typename T>
void CopyBlock(const primitives::Block<T>& from, const primitives::Block<T>& to) {
  if (from.column_step == 1 && to.column_step == 1 && to.columns > 1) {
    for (int64_t i = 0; i < to.rows; ++i) std::copy_n(&from(i, 0), to.columns, &to(i, 0));
    return;
  }
  for (int64_t j = 0; j < to.columns; ++j) {
    for (int64_t i = 0; i < to.rows; ++i) to(i, j) = from(i, j);
  }
}

}  // namespace

HWY_EXPORT(FindBlasVectors);

template <typename T>
int64_t FastBlasLoops<T>::ScratchBytes(int64_t longest) {
  // Where its iteration fails on a small matrix, LAPACK tries again on a copy with 49 rows.
  const int64_t depth = std::clamp<int64_t>(longest, 64, kDepth);
  return RoundUp((depth * kColumns + GemmGeometry::LeftElements(depth)) * sizeof(T),
                 kAlignmentBytes);
}

template <typename T>
FastBlasLoops<T>::FastBlasLoops(const Workers& workers)
    : workers_(workers),
      blocks_(FindGemmBlocks<T>()),
      vectors_(*std::get<sizeof(T) / 8>(HWY_DYNAMIC_DISPATCH(FindBlasVectors)())) {}

template <typename T>
void FastBlasLoops<T>::AddProduct(T factor, const Block& a, const Block& b, const Block& c) const {
  if (c.rows * c.columns * a.columns <= kPlainWork)
    return primitives::BlasLoops<T>::AddProduct(factor, a, b, c);
  if (c.columns == 1) return AddToColumn(factor, a, b, c);
  if (c.rows == 1) return AddToColumn(factor, b.Transposed(), a.Transposed(), c.Transposed());
  if (c.column_step == 1) return AddToRows(factor, a, b, c);
  AddToRows(factor, b.Transposed(), a.Transposed(), c.Transposed());
}

template <typename T>
void FastBlasLoops<T>::AddToColumn(T factor, const Block& a, const Block& x, const Block& y) const {
  constexpr int64_t kRowsOfDots = 64;
  const bool shares = a.rows * a.columns >= kSharedElements;
  if (a.column_step == 1 && a.columns > 1) {
    T gathered[kGathered];
    for (int64_t first = 0; first < a.columns; first += kGathered) {
      const int64_t depth = std::min(kGathered, a.columns - first);
      for (int64_t i = 0; i < depth; ++i) gathered[i] = factor * x(first + i, 0);
      const auto dots = [&](int64_t begin, int64_t end, std::byte*) {
        blocks_.dots({gathered, {0, 1}}, AsMatrix(a).From(begin, first), &y(begin, 0),
                     {0, y.row_step}, 1, end - begin, depth, /*accumulate=*/true);
      };
      workers_.ForRanges(a.rows, shares ? kRowsOfDots : a.rows, dots);
    }
    return;
  }
  if (a.row_step != 1) return primitives::BlasLoops<T>::AddProduct(factor, a, x, y);
  // Each element is summed in the same order, however the rows are cut.
  const int64_t grain = RoundUp(DivideRoundingUp(a.rows, shares ? workers_.threads() : 1), 16);
  workers_.ForRanges(a.rows, std::min(grain, kGathered),
                     [&](int64_t begin, int64_t end, std::byte*) {
                       alignas(kAlignmentBytes) T sums[kGathered];
                       const Block dense = primitives::ByColumns(sums, end - begin, 1, 0);
                       CopyBlock(y.Rows(begin, dense.rows), dense);
                       vectors_.add_columns(factor, a.Rows(begin, dense.rows), x, sums);
                       CopyBlock(dense, y.Rows(begin, dense.rows));
                     });
}

// c's rows are dense. Its parts follow from the shapes alone, and each packs its own columns of b.
template <typename T>
void FastBlasLoops<T>::AddToRows(T factor, const Block& a, const Block& b, const Block& c) const {
  constexpr int64_t kEnoughParts = 8;
  constexpr int64_t kLeastRows = 96;  // Of a part, so that packing takes a small share of its time.
  const bool shares = c.rows * c.columns * a.columns >= kSharedWork;
  const int64_t width =
      shares && c.columns < 4 * kColumns && c.rows < 2 * kLeastRows ? kColumns / 2 : kColumns;
  const int64_t strips = DivideRoundingUp(c.columns, width);
  const int64_t bands = std::clamp<int64_t>(c.rows / kLeastRows, 1,
                                            shares ? DivideRoundingUp(kEnoughParts, strips) : 1);
  const int64_t height = RoundUp(DivideRoundingUp(c.rows, bands), blocks_.tile_rows);
  const auto multiply = [&](int64_t begin, int64_t end, std::byte* scratch) {
    T* const packed = reinterpret_cast<T*>(scratch);
    for (int64_t part = begin; part < end; ++part) {
      const int64_t row = part / strips * height;
      const int64_t column = part % strips * width;
      const int64_t rows = std::min(height, c.rows - row);
      const int64_t columns = std::min(width, c.columns - column);
      for (int64_t first = 0; first < a.columns && rows > 0; first += kDepth) {
        const int64_t depth = std::min(kDepth, a.columns - first);
        const Panels<T> panels =
            blocks_.pack(AsMatrix(b).From(first, column), depth, columns, packed);
        if (factor != 1) vectors_.scale(factor, packed, blocks_.PackedElements(depth, columns));
        const Matrix<T> left = AsMatrix(a).From(row, first);
        if (a.row_step == 1 && depth > 8) {
          blocks_.multiply_packing_left(left, panels, &c(row, column), c.row_step, rows, columns,
                                        depth, /*accumulate=*/true, packed + depth * kColumns);
        } else {
          blocks_.multiply(left, panels, &c(row, column), c.row_step, rows, columns, depth,
                           /*accumulate=*/true);
        }
      }
    }
  };
  workers_.ForRanges(bands * strips, shares ? 1 : strips, multiply);
}

template <typename T>
void FastBlasLoops<T>::ApplySmall(primitives::Triangle triangle, const Block& a,
                                  const Block& b) const {
  constexpr int64_t kStrip = Vectors::kStrip;
  if (a.rows == 1 && triangle.unit) return;
  if (b.columns < 4) return primitives::BlasLoops<T>::ApplySmall(triangle, a, b);
  const auto apply = [&](int64_t begin, int64_t end, std::byte*) {
    alignas(kAlignmentBytes) T room[primitives::BlasLoops<T>::kSmallTriangle * kStrip];
    for (; begin < end; begin += kStrip) {
      const Block strip = {room, a.rows, std::min(kStrip, end - begin), kStrip, 1};
      if (strip.columns < kStrip) std::fill_n(room, a.rows * kStrip, T{0});
      CopyBlock(b.Columns(begin, strip.columns), strip);
      vectors_.apply(triangle, a, room, strip.columns);
      CopyBlock(strip, b.Columns(begin, strip.columns));
    }
  };
  workers_.ForRanges(b.columns, a.rows < 16 ? b.columns : 2 * kStrip, apply);
}

template class FastBlasLoops<float>;
template class FastBlasLoops<double>;

}  // namespace flatgrad::kernels
#endif

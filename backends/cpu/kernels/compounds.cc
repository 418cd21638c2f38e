#include "backends/cpu/kernels/compounds.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/compounds.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/element_loops-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using enum ElementOp;
using D = Tag<float>;
using V = Vector<float>;

struct Operands {
  V tiles[kMaxCompoundTiles];
  V numbers[kMaxCompoundNumbers];
};

// A formula is a type, which gives both its terms and its code.
template <Term::Kind kKind, uint8_t kIndex>
struct Leaf {
  static constexpr std::array<Term, 1> kTerms = {{{kKind, kIndex}}};
  static HWY_INLINE V Of(const Operands& in) {
    return kKind == Term::kTile ? in.tiles[kIndex % kMaxCompoundTiles] : in.numbers[kIndex];
  }
};

template <ElementOp kOp, auto kFunction, typename... Parts>
struct Apply {
  static constexpr auto kTerms = [] {
    std::array<Term, (1 + ... + Parts::kTerms.size())> terms = {
        {{Term::kOp, static_cast<uint8_t>(kOp)}}};
    auto next = terms.begin() + 1;
    ((next = std::copy(Parts::kTerms.begin(), Parts::kTerms.end(), next)), ...);
    return terms;
  }();
  // The compiler computes only once what a formula repeats.
  static HWY_INLINE auto Of(const Operands& in) { return kFunction(D(), Parts::Of(in)...); }
};

// clang-format off
HWY_INLINE V Plus(D, V a, V b) { return hn::Add(a, b); }
HWY_INLINE V Minus(D, V a, V b) { return hn::Sub(a, b); }
HWY_INLINE V Times(D, V a, V b) { return hn::Mul(a, b); }
HWY_INLINE V TimesPlus(D, V a, V b, V c) { return hn::MulAdd(a, b, c); }
HWY_INLINE V Raised(D, V a, V number) { return AtLeast(a, number); }
HWY_INLINE V Lowered(D, V a, V number) { return AtMost(a, number); }
HWY_INLINE V Chained(D, V a, V b) { return Chain(a, b); }
HWY_INLINE V PassedIfGreater(D, V a, V b, V c) { return hn::IfThenElseZero(hn::Gt(a, b), c); }
HWY_INLINE hn::Mask<D> IsLess(D, V a, V b) { return hn::Lt(a, b); }
HWY_INLINE hn::Mask<D> IsLessEqual(D, V a, V b) { return hn::Le(a, b); }
HWY_INLINE hn::Mask<D> IsEqual(D, V a, V b) { return hn::Eq(a, b); }
HWY_INLINE V Chosen(D, hn::Mask<D> holds, V a, V b) { return hn::IfThenElse(holds, a, b); }

using W = Leaf<Term::kTile, 0>;
using X = Leaf<Term::kTile, 1>;
using Y = Leaf<Term::kTile, 2>;
using Z = Leaf<Term::kTile, 3>;
template <int kIndex> using N = Leaf<Term::kNumber, kIndex>;

template <class A, class B> using Add = Apply<kAdd, Plus, A, B>;
template <class A, class B> using Sub = Apply<kSubtract, Minus, A, B>;
template <class A, class B> using Mul = Apply<kMultiply, Times, A, B>;
template <class A, class B, class C> using Fma = Apply<kMulAdd, TimesPlus, A, B, C>;
template <class A, class B> using Back = Apply<kChain, Chained, A, B>;
template <class A, class B, class C> using Pass = Apply<kPassIfGreater, PassedIfGreater, A, B, C>;
template <class A, class B> using Lt = Apply<kLess, IsLess, A, B>;
template <class A, class B> using Le = Apply<kLessEqual, IsLessEqual, A, B>;
template <class A, class B> using Eq = Apply<kEqual, IsEqual, A, B>;
template <class A, class B, class C> using If = Apply<kSelect, Chosen, A, B, C>;

template <class A> using Relu = Apply<kMaximum, Raised, A, N<0>>;
template <class A> using Clamp = Apply<kMinimum, Lowered, Relu<A>, N<1>>;
template <class A, class Slope> using Prelu = If<Lt<N<0>, A>, A, Mul<A, Slope>>;
template <class A> using Leaky = Prelu<A, N<1>>;
template <class A> using HardSigmoid = Clamp<Add<Mul<A, N<2>>, N<3>>>;
template <class A> using HardSwish = Mul<A, Mul<Clamp<Add<A, N<2>>>, N<3>>>;
template <class A> using HardSwishSlope = If<Le<A, N<0>>, N<1>, If<Le<N<2>, A>, N<3>, Fma<A, N<4>, N<5>>>>;
template <class A> using Silu = Mul<A, Apply<kSigmoid, Sigmoid<D>, A>>;
// clang-format on

using Biased = Add<W, X>;
using Normed = Fma<W, X, Y>;

template <typename Formula>
constexpr int CountOf(Term::Kind kind) {
  int count = 0;
  for (const Term& term : Formula::kTerms) {
    if (term.kind == kind) count = std::max(count, term.code + 1);
  }
  return count;
}

template <typename Formula>
struct Function {
  template <typename... Tiles>
  HWY_INLINE V operator()(D, Tiles... tiles) const {
    Operands in = given;
    int index = 0;
    ((in.tiles[index++] = tiles), ...);
    return Formula::Of(in);
  }

  Operands given;
};

template <typename Formula, int kUnroll, size_t... kTiles>
HWY_INLINE void RunFormula(const Tile out, const Tile* tiles, const float* numbers, int64_t rows,
                           int64_t columns, std::index_sequence<kTiles...>) {
  Function<Formula> function = {};
  for (int i = 0; i < CountOf<Formula>(Term::kNumber); ++i)
    function.given.numbers[i] = hn::Set(D(), numbers[i]);
  const Tile in[] = {tiles[kTiles]...};
  for (int64_t row = 0; row < rows; ++row) {
    MapRow<kUnroll>(function, columns, RowOf<float>(out, row),
                    RowOf<const float>(in[kTiles], row)...);
  }
}

template <typename Formula, int kUnroll>
void FormulaLoop(const Tile& out, const Tile* tiles, const float* numbers, int64_t rows,
                 int64_t columns) {
  RunFormula<Formula, kUnroll>(out, tiles, numbers, rows, columns,
                               std::make_index_sequence<CountOf<Formula>(Term::kTile)>());
}

template <typename Formula, int kUnroll = 2>
constexpr Compound kCompound = {Formula::kTerms, FormulaLoop<Formula, kUnroll>};

// What follows a product or a convolution in common networks, and the partners of that.
constexpr Compound kCompounds[] = {
    kCompound<HardSwish<Biased>>,
    kCompound<HardSwish<Normed>>,
    kCompound<HardSwish<W>>,
    kCompound<Mul<W, HardSigmoid<W>>>,
    kCompound<Mul<Silu<W>, X>>,
    kCompound<Silu<Biased>>,
    kCompound<Silu<W>>,
    kCompound<Mul<Sub<W, N<0>>, N<1>>>,
    kCompound<Mul<W, N<0>>>,
    kCompound<Apply<kGelu, Gelu<D>, Biased>>,
    kCompound<Apply<kTanh, Tanh<D>, Biased>>,
    kCompound<HardSigmoid<W>>,
    kCompound<Clamp<Biased>>,
    kCompound<Clamp<W>>,
    kCompound<Relu<Add<Biased, Y>>>,
    kCompound<Relu<Add<Normed, Z>>>,
    kCompound<Relu<Biased>>,
    kCompound<Relu<Normed>>,
    kCompound<Relu<W>>,
    kCompound<Leaky<Biased>>,
    kCompound<Leaky<W>>,
    kCompound<Prelu<Add<Biased, Y>, Z>>,
    kCompound<Prelu<Biased, Y>>,
    kCompound<Prelu<W, X>>,
    kCompound<If<Lt<W, X>, Y, Z>>,
    kCompound<If<Le<W, X>, Y, Z>>,
    kCompound<If<Eq<W, X>, Y, Z>>,
    kCompound<Add<Mul<W, X>, Mul<Y, Z>>>,
    kCompound<Add<Mul<W, X>, Y>>,
    kCompound<Add<Biased, Y>>,
    kCompound<Add<W, N<0>>>,
    kCompound<Back<Z, HardSwishSlope<Normed>>>,
    kCompound<Back<X, HardSwishSlope<W>>>,
    kCompound<Back<X, Apply<kGeluSlope, GeluSlope<D>, W>>>,
    kCompound<Pass<Y, N<0>, Biased>>,
    kCompound<Pass<W, N<0>, X>>,
};

absl::Span<const Compound> AllCompounds() { return kCompounds; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(AllCompounds);

absl::Span<const Compound> Compounds() { return HWY_DYNAMIC_DISPATCH(AllCompounds)(); }

}  // namespace flatgrad::kernels
#endif

// The discrete Fourier transform, in O(n log n) for every length. It is split into shorter
// ones, until a primitive takes many rows at once, or one is a small matrix product.
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/fourier.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// The longest transform that is one product. Its two matrices take 128 KiB in float32.
constexpr int64_t kMaxRadix = 128;
// Squares of indices stay within int64.
constexpr int64_t kMaxLength = int64_t{1} << 30;

struct Complex {
  Expr real;
  Expr imaginary;  // Left out for a real signal.

  Complex Map(absl::FunctionRef<Expr(Expr)> function) const {
    return {function(real), imaginary ? function(imaginary) : Expr()};
  }
  Complex Conjugate() const { return {real, imaginary ? -imaginary : Expr()}; }
};

Expr Times(Expr a, Expr b) { return a * b; }

// `b` has both parts.
Complex Product(const Complex& a, const Complex& b, Expr (*times)(Expr, Expr) = Times) {
  const Complex of_real = {times(a.real, b.real), times(a.real, b.imaginary)};
  if (!a.imaginary) return of_real;
  return {of_real.real - times(a.imaginary, b.imaginary),
          of_real.imaginary + times(a.imaginary, b.real)};
}

// exp(-2 pi i * steps / period), in like's dtype. Whole turns are dropped exactly.
Complex Rotations(Expr like, Expr steps, int64_t period) {
  const Expr rest = Cast(Apply("floormod", {steps, IntsConstant(steps, {period})}), kFloat64);
  const Expr angle = rest * (-2 * std::numbers::pi / static_cast<double>(period));
  return {Cast(Apply("cos", {angle}), like.dtype()), Cast(Apply("sin", {angle}), like.dtype())};
}

// The rotations by row * column steps.
Complex RotationTable(Expr like, int64_t rows, int64_t columns, int64_t period) {
  return Rotations(like, ArangeAlong(like, rows, 0, 2) * Arange(like, columns), period);
}

// Cuts the last axis to `length`, or fills it up with zeros.
Complex Resized(const Complex& z, int64_t length) {
  return z.Map([&](Expr x) {
    return Apply("pad", {x}, {{"pads", Ints{0, length - x.dim(-1)}}, {"axes", -1}});
  });
}

// As [rows, length, 1 or 2], and back.
Expr Interleaved(const Complex& z) {
  return z.imaginary ? Apply("stack", {z.real, z.imaginary}, {{"axis", -1}})
                     : ExpandDims(z.real, -1);
}

Complex PartsOf(Expr x) {
  const auto part = [&](int index) { return Squeeze(Slice(x, 2, index, 1), 2); };
  return {part(0), x.dim(2) == 2 ? part(1) : Expr()};
}

// Whether the primitive takes these rows, and is faster than products.
bool SuitsPrimitive(Expr rows, int64_t length) {
  constexpr int64_t kFewestRows = 6;  // It gives each a lane of its vectors.
  constexpr int64_t kShortest = 16;
  int64_t rest = length;
  for (const int prime : primitives::Fourier::kPrimes) {
    while (rest % prime == 0) rest /= prime;
  }
  return rest == 1 && length >= kShortest && length <= primitives::Fourier::kMaxLength &&
         rows.dim(0) >= kFewestRows && rows.size() > 0 && Supports(primitives::Fourier(), rows);
}

Expr FourierRows(Expr x, const primitives::Fourier& how) {
  return Apply("fourier_rows", {x}, how.Parameters());
}

Exprs FourierRowsOp(const Call& call) {
  return Emit(primitives::Fourier{call.Int("length"), call.Bool("inverse"), call.Int("kept"),
                                  call.Int("parts")},
              call.inputs());
}

Exprs FourierRowsBp(const Backward& b) {
  return {
      FourierRows(b.upstream(), {b.Int("length"), !b.Bool("inverse"), b[0].dim(1), b[0].dim(2)})};
}

Complex Transform(const Complex& z);

Complex UnscaledInverse(const Complex& z) { return Transform(z.Conjugate()).Conjugate(); }

// Bluestein's method: with jk = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution, which
// may be done at a longer length that splits well.
Complex TransformByChirps(const Complex& z) {
  const Expr like = z.real;
  const int64_t length = like.dim(1);
  const auto padded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length - 1)));
  const Complex chirp = Rotations(like, Square(Arange(like, length)), 2 * length);
  const Expr steps = ArangeAlong(like, padded, 1, 2);
  const Expr distances = Minimum(steps, static_cast<double>(padded) - steps);
  const Complex filter =
      Transform(Rotations(like, -Square(distances), 2 * length)).Map([&](Expr x) {
        return x / static_cast<double>(padded);
      });
  const Complex spectrum = Product(Transform(Resized(Product(z, chirp), padded)), filter);
  return Product(Resized(UnscaledInverse(spectrum), length), chirp);
}

// Along the rows of a matrix, by Cooley and Tukey's method. Each level at least halves the length.
Complex Transform(const Complex& z) {
  const int64_t rows = z.real.dim(0);
  const int64_t length = z.real.dim(1);
  if (SuitsPrimitive(z.real, length)) {
    return PartsOf(FourierRows(Interleaved(z), {length, /*inverse=*/false, length, 2}));
  }
  if (length <= kMaxRadix) return Product(z, RotationTable(z.real, length, length, length), MatMul);
  int64_t radix = std::min(kMaxRadix, static_cast<int64_t>(std::sqrt(length)));
  while (length % radix != 0) --radix;
  if (radix == 1) return TransformByChirps(z);
  const int64_t rest = length / radix;
  const auto swapped = [&](const Complex& value, int64_t outer, int64_t inner, int64_t width) {
    return value.Map([&](Expr x) {
      return Reshape(SwapAxes(Reshape(x, {rows, outer, inner}), 1, 2), {-1, width});
    });
  };
  const Complex coarse = Transform(swapped(z, radix, rest, radix)).Map([&](Expr x) {
    return Reshape(x, {rows, rest, radix});
  });
  const Complex turned = Product(coarse, RotationTable(z.real, rest, radix, length));
  return swapped(Transform(swapped(turned, rest, radix, rest)), radix, rest, length);
}

// Of x [rows, given, 1 or 2].
Expr TransformRows(Expr x, const primitives::Fourier& how) {
  if (SuitsPrimitive(x, how.length)) {
    return FourierRows(Slice(x, 1, 0, std::min(x.dim(1), how.length)), how);
  }
  const Complex z = Resized(PartsOf(x), how.length);
  const Complex y = Resized(how.inverse ? UnscaledInverse(z) : Transform(z), how.kept);
  return Interleaved({y.real, how.parts == 2 ? y.imaginary : Expr()});
}

// In the first half of a real signal's spectrum, each frequency but the first and the middle one
// also stands for its mirror image.
Expr WithMirrorImages(Expr x, int64_t length) {
  const Expr half = Slice(x, 1, 0, std::min(x.dim(1), length / 2 + 1));
  const Expr twice = 2 * ArangeAlong(x, half.dim(1), 1, 3);
  const Expr mirrored = And(twice > 0, twice < static_cast<double>(length));
  const Expr factors = Cast(BroadcastTo(mirrored, WithSize(half.shape(), 0, 1)), x.dtype()) + 1;
  return half * factors;
}

void RequireSignal(Expr x) {
  Require(x.rank() >= 2 && (x.dim(-1) == 1 || x.dim(-1) == 2), "the last axis of ", ToString(x),
          " must hold a real part, or a real and an imaginary one.");
}

Expr Dft(const Call& call) {
  RequireSignal(call[0]);
  const int axis = call[0].Axis(call[2] ? call[2].ReadInt() : call.Int("axis"));
  Require(axis < call[0].rank() - 1,
          "the last axis holds the parts of a number, and is no signal.");
  const Expr x = MoveAxis(call[0], axis, -2);
  const bool inverse = call.Bool("inverse");
  const bool onesided = call.Bool("onesided");
  const int64_t given = x.dim(-2);
  const int64_t length = call[1] ? call[1].ReadInt() : inverse && onesided ? 2 * given - 2 : given;
  Require(length > 0 && length <= kMaxLength, "the length is ", length, ", but must be from 1 to ",
          kMaxLength, ".");
  const int64_t rows = SizeOfAxes(x, 0, x.rank() - 2);
  Shape shape = WithSize(x.shape(), x.rank() - 2, onesided && !inverse ? length / 2 + 1 : length);
  shape.back() = onesided && inverse ? 1 : 2;
  if (rows == 0) return MoveAxis(Full(x, {x.dtype(), shape}, 0), -2, axis);

  Expr y = Reshape(x, {rows, given, x.dim(-1)});
  if (inverse && onesided) y = WithMirrorImages(y, length);
  y = TransformRows(y, {length, inverse, shape[x.rank() - 2], shape.back()});
  if (inverse) y = y / static_cast<double>(length);
  return MoveAxis(Reshape(y, shape), -2, axis);
}

Expr Stft(const Call& call) {
  // PyTorch's exporters leave the last axis of a real signal out.
  const Expr x = call[0].rank() == 2 ? ExpandDims(call[0], 2) : call[0];
  const Expr window = call[2];
  Require(x.rank() == 3, "the signal must be [batch, length, 1 or 2], but is ", ToString(x));
  RequireSignal(x);
  const int64_t step = call[1].ReadInt();
  const int64_t length = call[3] ? call[3].ReadInt() : window ? window.size() : x.dim(1);
  Require(step > 0 && length > 0 && length <= x.dim(1), "frames of length ", length, " and step ",
          step, " do not fit the signal ", ToString(call[0]), ".");
  if (window && window.shape() != Shape{length}) {
    Refuse("the window is ", ToString(window), ", but frame_length is ", length, ".");
  }
  // Frames are gathered in the longest pieces that they share.
  const int64_t count = (x.dim(1) - length) / step + 1;
  const int64_t piece = std::gcd(step, length);
  const int64_t whole = x.dim(1) / piece;
  const Expr pieces = Reshape(Slice(x, 1, 0, whole * piece), {x.dim(0), whole, piece * x.dim(2)});
  const Expr starts = ArangeAlong(x, count, 0, 2) * IntsConstant(x, {step / piece});
  const Expr frames = Reshape(Gather(pieces, starts + Arange(x, length / piece), 1),
                              {x.dim(0), count, length, x.dim(2)});
  return Apply("dft", {window ? frames * ExpandDims(window, 1) : frames},
               {{"onesided", call.Bool("onesided")}});
}

}  // namespace

void AddFourierOps(OpRegistry& registry) {
  registry.Add({
      .name = "fourier_rows",
      .doc = "The transform beneath dft; see primitives::Fourier.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("length", AttrType::kInt), RequiredAttr("inverse", AttrType::kBool),
                RequiredAttr("kept", AttrType::kInt), RequiredAttr("parts", AttrType::kInt)},
      .internal = true,
      .expand = FourierRowsOp,
      .bp = FourierRowsBp,
      .samples = {"[1,3,1]{1,2,3} length=4 inverse=false kept=2 parts=2 -> [1,2,2]{6,0,-2,-2}"},
  });
  registry.Add({
      .name = "dft",
      .doc = "The Fourier transform along an axis, which is first cut or zero-padded to the "
             "length. The last axis holds each number's real part, or both parts. onesided keeps "
             "the first length / 2 + 1 frequencies; with inverse it takes them and gives a real "
             "signal.",
      .inputs = {"x", Optional(Index("length")), Optional(Index("axis"))},
      .attrs = {{"axis", -2}, {"inverse", false}, {"onesided", false}},
      .expand = Dft,
      .samples = {"[4,1]{1,2,3,4} -> [4,2]{10,0,-2,2,-2,0,-2,-2}",
                  "[3,1]{1,2,3} int64[]{4} onesided=true -> [3,2]{6,0,-2,-2,2,0}",
                  "[3,2]{10,0,-2,2,-2,0} inverse=true onesided=true -> [4,1]{1,2,3,4}",
                  "[2,1,2]{4,2,2,0} _ int64[]{0} inverse=true -> [2,1,2]{3,1,1,1}", "[6,18,2]",
                  "[0,3,2]"},
      .rejects = {{"[4,3]", "last axis"}, {"[4,1] int64[]{0}", "length is 0"}},
  });
  registry.Add({
      .name = "stft",
      .doc = "The dft of each frame of a signal [batch, length, 1 or 2], times the window, as "
             "[batch, frames, frequencies, 2]. The frames' length defaults to the window's.",
      .inputs = {"signal", Index("frame_step"), Optional(Setting("window")),
                 Optional(Index("frame_length"))},
      .attrs = {{"onesided", true}},
      .expand = Stft,
      .samples = {"[1,3,1]{1,2,3} int64[]{1} [2]{1,2} -> [1,2,2,2]{5,0,-3,0,8,0,-4,0}",
                  "[2,9,2] int64[]{3} _ int64[]{4} onesided=false"},
      .rejects = {{"[1,3,1] int64[]{1} [4]", "do not fit"}},
  });
}

}  // namespace flatgrad::ops

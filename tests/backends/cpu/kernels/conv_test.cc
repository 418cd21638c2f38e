#include "backends/cpu/kernels/conv.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/cpu/kernels/pool.h"
#include "ops/primitives/convolution.h"
#include "tests/backends/cpu/kernels/targets.h"

namespace flatgrad::kernels {
namespace {

using enum ConvMethod;
using enum ConvPass;

constexpr int64_t kGuard = 64;  // Bytes or elements, after each buffer.

WindowAxis Axis(int64_t input, int64_t kernel, int64_t stride = 1, int64_t pad = 0,
                int64_t dilation = 1) {
  WindowAxis axis = {input, 1, kernel, stride, dilation, pad};
  axis.output = (input + 2 * pad - axis.reach()) / stride + 1;
  return axis;
}

Window Plane(const WindowAxis& height, const WindowAxis& width) { return {{{{}, height, width}}}; }
Window Square(const WindowAxis& axis) { return Plane(axis, axis); }

int64_t Draw(std::mt19937& random, int64_t least, int64_t most) {
  return least + static_cast<int64_t>(random() % (most - least + 1));
}

// Windows that may skip pixels, miss the image, and have other pads at the end than at the start.
Window RandomWindow(std::mt19937& random) {
  Window window;
  const int64_t rank = Draw(random, 1, 3);
  for (int64_t i = Window::kAxes - rank; i < Window::kAxes; ++i) {
    const int64_t most = rank == 1 ? 40 : 18 / rank;
    window.axes[i] = {Draw(random, 1, most), Draw(random, 1, most), Draw(random, 1, 4),
                      Draw(random, 1, 3),    Draw(random, 1, 3),    Draw(random, 0, 3)};
  }
  return window;
}

std::string Describe(const Window& window) {
  std::string text;
  for (const WindowAxis& axis : window.axes) {
    absl::StrAppend(&text, " | ", axis.input, "->", axis.output, " k", axis.kernel, " s",
                    axis.stride, " d", axis.dilation, " p", axis.pad);
  }
  return text;
}

template <typename T>
std::vector<T> Noise(int64_t count, unsigned seed) {
  std::minstd_rand random(seed);
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>(random() % 2001) / 1000 - 1;
  return values;
}

// Scratch that starts as NaNs, and that notices a write past its end.
class Scratch {
 public:
  explicit Scratch(int64_t bytes) : bytes_(bytes), data_(AllocateAligned(bytes + kGuard)) {
    std::memset(data_.get(), 0xFF, bytes + kGuard);
  }
  ~Scratch() {
    EXPECT_EQ(std::count(get() + bytes_, get() + bytes_ + kGuard, ~std::byte()), kGuard);
  }
  std::byte* get() const { return data_.get(); }

 private:
  int64_t bytes_;
  std::shared_ptr<std::byte> data_;
};

// Negates its blocks, so an element that it gets twice, never or too early comes out wrong.
template <typename T>
class Negation final : public Epilogue {
 public:
  using Blocks = std::vector<std::array<int64_t, 4>>;

  Negation(T* data, int64_t width, int64_t parts, bool sums = true)
      : data_(data), width_(width), sums_(sums), parts_(parts) {}

  const std::vector<Blocks>& parts() const { return parts_; }
  bool HasSums() const override { return sums_; }

  void Run(int64_t part, const Block& block, std::byte* /*scratch*/) const override {
    if (sums_) parts_.at(part).push_back({block.row, block.rows, block.column, block.columns});
    for (int64_t row = block.row; row < block.row + block.rows; ++row) {
      for (int64_t j = 0; j < block.columns; ++j) data_[row * width_ + block.column + j] *= -1;
    }
  }

 private:
  T* data_;
  int64_t width_;
  bool sums_;
  mutable std::vector<Blocks> parts_;
};

ConvShape OnePixel(ConvShape shape) {
  shape.batch = 1;
  for (WindowAxis& axis : shape.window.axes) axis.input = axis.output = 1;
  return shape;
}

template <typename T>
struct Problem {
  // About this share of the first operand is zeros.
  Problem(const ConvShape& conv_shape, ConvPass conv_pass, double zeros = 0)
      : shape(conv_shape), pass(conv_pass) {
    const int64_t x = shape.batch * shape.window.inputs() * shape.groups * shape.in_channels;
    const int64_t y = shape.batch * shape.window.outputs() * shape.groups * shape.out_channels;
    first = Noise<T>(pass == kInputGradient ? y : x, 1);
    for (T& value : first) value = std::abs(value) < zeros ? 0 : value;
    second = Noise<T>(pass == kWeightGradient ? y : shape.weights(), 2);
    expected.resize(pass == kForward ? y : pass == kInputGradient ? x : shape.weights());
    Solve();
  }

  // With several threads, a run has an epilogue, and weights that were packed for other images.
  // With `parts`, the epilogue has sums, and lists its blocks there.
  std::vector<T> Run(ConvMethod method, int threads,
                     std::vector<typename Negation<T>::Blocks>* parts = nullptr) const {
    const auto conv = MakeConv<T>(shape, pass, method);
    const Needs& needs = conv->needs();
    const Packing packing = conv->packing();
    const int64_t thread_bytes = std::max(needs.thread_scratch_bytes, packing.thread_scratch_bytes);
    const Scratch scratch(needs.scratch_bytes);
    const Scratch thread_scratch(threads * thread_bytes);
    const Scratch packed(packing.elements * sizeof(T));
    const Scratch result(expected.size() * sizeof(T));
    const Workers workers(threads, thread_scratch.get(), thread_bytes);
    T* data = reinterpret_cast<T*>(result.get());
    const int64_t width =
        shape.groups * (pass == kForward ? shape.out_channels : shape.in_channels);
    const Negation<T> negation(data, width, needs.epilogue_parts, parts != nullptr);
    const bool packs = packing.always || (threads > 1 && packing.elements > 0);
    const bool negates = threads > 1 && needs.epilogue_parts > 0;
    tbb::task_arena(std::min(threads, 3)).execute([&] {
      T* weights = reinterpret_cast<T*>(packed.get());
      if (packs) MakeConv<T>(OnePixel(shape), pass, method)->Pack(second.data(), weights, workers);
      conv->Run({first.data(), packs ? weights : second.data(), data, packs, scratch.get(), workers,
                 negates ? &negation : nullptr});
    });
    if (negates) std::transform(data, data + expected.size(), data, std::negate());
    if (parts != nullptr) *parts = negation.parts();
    return {data, data + expected.size()};
  }

  void Solve() {
    primitives::Convolution{shape, pass}.Convolve(first.data(), second.data(),
                                                  absl::MakeSpan(expected));
  }

  // Rounding errors add up like the terms do, so they are a fixed share of the largest result.
  void Check(ConvMethod method) const {
    SCOPED_TRACE(absl::StrCat("method ", static_cast<int>(method)));
    const std::vector<T> got = Run(method, 1);
    T largest = 1;
    for (const T value : expected) largest = std::max(largest, std::abs(value));
    const T tolerance = 64 * std::numeric_limits<T>::epsilon() * largest;
    for (size_t i = 0; i < got.size(); ++i) {
      if (!(std::abs(got[i] - expected[i]) <= tolerance)) {
        FAIL() << "element " << i << " is " << got[i] << ", not " << expected[i];
      }
    }
    std::vector<typename Negation<T>::Blocks> of_few;
    std::vector<typename Negation<T>::Blocks> of_many;
    EXPECT_TRUE(Run(method, 3, &of_few) == got);
    EXPECT_TRUE(Run(method, 16, &of_many) == got);
    EXPECT_TRUE(of_few == of_many);
    EXPECT_TRUE(Run(method, 23) == got);
  }

  ConvShape shape;
  ConvPass pass;
  std::vector<T> first;
  std::vector<T> second;
  std::vector<T> expected;
};

template <typename T>
void CheckConv(const ConvShape& shape, double zeros = 0) {
  const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 3);
  for (const ConvPass pass : {kForward, kInputGradient, kWeightGradient}) {
    SCOPED_TRACE(absl::StrCat("pass ", static_cast<int>(pass), ", ", sizeof(T), " bytes, batch ",
                              shape.batch, ", ", shape.groups, " x ", shape.in_channels, "->",
                              shape.out_channels, Describe(shape.window)));
    const Problem<T> problem(shape, pass, zeros);
    for (const ConvMethod method : {kDirect, kWinograd, kDepthwise, kScatter, kPlanar, kChunked}) {
      if (MethodFits(method, shape, pass, sizeof(T))) ForEachTarget([&] { problem.Check(method); });
    }
  }
}

TEST(Conv, MatchesPlainLoopsOnRandomGeometries) {
  std::mt19937 random(1);
  for (int round = 0; round < 120; ++round) {
    const ConvShape shape = {Draw(random, 1, 3), Draw(random, 1, 3), Draw(random, 1, 19),
                             Draw(random, 1, 19), RandomWindow(random)};
    round % 3 == 0 ? CheckConv<double>(shape) : CheckConv<float>(shape);
  }
}

TEST(Conv, MatchesPlainLoopsWhenWorkIsCutAlongEveryAxis) {
  CheckConv<float>({23, 1, 6, 16, Square(Axis(14, 5))});
  CheckConv<float>({2, 1, 3, 40, Plane(Axis(61, 7, 2, 3), Axis(47, 7, 2, 3))});
  CheckConv<float>({2, 1, 2, 3, Plane(Axis(5, 3, 2, 1), Axis(2501, 3, 2, 1))});
  CheckConv<float>({1, 1, 2, 2, {{Axis(21, 2, 3), Axis(23, 3, 2, 1), Axis(25, 3, 2)}}});
  CheckConv<float>({2, 1, 64, 150, Square(Axis(9, 3, 2, 1))});
  CheckConv<double>({2, 2, 300, 9, Square(Axis(27, 1, 2))});
}

TEST(Conv, MatchesPlainLoopsOnThreeByThreeWindowsWithManyChannels) {
  CheckConv<float>({1, 1, 70, 67, Square(Axis(7, 3, 1, 1))});
  CheckConv<float>({1, 1, 163, 35, Square(Axis(5, 3, 1, 1))});
  CheckConv<float>({3, 1, 21, 35, Plane(Axis(37, 3, 1, 1), Axis(30, 3))});
  CheckConv<float>({1, 1, 16, 16, Plane(Axis(6, 3, 1, 3), Axis(1101, 3, 1, 2))});
  CheckConv<double>({2, 1, 65, 66, {{Axis(2, 1), Axis(21, 3, 1, 1), Axis(22, 3, 1, 1)}}});
}

TEST(Conv, MatchesPlainLoopsWithOneChannelInEachGroup) {
  std::mt19937 random(3);
  for (int round = 0; round < 30; ++round) {
    const ConvShape shape = {Draw(random, 1, 3), Draw(random, 2, 40), 1, 1, RandomWindow(random)};
    round % 3 == 0 ? CheckConv<double>(shape) : CheckConv<float>(shape);
  }
  CheckConv<float>({2, 301, 1, 1, Square(Axis(29, 5, 2, 2))});
}

TEST(Conv, MatchesPlainLoopsWithStridesOfOneAndFewFilters) {
  std::mt19937 random(4);
  for (int round = 0; round < 60; ++round) {
    ConvShape shape = {Draw(random, 1, 9), 1, Draw(random, 1, 6), Draw(random, 1, 9),
                       RandomWindow(random)};
    for (WindowAxis& axis : shape.window.axes) axis.stride = 1;
    round % 3 == 0 ? CheckConv<double>(shape) : CheckConv<float>(shape);
  }
  CheckConv<float>({19, 1, 1, 6, Square(Axis(37, 5, 1, 2))});
  CheckConv<float>({1, 1, 32, 3, Plane(Axis(2, 3, 1, 1), Axis(2111, 3, 1, 1))});
}

TEST(Conv, MatchesPlainLoopsOnTheCommonDepthwiseWindows) {
  for (const int64_t kernel : {2, 3, 4, 5, 7}) {
    for (const int64_t stride : {1, 2}) {
      CheckConv<float>(
          {2, 8 * kernel + 3, 1, 1,
           Plane(Axis(6, 3, stride, 1), Axis(15 + kernel, kernel, stride, kernel / 2))});
    }
  }
  CheckConv<float>({1, 17, 1, 1, Plane(Axis(3, 2), Axis(601, 3, 2, 4))});
}

TEST(Conv, MatchesPlainLoopsOnDepthwiseImagesThatItFetchesAhead) {
  const ConvShape shape = {2, 150, 1, 1, Plane(Axis(47, 1), Axis(63, 3, 2, 1))};
  ASSERT_TRUE(Streams(shape, sizeof(float)));
  const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 3);
  for (const ConvPass pass : {kForward, kInputGradient, kWeightGradient}) {
    Problem<float>(shape, pass).Check(kDepthwise);
  }
}

TEST(Conv, MatchesPlainLoopsWhereItSkipsZeros) {
  for (const int64_t filters : {24, 40, 56, 75, 90, 112, 141}) {
    CheckConv<float>({1, 1, 70, filters, Plane({}, Axis(31, 1))}, 0.9);
  }
  CheckConv<float>({1, 1, 301, 270, Plane({}, Axis(211, 1))}, 0.7);
  CheckConv<float>({3, 1, 67, 130, Square(Axis(9, 3, 2, 1))}, 0.7);
  CheckConv<float>({5, 1, 20, 33, Square(Axis(4, 4))}, 0.5);
}

TEST(Conv, MatchesPlainLoopsWhereALongLineIsCutIntoSegments) {
  CheckConv<float>({1, 1, 1, 5, Plane({}, Axis(20011, 64, 16, 5))});
  CheckConv<float>({2, 2, 3, 2, Plane(Axis(4, 2, 2), Axis(4500, 5, 7, 9))});
}

// On operands that bfloat16 holds exactly, it is as right as the other methods. Others give the
// same bits as their nearest.
TEST(Conv, RoundsOnlyItsOperandsToBFloat16) {
  if (!MethodFits(kRounded, {}, kForward, 4)) GTEST_SKIP() << "this CPU has no such products";
  const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 3);
  const auto nearest = [](float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return std::bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  };
  for (const ConvShape& shape : {ConvShape{3, 1, 67, 131, Square(Axis(13, 3, 2, 1))},
                                 ConvShape{1, 1, 601, 130, Plane({}, Axis(211, 1))},
                                 ConvShape{2, 1, 3, 5, Square(Axis(9, 5, 1, 2))}}) {
    for (const ConvPass pass : {kForward, kInputGradient, kWeightGradient}) {
      Problem<float> problem(shape, pass, shape.batch == 2 ? 0 : 0.9);
      const std::vector<float> got = problem.Run(kRounded, 1);
      std::ranges::transform(problem.first, problem.first.begin(), nearest);
      std::ranges::transform(problem.second, problem.second.begin(), nearest);
      problem.Solve();
      problem.Check(kRounded);
      EXPECT_TRUE(problem.Run(kRounded, 1) == got);
    }
  }
}

TEST(Conv, ChoosesAMethodThatSuitsTheShape) {
  const Window three = Square(Axis(24, 3, 1, 1));
  const ConvShape strided = {40, 1, 128, 128, Square(Axis(24, 3, 2))};
  ForEachTarget([&] {
    EXPECT_EQ(ChooseMethod({2, 1, 96, 96, three}, kForward, {}), kWinograd);
    EXPECT_EQ(ChooseMethod({2, 1, 2, 96, three}, kForward, {}), kDirect);
    EXPECT_EQ(ChooseMethod({2, 1, 96, 96, Square(Axis(3, 3))}, kForward, {}), kDirect);
    EXPECT_EQ(ChooseMethod({2, 96, 1, 1, three}, kWeightGradient, {}), kDepthwise);
    EXPECT_EQ(ChooseMethod(strided, kForward, {}), kDirect);
    EXPECT_EQ(ChooseMethod(strided, kForward, {.rectified = true}), kChunked);
    EXPECT_EQ(ChooseMethod(strided, kForward, {.element_bytes = 8, .rectified = true}), kDirect);
    EXPECT_EQ(ChooseMethod(strided, kForward, {.may_round = true}) == kRounded,
              MethodFits(kRounded, strided, kForward, 4));
  });
}

// Holds each result against its own terms: an exact zero, an infinity or a NaN must be just that,
// and any other is within a small share of the sum of their magnitudes.
void ExpectEachResultRight(Problem<float> problem) {
  const auto solve = [&](const std::vector<float>& first, const std::vector<float>& second) {
    std::vector<float> result(problem.expected.size());
    primitives::Convolution{problem.shape, problem.pass}.Convolve(first.data(), second.data(),
                                                                  absl::MakeSpan(result));
    return result;
  };
  const auto magnitudes = [](std::vector<float> values) {
    for (float& value : values) value = std::abs(value);
    return values;
  };
  const std::vector<float> want = solve(problem.first, problem.second);
  const std::vector<float> sizes = solve(magnitudes(problem.first), magnitudes(problem.second));
  const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 3);
  for (const ConvMethod method : {kDirect, kWinograd, kDepthwise, kScatter, kPlanar, kChunked}) {
    if (!MethodFits(method, problem.shape, problem.pass, 4)) continue;
    ForEachTarget([&] {
      const std::vector<float> got = problem.Run(method, 3);
      for (size_t i = 0; i < got.size(); ++i) {
        const bool right = std::isnan(want[i])   ? std::isnan(got[i])
                           : std::isinf(want[i]) ? got[i] == want[i]
                                                 : std::abs(got[i] - want[i]) <= 1e-4 * sizes[i];
        ASSERT_TRUE(right) << "method " << static_cast<int>(method) << ", pass "
                           << static_cast<int>(problem.pass) << ", element " << i << " is "
                           << got[i] << ", not " << want[i];
      }
    });
  }
}

constexpr int64_t kSide = 10;
constexpr int64_t kChannels = 19;

Problem<float> SmallImages(ConvPass pass) {
  return {{2, 1, kChannels, kChannels, Square(Axis(kSide, 3, 1, 1))}, pass};
}

TEST(Conv, LetsABadPixelReachOnlyTheResultsThatDependOnIt) {
  for (const ConvPass pass : {kForward, kInputGradient, kWeightGradient}) {
    for (const float bad : {-1e6F, 1e30F, HUGE_VALF, NAN}) {
      SCOPED_TRACE(bad);
      Problem<float> problem = SmallImages(pass);
      problem.first[(4 * kSide + 5) * kChannels + 17] = bad;
      problem.first[(kSide + 1) * kSide * kChannels + 2] = bad;  // On an edge.
      // As after a ReLU, many of a huge pixel's factors are 0.
      for (float& factor : problem.second) {
        if (std::isfinite(bad) && factor < 0) factor = 0;
      }
      ExpectEachResultRight(problem);
    }
  }
}

TEST(Conv, GivesNaNWhereAZeroMeetsAFactorThatIsNotFinite) {
  for (const ConvPass pass : {kForward, kInputGradient, kWeightGradient}) {
    for (const float bad : {HUGE_VALF, NAN}) {
      Problem<float> problem({1, 1, 130, 130, Plane({}, Axis(70, 1))}, pass, 0.9);
      problem.second[67 * 130 + 101] = bad;
      ExpectEachResultRight(problem);
    }
  }
}

TEST(Conv, KeepsABadPixelInItsChannelAndWindow) {
  for (const ConvPass pass : {kForward, kInputGradient, kWeightGradient}) {
    Problem<float> problem({1, kChannels, 1, 1, Square(Axis(kSide, 3))}, pass);
    problem.first[problem.first.size() - 9] = HUGE_VALF;
    ExpectEachResultRight(problem);
  }
}

TEST(Conv, KeepsAHugeUpstreamOutOfTheWeightsThatOnlyMeetItWithZeros) {
  Problem<float> problem = SmallImages(kWeightGradient);
  for (float& x : problem.first) x = std::max(x, 0.0F);
  problem.second[(5 * kSide + 6) * kChannels + 3] = 1e9;
  ExpectEachResultRight(problem);
}

TEST(Conv, GivesExactZerosWhereEveryTermIsZero) {
  for (const ConvPass pass : {kForward, kInputGradient, kWeightGradient}) {
    Problem<float> problem = SmallImages(pass);
    for (int64_t i = 0; i < std::ssize(problem.first); ++i) {
      const int64_t column = i / kChannels % kSide;
      if (column > 4) problem.first[i] = 0;
      if (pass == kWeightGradient && column < 5) problem.second[i] = 0;
    }
    ExpectEachResultRight(problem);
  }
}

TEST(Conv, GivesExactZerosInASparseChannel) {
  Problem<float> forward = SmallImages(kForward);
  for (float& x : forward.first) x = x > 0 ? 1 + x : 0;
  for (int64_t i = 0; i < kChannels * 9; ++i) forward.second[i] = i == 4 ? 1 : 0;  // It copies one.
  ExpectEachResultRight(forward);

  Problem<float> weights = SmallImages(kWeightGradient);
  for (float& dy : weights.second) dy += std::copysign(1.0F, dy);
  for (int64_t pixel = 0; pixel < 2 * kSide * kSide; ++pixel) {
    weights.first[pixel * kChannels] = pixel == 1 ? 1 : 0;  // The last row of taps never meets it.
  }
  ExpectEachResultRight(weights);
}

TEST(Conv, NeedsLittleScratchForHugeStridesAndDilations) {
  constexpr int64_t kHuge = int64_t{1} << 30;
  const ConvShape shape = {1, 1, 2, 2, Plane(Axis(5, 3, 1, kHuge, kHuge), Axis(5, 2, kHuge))};
  CheckConv<float>(shape);
  const ConvMethod method = ChooseMethod(shape, kInputGradient, {});
  EXPECT_LT(MakeConv<float>(shape, kInputGradient, method)->needs().thread_scratch_bytes, 1 << 16);
}

template <typename T>
struct Pooled {
  std::vector<T> maxima, sums, picked, routed, spread;
  std::vector<Winner<T>> winners;

  Pooled(size_t x, size_t y, T fill)
      : maxima(y, fill),
        sums(y, fill),
        picked(y, fill),
        routed(x, fill),
        spread(x, fill),
        winners(y, -1) {}
  bool operator==(const Pooled&) const = default;
};

template <typename T>
Pooled<T> PlainPool(const PoolShape& shape, const std::vector<T>& x, const std::vector<T>& dy) {
  Pooled<T> plain(x.size(), dy.size(), 0);
  for (int64_t y = 0; y < std::ssize(dy); ++y) {
    const int64_t output = y / shape.channels;
    const int64_t image = output / shape.window.outputs() * shape.window.inputs();
    const auto index = [&](int64_t pixel) {
      return (image + pixel) * shape.channels + y % shape.channels;
    };
    plain.maxima[y] = -std::numeric_limits<T>::infinity();
    ForEachTap(shape.window, output % shape.window.outputs(), [&](int64_t /*tap*/, int64_t pixel) {
      plain.sums[y] += x[index(pixel)];
      plain.spread[index(pixel)] -= dy[y];
      if (x[index(pixel)] <= plain.maxima[y]) return;
      plain.picked[y] = plain.maxima[y] = x[index(pixel)];
      plain.winners[y] = static_cast<Winner<T>>(pixel);
    });
    if (plain.winners[y] >= 0) plain.routed[index(plain.winners[y])] -= dy[y];
  }
  return plain;
}

// On small integers, so that there are ties, and sums are exact.
template <typename T>
void CheckPool(const PoolShape& shape) {
  SCOPED_TRACE(absl::StrCat(shape.batch, " x ", shape.channels, Describe(shape.window)));
  std::vector<T> x = Noise<T>(shape.batch * shape.window.inputs() * shape.channels, 1);
  std::vector<T> dy = Noise<T>(shape.batch * shape.window.outputs() * shape.channels, 2);
  for (T& value : x) value = std::round(4 * value);
  for (T& value : dy) value = std::round(4 * value);
  const Pooled<T> plain = PlainPool(shape, x, dy);
  ForEachTarget([&] {
    const Pool<T> pool(shape);
    const Workers workers(1, nullptr, 0);
    Pooled<T> got(x.size(), dy.size(), 99);
    const Negation<T> after_route(got.routed.data(), shape.channels, pool.scatter_parts());
    const Negation<T> after_spread(got.spread.data(), shape.channels, pool.scatter_parts());
    pool.Max(x.data(), got.maxima.data(), got.winners.data(), workers);
    pool.Sum(x.data(), got.sums.data(), workers);
    pool.Pick(x.data(), got.winners.data(), got.picked.data(), workers);
    pool.Route(dy.data(), got.winners.data(), got.routed.data(), workers, &after_route);
    pool.Spread(dy.data(), got.spread.data(), workers, &after_spread);
    EXPECT_TRUE(got == plain);
    std::vector<T> alone(dy.size());
    pool.Max(x.data(), alone.data(), nullptr, workers);
    EXPECT_TRUE(alone == plain.maxima);
  });
}

TEST(Pool, MatchesPlainLoopsOnRandomGeometries) {
  std::mt19937 random(2);
  for (int round = 0; round < 90; ++round) {
    const PoolShape shape = {Draw(random, 1, 3), Draw(random, 1, round % 2 == 0 ? 9 : 80),
                             RandomWindow(random)};
    round % 3 == 0 ? CheckPool<double>(shape) : CheckPool<float>(shape);
  }
}

TEST(Pool, MatchesPlainLoopsWhenImagesAreCutIntoBands) {
  CheckPool<float>({2, 40, Square(Axis(45, 3, 2, 1))});
  CheckPool<float>({9, 6, Square(Axis(28, 2, 2))});
  CheckPool<double>({1, 9, Plane({}, Axis(5000, 3, 1, 2, 2))});
}

}  // namespace
}  // namespace flatgrad::kernels

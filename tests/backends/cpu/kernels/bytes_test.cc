// The kernels on bytes against plain loops, on every target, with and without its dot product.
#include <cmath>
#include <cstring>
#include <random>

#include "backends/cpu/kernels/byte_elements.h"
#include "backends/cpu/kernels/byte_layer.h"
#include "ops/primitives/convolution.h"
#include "tests/backends/cpu/kernels/targets.h"
#include "tests/backends/cpu/kernels/threads.h"

namespace flatgrad::kernels {
namespace {

using primitives::ConvShape;
using primitives::Window;
using primitives::WindowAxis;
using Bytes = std::vector<uint8_t>;

// Half of them are extreme, where a product of pairs would saturate.
Bytes RandomBytes(int64_t count, unsigned seed) {
  std::minstd_rand random(seed + 1);
  constexpr uint8_t kExtremes[] = {0, 127, 128, 255};
  Bytes bytes(count);
  for (uint8_t& byte : bytes) byte = random() % 2 == 0 ? kExtremes[random() % 4] : random();
  return bytes;
}

int ValueOf(uint8_t byte, bool is_signed) { return is_signed && byte > 127 ? byte - 256 : byte; }

uint8_t Rounded(double steps, const Levels& levels) {
  return static_cast<int>(
      std::clamp<double>(std::nearbyint(steps) + levels.zero, levels.low, levels.high));
}

WindowAxis Axis(int64_t input, int64_t kernel = 1, int64_t stride = 1, int64_t pad = 0,
                int64_t dilation = 1) {
  const int64_t output = (input + 2 * pad - (kernel - 1) * dilation - 1) / stride + 1;
  return {input, output, kernel, stride, dilation, pad};
}

Window Plane(WindowAxis height, WindowAxis width) { return {{{{}, height, width}}}; }

// A layer's operands, and its sums by the definition.
struct Case {
  Case(const ByteShape& given, bool signed_weights, bool symmetric)
      : shape(given), weights_signed(signed_weights) {
    const ConvShape& conv = shape.conv;
    x = RandomBytes(conv.batch * conv.window.inputs() * conv.groups * conv.in_channels, 1);
    w = RandomBytes(conv.weights(), 2);
    zeros = symmetric ? Bytes(shape.filters(), signed_weights ? 0 : 128)
                      : RandomBytes(shape.filters(), 3);
    sums.resize(conv.batch * conv.window.outputs() * shape.filters());
    primitives::Convolution{conv}.ForEachTerm([&](int64_t i, int64_t j, int64_t k) {
      sums[k] +=
          (ValueOf(x[i], shape.is_signed) - ValueOf(kZero, shape.is_signed)) *
          (ValueOf(w[j], weights_signed) - ValueOf(zeros[k % shape.filters()], weights_signed));
    });
  }

  // The weights as the layer's matrices, dense.
  Bytes Matrices(const ByteLayer& layer) const {
    const ConvShape& conv = shape.conv;
    const auto [count, depth, columns] =
        std::array{layer.matrices.count, layer.matrices.depth, layer.matrices.columns};
    const int64_t width = conv.window.axes.back().kernel;
    const int64_t padded = shape.IsDepthwise() ? shape.PaddedTaps(layer.loops) : width;
    Bytes matrices(count * depth * columns);
    for (int64_t i = 0; i < std::ssize(matrices); ++i) {
      const int64_t filter = i / columns / depth * columns + i % columns;
      const int64_t channel = i / columns % depth % conv.in_channels;
      const int64_t tap = i / columns % depth / conv.in_channels;
      matrices[i] = tap % padded >= width
                        ? zeros[filter]
                        : w[(filter * conv.in_channels + channel) * conv.window.taps() +
                            tap / padded * width + tap % padded];
    }
    return matrices;
  }

  void Check(const ByteLoops& loops) const {
    const ByteLayer layer(shape, loops);
    ByteMatrices matrices = layer.matrices;
    matrices.is_signed = weights_signed;
    matrices.strides = {matrices.depth * matrices.columns, matrices.columns, 1};
    matrices.zero_strides = {matrices.columns, 1};
    const Bytes dense = Matrices(layer);
    const auto packed = AllocateAligned(matrices.PackedBytes(loops));
    matrices.Pack(loops, dense.data(), zeros.data(), packed.get(), Workers(1, nullptr, 0));
    Bytes unpacked(dense.size());
    matrices.Unpack(loops, packed.get(), unpacked.data());
    ASSERT_EQ(unpacked, dense);

    // Powers of two, so that the steps are exact, and some are ties.
    std::vector<int32_t> bias(shape.filters());
    std::vector<float> factors(shape.filters());
    std::vector<float> shifts(shape.filters());
    for (int i = 0; i < shape.filters(); ++i) {
      bias[i] = 100 * i - 999;
      factors[i] = std::ldexp(1.0F, -7 - i % 5);
      shifts[i] = static_cast<float>(i % 7) / 4;
    }
    Bytes wanted(sums.size() * shape.result_bytes());
    for (size_t i = 0; i < sums.size(); ++i) {
      const size_t filter = i % bias.size();
      const double steps = (sums[i] + bias[filter]) * double{factors[filter]} + shifts[filter];
      const auto number = static_cast<float>(steps);
      if (shape.levels) {
        wanted[i] = Rounded(steps, *shape.levels);
      } else {
        std::memcpy(&wanted[4 * i], shape.scales ? static_cast<const void*>(&number) : &sums[i], 4);
      }
    }
    ForEachThreadCount(RoundUp(layer.needs().thread_scratch_bytes, 64),
                       [&](const Workers& workers) {
                         Bytes y(wanted.size(), 0xAB);
                         layer.Run({x.data(),
                                    kZero,
                                    packed.get(),
                                    reinterpret_cast<std::byte*>(y.data()),
                                    shape.scales ? bias.data() : nullptr,
                                    {factors.data()},
                                    {shifts.data()}},
                                   workers, nullptr);
                         ASSERT_TRUE(y == wanted);
                       });
  }

  static constexpr uint8_t kZero = 201;
  ByteShape shape;
  bool weights_signed;
  Bytes x;
  Bytes w;
  Bytes zeros;
  std::vector<int32_t> sums;
};

void CheckLayers(std::initializer_list<ConvShape> shapes) {
  for (const ConvShape& conv : shapes) {
    // From the last bit on: signed x, scaled, signed w, symmetric w, and floats for a scaled
    // result.
    for (const int choices : {0b0000, 0b0111, 0b1011, 0b1101, 0b1110, 0b11110, 0b10011}) {
      SCOPED_TRACE(testing::Message()
                   << primitives::Convolution{conv}.Parameters().ToString() << choices);
      ByteShape shape = {.conv = conv, .is_signed = (choices & 1) != 0};
      shape.scales = (choices & 2) != 0;
      if (shape.scales && choices < 16)
        shape.levels = shape.is_signed ? Levels{-3, -128, 100} : Levels{7, 7, 255};
      const Case test(shape, (choices & 4) != 0, (choices & 8) != 0);
      ForEachTarget([&] {
        test.Check(FindByteLoops());
        if (&FindByteLoops() != &FindByteLoops(false)) test.Check(FindByteLoops(false));
      });
    }
  }
}

TEST(ByteLayer, MultipliesMatricesOfAnySize) {
  const auto product = [](int64_t m, int64_t k, int64_t n) {
    return ConvShape{1, 1, k, n, Plane({}, Axis(m))};
  };
  CheckLayers({product(1, 1, 1), product(1, 67, 131), product(2, 16, 48), product(9, 452, 64),
               product(71, 8, 70), product(281, 5, 16), product(11, 31, 33), product(15, 4, 32),
               product(7, 4, 8)});
}

TEST(ByteLayer, ConvolvesWithPaddingStridesDilationsAndGroups) {
  CheckLayers({{1, 1, 3, 17, Plane(Axis(11, 7, 2, 3), Axis(12, 7, 2, 3))},
               {2, 1, 20, 8, Plane(Axis(5, 3, 1, 1), Axis(6, 3, 1, 1))},
               {1, 1, 70, 5, Plane(Axis(5, 1, 2), Axis(5, 1, 2))},
               {2, 3, 5, 6, Plane(Axis(6, 2, 1, 2, 3), Axis(7, 3, 2, 1, 2))},
               {1, 2, 8, 16, Plane(Axis(3), Axis(5))},
               {1, 1, 4, 3, Plane(Axis(1, 3, 1, 4), Axis(2, 5, 1, 2))},
               {2, 1, 2, 4, {{{Axis(4, 3, 1, 1), Axis(3, 2), Axis(5, 2, 2, 1)}}}}});
}

TEST(ByteLayer, ConvolvesEachChannelAlone) {
  CheckLayers({{2, 72, 1, 1, Plane(Axis(5, 3, 1, 1), Axis(7, 3, 1, 1))},
               {1, 3, 1, 1, Plane(Axis(13, 5, 2, 2), Axis(41, 5, 2, 2))},
               {1, 16, 1, 1, Plane(Axis(9, 3, 1, 2, 2), Axis(8, 2, 3, 3, 4))},
               {2, 2, 1, 1, Plane({}, Axis(1100, 9, 1, 4))},
               {1, 2, 1, 1, Plane(Axis(1), Axis(1))},
               {2, 5, 1, 1, {{{Axis(4, 3, 1, 1), Axis(3, 2), Axis(5, 2, 2, 1)}}}}});
}

constexpr int64_t kCount = 333;  // Leaves some vectors after the last four, and a tail.

TEST(ByteElements, RoundTiesToEvenAndSaturate) {
  std::vector<float> x = {NAN, HUGE_VALF, -HUGE_VALF, 3e9F, -3e9F};
  while (x.size() < kCount) x.push_back((static_cast<float>(x.size()) - 170) * 3.75F);
  for (const Levels levels : {Levels{3, 0, 255}, Levels{-5, -128, 127}}) {
    Bytes wanted;
    for (const float value : x)
      wanted.push_back(std::isnan(value) ? 0 : Rounded(value / 2.5F, levels));
    ForEachTarget([&] {
      Bytes y(kCount);
      FindByteElementLoops().quantize(x.data(), 2.5F, levels, y.data(), kCount);
      EXPECT_EQ(y, wanted);
    });
  }
}

TEST(ByteElements, LookEveryByteUp) {
  const Bytes table = RandomBytes(256, 1);
  Bytes x;
  Bytes wanted;
  for (int i = 0; i < kCount; ++i) wanted.push_back(table[x.emplace_back(i * 7)]);
  ForEachTarget([&] {
    Bytes y(kCount);
    FindByteElementLoops().look_up(x.data(), table.data(), y.data(), {1, kCount});
    EXPECT_EQ(y, wanted);
  });
}

TEST(ByteElements, AddAndMultiplyByARow) {
  const Bytes a = RandomBytes(kCount, 1);
  const Bytes b = RandomBytes(kCount / 3, 2);
  for (const bool multiplies : {false, true}) {
    const BytePair pair = {
        multiplies, {multiplies, 9, 0.5F}, {!multiplies, 100, 0.03125F}, {11, 2, 120}};
    Bytes wanted;
    for (int i = 0; i < kCount; ++i) {
      const double left = (ValueOf(a[i], multiplies) - 9) / 2.0;
      const double right = (ValueOf(b[i % b.size()], !multiplies) - 100) / 32.0;
      wanted.push_back(Rounded(multiplies ? left * right : left + right, pair.levels));
    }
    ForEachTarget([&] {
      Bytes y(kCount);
      FindByteElementLoops().combine(pair, a.data(), b.data(), 0, y.data(),
                                     {3, kCount / 3, kCount / 3});
      EXPECT_EQ(y, wanted);
    });
  }
}

TEST(ByteElements, FindTheGreatestOfEachWindow) {
  constexpr int64_t kChannels = 70;
  const Window window = {{{Axis(2, 2, 1, 1), Axis(5, 3, 2, 1), Axis(6, 2, 1, 1, 2)}}};
  const Bytes x = RandomBytes(2 * window.inputs() * kChannels, 1);
  const int64_t pixels = 2 * window.outputs();
  for (const bool is_signed : {false, true}) {
    Bytes wanted;
    for (int64_t i = 0; i < pixels * kChannels; ++i) {
      const int64_t image = i / kChannels / window.outputs() * window.inputs();
      int most = -128;
      ForEachTap(window, i / kChannels % window.outputs(), [&](int64_t /*tap*/, int64_t pixel) {
        most = std::max(most, ValueOf(x[(image + pixel) * kChannels + i % kChannels], is_signed));
      });
      wanted.push_back(most);
    }
    ForEachTarget([&] {
      Bytes y(wanted.size());
      for (const Interval part : {Interval{0, 17}, Interval{17, pixels}})
        FindByteElementLoops().window_max(window, kChannels, is_signed, x.data(), y.data(), part);
      EXPECT_EQ(y, wanted);
    });
  }
}

}  // namespace
}  // namespace flatgrad::kernels

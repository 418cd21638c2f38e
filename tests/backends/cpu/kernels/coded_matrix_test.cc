#include "backends/cpu/kernels/coded_matrix.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/cpu/kernels/gemm.h"
#include "graph/scalar.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/targets.h"

namespace flatgrad::kernels {
namespace {

using Floats = std::vector<float>;

template <typename Half>
float Rounded(float x) {
  return ConvertScalar<float>(ConvertScalar<Half>(x));
}

template <typename Half>
Floats RandomFloats(int64_t count, std::mt19937& random) {
  Floats floats(count);
  for (float& x : floats) x = Rounded<Half>(std::normal_distribution<float>()(random));
  return floats;
}

Floats Multiply(const GemmShape& shape, const Floats& a, const void* b, int threads) {
  const Gemm<float> gemm(shape);
  const auto scratch = AllocateAligned(gemm.needs().scratch_bytes);
  const auto rooms = AllocateAligned(threads * gemm.needs().thread_scratch_bytes);
  Floats c(shape.m * shape.n);
  const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, threads);
  tbb::task_arena(threads).execute([&] {
    gemm.Run(a.data(), static_cast<const float*>(b), c.data(), scratch.get(),
             {threads, rooms.get(), gemm.needs().thread_scratch_bytes});
  });
  return c;
}

// `plain` is b as floats, with the shape's steps. Operands are rounded here if the plan says so.
void ExpectProduct(const GemmShape& shape, const Floats& a, const void* b, const Floats& plain) {
  SCOPED_TRACE(absl::StrCat(shape.m, "x", shape.n, "x", shape.k, " rounds ", shape.rounds));
  const bool rounds = Gemm<float>(shape).plan().shape.rounds;
  const auto operand = [&](float x) -> double { return rounds ? Rounded<BFloat16>(x) : x; };
  const Floats c = Multiply(shape, a, b, 1);
  for (int64_t index = 0; index < std::ssize(c); index += 1 + std::ssize(c) / 499) {
    double sum = 0;
    double size = 0;
    for (int64_t k = 0; k < shape.k; ++k) {
      const double term = operand(a[index / shape.n * shape.a.row + k * shape.a.column]) *
                          operand(plain[k * shape.b.row + index % shape.n * shape.b.column]);
      sum += term;
      size += std::abs(term);
    }
    ASSERT_NEAR(c[index], sum,
                size * std::numeric_limits<float>::epsilon() * (3 + std::sqrt(shape.k)))
        << index;
  }
  EXPECT_EQ(Multiply(shape, a, b, 5), c);
}

// With b and its transpose, for rows that are decoded in registers, into L1 and into L2.
void ExpectProducts(const Coding& coding, const std::vector<std::byte>& coded, const Floats& plain,
                    std::mt19937& random) {
  const int64_t k = coding.rows;
  const int64_t n = coding.columns;
  for (const int64_t m : {1, 2, 3, 4, 5, 17, 70}) {
    const Floats a = RandomFloats<float>(m * std::max(k, n), random);
    const Steps steps = random() % 3 == 0 ? Steps{1, m} : Steps{k, 1};
    ExpectProduct({m, n, k, steps, {n, 1}, {}, false, coding, false, random() % 2 == 0}, a,
                  coded.data(), plain);
    if (m % 4 != 1) continue;
    ExpectProduct({m, k, n, {n, 1}, {1, n}, {}, false, coding, true}, a, coded.data(), plain);
  }
}

// Each 16 elements of a row are whole multiples of the row's own step, up to 127, so that rounding
// them to bytes changes nothing. A NaN must then spoil its row alone.
void ExpectByteProducts(const Coding& coding, const std::vector<std::byte>& coded,
                        const Floats& plain, std::mt19937& random) {
  const int64_t k = coding.rows;
  const int64_t n = coding.columns;
  for (const int64_t m : {1, 2, 5, 7, 9, 55}) {
    Floats a(m * k);
    for (int64_t i = 0; i < m * k; ++i) {
      const int level = i % k % 16 == 0 ? -127 : static_cast<int>(random() % 255) - 127;
      a[i] = std::ldexp(static_cast<float>(level),
                        static_cast<int>(i / k % 5 - i % k / coding.block % 3));
    }
    const GemmShape shape = {.m = m,
                             .n = n,
                             .k = k,
                             .a = {k, 1},
                             .b = {n, 1},
                             .b_coding = coding,
                             .rounds_to_bytes = true};
    EXPECT_EQ(Gemm<float>(shape).plan().method == GemmMethod::kByteTiles,
              FindCodedByteProduct(coding) != nullptr);
    ExpectProduct(shape, a, coded.data(), plain);
    a[(m / 2 + 1) * k - 1] = std::numeric_limits<float>::quiet_NaN();
    const Floats c = Multiply(shape, a, coded.data(), 1);
    for (int64_t i = 0; i < m * n; ++i) ASSERT_EQ(std::isnan(c[i]), i / n == m / 2);
  }
}

constexpr std::pair<int64_t, int64_t> kSizes[] = {{1, 1}, {37, 83}, {450, 150}, {4200, 17}};
const Workers kAlone(1, nullptr, 0);

TEST(CodedMatrix, HalvesMultiplyAsTheirFloatsAndComeBackWhole) {
  ForEachTarget([] {
    std::mt19937 random(1);
    for (const auto& [k, n] : kSizes) {
      for (const DType dtype : {kFloat16, kBFloat16}) {
        const Coding coding = {dtype, k, n};
        const Floats plain = dtype == kFloat16 ? RandomFloats<Float16>(k * n, random)
                                               : RandomFloats<BFloat16>(k * n, random);
        Floats given = plain;
        const Steps steps = random() % 2 == 0 ? Steps{1, k} : Steps{n, 1};
        for (int64_t i = 0; i < k * n; ++i)
          given[i / n * steps.row + i % n * steps.column] = plain[i];
        std::vector<std::byte> coded(coding.Bytes());
        EncodeFloats(coding, kFloat32, reinterpret_cast<const std::byte*>(given.data()), steps,
                     coded.data(), kAlone);
        ExpectProducts(coding, coded, plain, random);
        RecoverFloats(coding, coded.data(), kFloat32, reinterpret_cast<std::byte*>(given.data()));
        EXPECT_EQ(given, plain);
      }
    }
  });
}

TEST(CodedMatrix, CodesMultiplyAsTheirFloatsAndComeBackWhole) {
  ForEachTarget([] {
    std::mt19937 random(2);
    for (const auto& [k, n] : kSizes) {
      for (const int64_t bits : {2, 4, 8}) {
        const int64_t blocks[] = {16, 32, 48, 128, RoundUp(k, 16)};
        Coding coding = {kUInt8, k, n, bits, blocks[random() % 5]};
        const auto [factors, draw] = std::array{
            std::pair(kFloat32, &RandomFloats<float>), std::pair(kFloat16, &RandomFloats<Float16>),
            std::pair(kBFloat16, &RandomFloats<BFloat16>)}[random() % 3];
        coding.factors = factors;
        const int64_t count = DivideRoundingUp(k, coding.block);
        const int64_t bytes = DivideRoundingUp(k * bits, 8);
        std::vector<uint8_t> codes(n * bytes);
        for (uint8_t& code : codes) code = static_cast<uint8_t>(random());
        const Floats scales = draw(n * count, random);
        Floats zeros = draw(n * count, random);
        if (random() % 2 == 0)
          zeros.assign(zeros.size(),
                       coding.zero_point.emplace(bits == 8 && random() % 4 > 0 ? 128 : 2));
        Floats plain(k * n);
        for (int64_t i = 0; i < k * n; ++i) {
          const int64_t bit = i % n * bytes * 8 + i / n * bits;
          const int64_t block = i % n * count + i / n / coding.block;
          const int code = (codes[bit / 8] >> bit % 8) % (1 << bits);
          plain[i] = (static_cast<float>(code) - zeros[block]) * scales[block];
        }
        std::vector<std::byte> coded(coding.Bytes());
        EncodeCodes(coding, {codes.data(), {bytes, 1}}, {scales.data(), {count, 1}},
                    {zeros.data(), {count, 1}}, coded.data(), kAlone);
        ExpectProducts(coding, coded, plain, random);
        ExpectByteProducts(coding, coded, plain, random);
        std::vector<uint8_t> recovered(codes.size());
        RecoverCodes(coding, coded.data(), recovered.data());
        EXPECT_EQ(recovered, codes);
      }
    }
  });
}

TEST(CodedMatrix, TheLargestCodesAndBytesDoNotOverflow) {
  ForEachTarget([] {
    const Coding coding = {kUInt8, 256, 16, 4, 256, 0.0F};
    const std::vector<uint8_t> codes(128, 0xFF);
    const float one = 1;
    std::vector<std::byte> coded(coding.Bytes());
    EncodeCodes(coding, {codes.data(), {0, 1}}, {&one, {}}, {&one, {}}, coded.data(), kAlone);
    const GemmShape shape = {1, 16, 256, {256, 1}, {}, {}, false, coding, false, false, true};
    for (const float level : {127.0F, -127.0F}) {
      EXPECT_EQ(Multiply(shape, Floats(256, level), coded.data(), 1), Floats(16, 256 * 15 * level));
    }
  });
}

TEST(CodedMatrix, AnInfiniteWeightReachesOnlyItsColumn) {
  ForEachTarget([] {
    const Coding coding = {kFloat16, 3, 20};
    Floats plain(60, 1);
    plain[25] = std::numeric_limits<float>::infinity();
    std::vector<std::byte> coded(coding.Bytes());
    EncodeFloats(coding, kFloat32, reinterpret_cast<const std::byte*>(plain.data()), {20, 1},
                 coded.data(), kAlone);
    for (const int64_t m : {1, 7}) {
      const Floats c =
          Multiply({m, 20, 3, {3, 1}, {}, {}, false, coding}, Floats(3 * m, 2), coded.data(), 1);
      for (int64_t i = 0; i < m * 20; ++i) EXPECT_EQ(c[i], i % 20 == 5 ? plain[25] : 6);
    }
  });
}

TEST(RoundedProduct, IsTheFloatProductOfRoundedOperands) {
  std::mt19937 random(3);
  for (const auto& [m, n, k] :
       {std::array<int64_t, 3>{16, 16, 16}, {53, 77, 131}, {110, 530, 901}, {20, 33, 2101}}) {
    const Floats a = RandomFloats<float>(2 * m * k, random);
    const Floats b = RandomFloats<float>(2 * k * n, random);
    for (const Steps a_steps : {Steps{k, 1}, Steps{1, m}, Steps{2 * k, 2}}) {
      for (const Steps b_steps : {Steps{n, 1}, Steps{1, k}, Steps{2 * n, 2}}) {
        const GemmShape shape = {
            .m = m, .n = n, .k = k, .a = a_steps, .b = b_steps, .rounds = true};
        EXPECT_EQ(Gemm<float>(shape).plan().shape.rounds, FindPairBlocks() != nullptr);
        ExpectProduct(shape, a, b.data(), b);
      }
    }
  }
}

}  // namespace
}  // namespace flatgrad::kernels

// The row-wise kernels, softmax and normalisation, against their formulas in float64.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "backends/cpu/kernels/row_norm.h"
#include "backends/cpu/kernels/softmax.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/targets.h"
#include "tests/backends/cpu/kernels/threads.h"

namespace flatgrad::kernels {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kGuard = 777;
constexpr std::pair<int64_t, int64_t> kSizes[] = {{3, 1},   {35, 10}, {4, 16},
                                                  {70, 37}, {5, 200}, {2, 5003}};

Floats Random(int64_t count, int seed, float mean = 0, float deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(mean, deviation);
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

Floats Output(int64_t count) { return Floats(count + 16, kGuard); }

// The error is measured against the value's size plus `floor`, the size of terms that cancel in it.
void ExpectClose(const Floats& got, const Doubles& want, double floor) {
  for (size_t i = 0; i < want.size(); ++i) {
    if (got[i] == want[i]) continue;
    ASSERT_NEAR(got[i], want[i], 3e-6 * (std::fabs(want[i]) + floor)) << i << " of " << want.size();
  }
  EXPECT_EQ(std::count(got.end() - 16, got.end(), kGuard), 16) << "wrote past the end";
}

Doubles LogSoftmaxOf(const Floats& x, int64_t columns) {
  Doubles result;
  for (auto row = x.begin(); row != x.end(); row += columns) {
    const double largest = *std::max_element(row, row + columns);
    double sum = 0;
    for (int64_t c = 0; c < columns; ++c) sum += std::exp(row[c] - largest);
    for (int64_t c = 0; c < columns; ++c) result.push_back(row[c] - largest - std::log(sum));
  }
  return result;
}

// Far from 0, with some entries masked.
Floats Logits(int64_t rows, int64_t columns) {
  Floats x = Random(rows * columns, 1, -500, 3);
  for (int64_t i = 1; i < rows * columns && columns > 1; i += 7) x[i] = -kInf;
  return x;
}

void ExpectSoftmaxes(int64_t rows, int64_t columns) {
  const int64_t size = rows * columns;
  const Floats x = Logits(rows, columns);
  const Floats g = Random(size, 2);
  const Doubles log_p = LogSoftmaxOf(x, columns);
  Doubles p(size);
  Doubles dots(rows);
  Doubles sums(rows);
  for (int64_t i = 0; i < size; ++i) {
    p[i] = std::exp(log_p[i]);
    dots[i / columns] += p[i] * g[i];
    sums[i / columns] += g[i];
  }
  Doubles dx(size);
  Doubles log_dx(size);
  for (int64_t i = 0; i < size; ++i) {
    dx[i] = p[i] * (g[i] - dots[i / columns]);
    log_dx[i] = g[i] - p[i] * sums[i / columns];
  }
  const SoftmaxLoops loops = FindSoftmaxLoops();
  Floats y = Output(size);
  Floats got = Output(size);
  loops.softmax(x.data(), y.data(), rows, columns);
  ExpectClose(y, p, 0);
  loops.softmax_bp(y.data(), g.data(), got.data(), rows, columns);
  ExpectClose(got, dx, 0.2);
  loops.log_softmax(x.data(), y.data(), rows, columns);
  ExpectClose(y, log_p, 0.2);
  loops.log_softmax_bp(y.data(), g.data(), got.data(), rows, columns);
  ExpectClose(got, log_dx, 1);
}

TEST(SoftmaxLoops, MatchTheFormulasOnLargeAndMaskedLogits) {
  ForEachTarget([] {
    for (const auto& [rows, columns] : kSizes) ExpectSoftmaxes(rows, columns);
  });
}

TEST(SoftmaxLoops, CrossEntropySkipsLabelsThatAreNoColumn) {
  for (const auto& [rows, columns] : kSizes) {
    const Floats x = Logits(rows, columns);
    const Floats g = Random(rows, 2);
    const Doubles log_p = LogSoftmaxOf(x, columns);
    std::vector<int64_t> labels(rows);
    Doubles losses(rows);
    Doubles dx(rows * columns);
    for (int64_t r = 0; r < rows; ++r) {
      labels[r] = r * 5 % (columns + 2) - 1;
      if (labels[r] < 0 || labels[r] == columns) continue;
      losses[r] = -log_p[r * columns + labels[r]];
      for (int64_t c = 0; c < columns; ++c) {
        dx[r * columns + c] = g[r] * (std::exp(log_p[r * columns + c]) - (c == labels[r] ? 1 : 0));
      }
    }
    const int64_t n = rows;
    const int64_t classes = columns;
    ForEachTarget([&] {
      const SoftmaxLoops loops = FindSoftmaxLoops();
      std::vector<SoftmaxScale> scales(n);
      Floats got = Output(n);
      loops.cross_entropy(x.data(), labels.data(), got.data(), nullptr, n, classes);
      ExpectClose(got, losses, 0.2);
      got = Output(n * classes);
      loops.cross_entropy(x.data(), labels.data(), nullptr, scales.data(), n, classes);
      loops.cross_entropy_bp(x.data(), labels.data(), scales.data(), g.data(), got.data(), n,
                             classes);
      ExpectClose(got, dx, 0.2);
    });
  }
}

TEST(SoftmaxLoops, ABrokenRowGivesNaNButNoGradientWithoutAnUpstream) {
  const Floats x = {1, kNaN, 2, kInf, 0, 1, -kInf, -kInf, -kInf};
  const Floats zeros(9, 0);
  const int64_t labels[] = {0, 1, 2};
  ForEachTarget([&] {
    const SoftmaxLoops loops = FindSoftmaxLoops();
    for (const bool log : {false, true}) {
      Floats y(9);
      Floats dx(9, 1);
      (log ? loops.log_softmax : loops.softmax)(x.data(), y.data(), 3, 3);
      for (const float value : y) EXPECT_TRUE(std::isnan(value));
      (log ? loops.log_softmax_bp : loops.softmax_bp)(y.data(), zeros.data(), dx.data(), 3, 3);
      EXPECT_EQ(dx, zeros);
    }
    Floats losses(3);
    Floats dx(9, 1);
    SoftmaxScale scales[3];
    loops.cross_entropy(x.data(), labels, losses.data(), scales, 3, 3);
    for (const float loss : losses) EXPECT_TRUE(std::isnan(loss));
    loops.cross_entropy_bp(x.data(), labels, scales, zeros.data(), dx.data(), 3, 3);
    EXPECT_EQ(dx, zeros);
  });
}

struct NormCase {
  NormCase(RowNorm shape, float mean)
      : norm(shape),
        x(Random(norm.rows * norm.columns, 1, mean)),
        upstream(Random(norm.rows * norm.columns, 2)),
        scale(Random(norm.columns, 3)),
        bias(Random(norm.columns, 4)) {}

  // y, dx, dscale and dbias.
  std::vector<Floats> Run(bool affine, const Workers& workers) const {
    const int64_t size = norm.rows * norm.columns;
    std::vector<Floats> out = {Output(size), Output(size), Output(norm.columns),
                               Output(norm.columns)};
    std::vector<RowMoments> moments(norm.rows);
    const float* factors = affine ? scale.data() : nullptr;
    NormalizeRows(
        norm, {x.data(), factors, affine ? bias.data() : nullptr, out[0].data(), moments.data()},
        workers);
    NormalizeRowsBp(norm,
                    {x.data(), factors, moments.data(), upstream.data(), out[1].data(),
                     affine ? out[2].data() : nullptr, affine ? out[3].data() : nullptr},
                    AllocateAligned(RowNormBpScratchBytes(norm)).get(), workers);
    return out;
  }

  std::vector<Floats> RunSerially(bool affine) const {
    const int64_t bytes = RowNormBpThreadScratchBytes(norm);
    return Run(affine, Workers(1, AllocateAligned(bytes).get(), bytes));
  }

  std::vector<Doubles> Answers(bool affine) const {
    const int64_t n = norm.columns;
    const auto mean_of = [n](auto term) {
      double sum = 0;
      for (int64_t c = 0; c < n; ++c) sum += term(c);
      return sum / static_cast<double>(n);
    };
    std::vector<Doubles> want = {{}, {}, Doubles(n), Doubles(n)};
    for (int64_t at = 0; at < norm.rows * n; at += n) {
      const double mean = norm.centred ? mean_of([&](int64_t c) { return x[at + c]; }) : 0;
      const double deviation = std::sqrt(
          mean_of([&](int64_t c) { return std::pow(x[at + c] - mean, 2); }) + norm.epsilon);
      const auto unit = [&](int64_t c) { return (x[at + c] - mean) / deviation; };
      const auto h = [&](int64_t c) { return upstream[at + c] * (affine ? scale[c] : 1.0); };
      const double offset = norm.centred ? mean_of(h) : 0;
      const double slope = mean_of([&](int64_t c) { return h(c) * unit(c); });
      for (int64_t c = 0; c < n; ++c) {
        want[0].push_back(affine ? unit(c) * scale[c] + bias[c] : unit(c));
        want[1].push_back((h(c) - offset - unit(c) * slope) / deviation);
        want[2][c] += upstream[at + c] * unit(c);
        want[3][c] += upstream[at + c];
      }
    }
    return want;
  }

  RowNorm norm;
  Floats x;
  Floats upstream;
  Floats scale;
  Floats bias;
};

void ExpectNormalizes(const NormCase& test) {
  for (const bool affine : {false, true}) {
    const std::vector<Doubles> want = test.Answers(affine);
    ForEachTarget([&] {
      const std::vector<Floats> got = test.RunSerially(affine);
      for (int i = 0; i < (affine ? 4 : 2); ++i) {
        ExpectClose(got[i], want[i], i < 2 ? 1 : std::sqrt(test.norm.rows));
      }
    });
  }
}

TEST(RowNorm, MatchesTheFormulasEvenWhenTheMeanDwarfsTheDeviation) {
  for (const auto& [rows, columns] : kSizes) {
    ExpectNormalizes({{rows, columns, /*centred=*/true, 0.01F}, /*mean=*/1e5F});
    ExpectNormalizes({{rows, columns, /*centred=*/false, 0.01F}, /*mean=*/0.5F});
  }
}

TEST(RowNorm, HasTheSameBitsOnAnyNumberOfThreads) {
  const NormCase test({700, 43, /*centred=*/true, 1e-5F}, /*mean=*/2);
  ExpectNormalizes(test);
  const std::vector<Floats> serial = test.RunSerially(true);
  ForEachThreadCount(RowNormBpThreadScratchBytes(test.norm), [&](const Workers& workers) {
    EXPECT_TRUE(test.Run(true, workers) == serial);
  });
}

TEST(RowNorm, ABrokenRowWithNoUpstreamLeavesTheGradientsAlone) {
  for (const bool centred : {false, true}) {
    NormCase clean({3, 21, centred, 1e-5F}, /*mean=*/0);
    std::fill_n(clean.upstream.begin(), 42, 0.0F);
    NormCase broken = clean;
    broken.x[3] = kNaN;
    broken.x[41] = kInf;
    ForEachTarget([&] {
      const std::vector<Floats> got = broken.RunSerially(true);
      const std::vector<Floats> want = clean.RunSerially(true);
      EXPECT_TRUE(std::isnan(got[0][0]));
      for (int i = 1; i < 4; ++i) EXPECT_EQ(got[i], want[i]);
    });
  }
}

}  // namespace
}  // namespace flatgrad::kernels

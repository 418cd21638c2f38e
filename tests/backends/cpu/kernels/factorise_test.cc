// LAPACK on our own loops, at sizes where it works in blocks. The factors must multiply back.
#include "ops/primitives/factorise.h"

#include "backends/cpu/kernels/blas_loops.h"
#include "base/random.h"
#include "tests/backends/cpu/kernels/targets.h"
#include "tests/backends/cpu/kernels/threads.h"

namespace flatgrad::kernels {
namespace {

using primitives::Factoring;
using primitives::Factorise;
using Vector = std::vector<double>;

// With `heavy` added to its diagonal. It is symmetric if asked.
Tensor RandomMatrix(DType dtype, int64_t rows, int64_t columns, double heavy = 0,
                    bool symmetric = false) {
  Tensor matrix = Tensor::Uninitialized({dtype, {rows, columns}});
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t draw = symmetric && i > j ? j * columns + i : i * columns + j;
      matrix.Set(i * columns + j, RandomUnit(7, draw) - 0.5 + (i == j ? heavy : 0));
    }
  }
  return matrix;
}

// The matrix that `stored` is the transpose of, times x. `flipped` takes `stored` itself, and only
// the elements that `reads` chooses by their row and column count.
Vector Times(const Tensor& stored, const Vector& x, bool flipped = false,
             bool (*reads)(int64_t, int64_t) = nullptr) {
  const Vector elements = stored.ToDoubles();
  const int64_t width = stored.shape()[1];
  Vector y(flipped ? stored.shape()[0] : width);
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    for (int64_t j = 0; j < std::ssize(x); ++j) {
      if (reads == nullptr || reads(i, j))
        y[i] += elements[flipped ? i * width + j : j * width + i] * x[j];
    }
  }
  return y;
}

template <typename T>
class Factorisation : public testing::Test {
 protected:
  static constexpr DType kDType = sizeof(T) == 4 ? kFloat32 : kFloat64;

  // On each target, any number of threads must give the same bits, which `check` is then shown.
  static void Factor(const Factorise& how, const std::vector<Tensor>& operands,
                     absl::FunctionRef<void(const std::vector<Tensor>&)> check) {
    const ops::Types types = ops::TypesOf(operands);
    const ops::Types result_types = how.Infer(types);
    std::vector<std::byte> work(how.WorkBytes(types));
    std::vector<const std::byte*> inputs;
    for (const Tensor& operand : operands) inputs.push_back(operand.data());
    ForEachTarget([&] {
      std::vector<Tensor> first;
      ForEachThreadCount(FastBlasLoops<T>::ScratchBytes(256), [&](const Workers& workers) {
        if (workers.threads() % 2 == 0) return;
        std::vector<Tensor> results;
        std::vector<std::byte*> outputs;
        for (const TensorType& type : result_types)
          outputs.push_back(results.emplace_back(Tensor::Uninitialized(type)).mutable_data());
        how.Run<T>({{inputs.data(), outputs.data()}, types, result_types, {}}, 0,
                   FastBlasLoops<T>(workers), absl::MakeSpan(work));
        if (first.empty()) first = results;
        EXPECT_TRUE(std::ranges::equal(results, first, &Tensor::Identical));
      });
      check(first);
    });
  }

  static Vector Probe(int64_t count) { return RandomMatrix(kDType, 1, count).ToDoubles(); }

  static void ExpectNear(const Vector& got, const Vector& want) {
    ASSERT_EQ(got.size(), want.size());
    const double size = std::abs(std::ranges::max(want, {}, [](double x) { return std::abs(x); }));
    for (size_t i = 0; i < got.size(); ++i)
      ASSERT_NEAR(got[i], want[i], 500 * std::numeric_limits<T>::epsilon() * size) << i;
  }
};

using Floats = testing::Types<float, double>;
TYPED_TEST_SUITE(Factorisation, Floats);

TYPED_TEST(Factorisation, CholeskysFactorGivesTheMatrix) {
  const Tensor a = RandomMatrix(this->kDType, 203, 203, 12, /*symmetric=*/true);
  const Vector x = this->Probe(203);
  this->Factor({Factoring::kCholesky}, {a}, [&](const std::vector<Tensor>& u) {
    this->ExpectNear(Times(u[0], Times(u[0], x), /*flipped=*/true), Times(a, x));
  });
}

TYPED_TEST(Factorisation, LuGivesTheRowsThatItNames) {
  for (const int64_t n : {203, 11}) {
    const Tensor a = RandomMatrix(this->kDType, n, n);
    const Vector x = this->Probe(n);
    this->Factor({Factoring::kLu}, {a}, [&](const std::vector<Tensor>& lu) {
      const Vector half = Times(lu[0], x, false, [](int64_t i, int64_t j) { return i <= j; });
      const Vector rest = Times(lu[0], half, false, [](int64_t i, int64_t j) { return i > j; });
      Vector placed(n);
      for (int64_t i = 0; i < n; ++i) placed[lu[1].IntAt(i)] = half[i] + rest[i];
      this->ExpectNear(placed, Times(a, x));
    });
  }
}

TYPED_TEST(Factorisation, SubstitutionSolvesEitherTriangle) {
  const Tensor a = RandomMatrix(this->kDType, 131, 131, 9);
  const Tensor b = RandomMatrix(this->kDType, 131, 150);
  const Vector x = this->Probe(150);
  for (const bool lower : {false, true}) {
    const Factorise how = {.kind = Factoring::kSubstitute, .lower = lower, .transposed = lower};
    this->Factor(how, {a, b}, [&](const std::vector<Tensor>& solved) {
      const auto reads = lower ? +[](int64_t i, int64_t j) { return i >= j; }
                               : +[](int64_t i, int64_t j) { return i <= j; };
      this->ExpectNear(Times(a, Times(solved[0], x, true), !lower, reads), Times(b, x, true));
    });
  }
}

TYPED_TEST(Factorisation, QrAndSvdGiveTheMatrixFromOrthonormalColumns) {
  for (const auto& [rows, columns] : {std::pair(201, 140), std::pair(45, 150)}) {
    const Tensor a = RandomMatrix(this->kDType, columns, rows);
    a.Rows(3, 1).SetToZero();  // A column with nothing to reflect.
    const Vector x = this->Probe(columns);
    const Vector short_x = this->Probe(std::min(rows, columns));
    this->Factor({Factoring::kQr}, {a}, [&](const std::vector<Tensor>& qr) {
      this->ExpectNear(Times(qr[0], Times(qr[1], x)), Times(a, x));
      this->ExpectNear(Times(qr[0], Times(qr[0], short_x), true), short_x);
    });
    this->Factor({Factoring::kSvd}, {a}, [&](const std::vector<Tensor>& suv) {
      Vector scaled = Times(suv[2], x);
      for (int64_t i = 0; i < std::ssize(scaled); ++i) scaled[i] *= suv[0].DoubleAt(i);
      this->ExpectNear(Times(suv[1], scaled), Times(a, x));
      this->ExpectNear(Times(suv[1], Times(suv[1], short_x), true), short_x);
    });
  }
}

TYPED_TEST(Factorisation, EachEigenvectorIsOnlyScaled) {
  constexpr int64_t kRows = 90;
  const Tensor a = RandomMatrix(this->kDType, kRows, kRows);
  this->Factor({Factoring::kEigen}, {a}, [&](const std::vector<Tensor>& found) {
    for (int64_t j = 0; j < kRows; j += 7) {
      Vector real;
      Vector scaled;
      for (int64_t at = 2 * j * kRows; at < 2 * (j + 1) * kRows; at += 2) {
        real.push_back(found[1].DoubleAt(at));
        scaled.push_back(found[0].DoubleAt(2 * j) * real.back() -
                         found[0].DoubleAt(2 * j + 1) * found[1].DoubleAt(at + 1));
      }
      this->ExpectNear(Times(a, real), scaled);
    }
  });
}

using WideFactorisation = Factorisation<double>;

TEST_F(WideFactorisation, TheRootSquaresToTheMatrix) {
  const Tensor a = RandomMatrix(kFloat64, 90, 90, 5);
  const Vector x = Probe(90);
  Factor({Factoring::kRoot}, {a}, [&](const std::vector<Tensor>& zr) {
    ExpectNear(Times(zr[0], Times(zr[1], Times(zr[1], Times(zr[0], x, true)))), Times(a, x));
  });
}

}  // namespace
}  // namespace flatgrad::kernels

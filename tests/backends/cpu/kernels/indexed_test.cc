// The loops beneath gathers, scatters, scans and sorts, at sizes where they split over threads.
#include "backends/cpu/kernels/indexed.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "backends/cpu/kernels/resample.h"
#include "backends/cpu/kernels/scan.h"
#include "base/refusal.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/threads.h"

namespace flatgrad::kernels {
namespace {

// Whole numbers from `least` to `most`, times `unit`.
template <typename T>
std::vector<T> Random(int64_t count, int least, int most, T unit = 1) {
  std::minstd_rand random(count);
  std::vector<T> values(count);
  for (T& value : values) {
    value = unit * static_cast<T>(least + static_cast<int>(random() % (most - least + 1)));
  }
  return values;
}

template <typename T>
std::byte* Bytes(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// For each element that is taken or put, its place in the table.
std::vector<int64_t> Places(const Indexing& how, const std::vector<int64_t>& indices) {
  std::vector<int64_t> places;
  for (int64_t slab = 0; slab < how.batch * how.outer; ++slab) {
    for (int64_t row = 0; row < how.count; ++row) {
      for (int64_t column = 0; column < how.inner; ++column) {
        const int64_t list = slab / how.outer * how.count + row;
        const int64_t index = indices[how.index_per_element ? list * how.inner + column : list];
        places.push_back((slab * how.size + (index + how.size) % how.size) * how.inner + column);
      }
    }
  }
  return places;
}

TEST(Indexed, TakesAndAddsAsPlainLoopsDoOnAnyNumberOfThreads) {
  for (const Indexing& how :
       {Indexing{kFloat32, 1, 1, 301, 900, 67, false}, Indexing{kFloat32, 1, 1, 301, 500, 67, true},
        Indexing{kFloat32, 3, 70, 50, 200, 1, false},
        Indexing{kFloat32, 2, 1, 40000, 100, 2, false}}) {
    const int size = static_cast<int>(how.size);
    const auto indices = Random<int64_t>(how.batch * how.count * how.inner, -size, size - 1);
    const std::vector<int64_t> places = Places(how, indices);
    auto table = Random<float>(how.batch * how.outer * how.size * how.inner, -999, 999, 0.1F);
    auto updates = Random<float>(std::ssize(places), -999, 999, 0.1F);
    std::vector<float> taken;
    std::vector<float> sums = table;
    std::vector<float> replaced(table.size());
    for (size_t i = 0; i < places.size(); ++i) {
      taken.push_back(table[places[i]]);
      sums[places[i]] += updates[i];
      replaced[places[i]] = updates[i];
    }
    ForEachThreadCount(0, [&](const Workers& workers) {
      std::vector<float> y(taken.size());
      Take(how, Bytes(table), indices.data(), Bytes(y), workers);
      EXPECT_EQ(y, taken);
      y.resize(table.size());
      Put(how, Combine::kAdd, Bytes(table), indices.data(), Bytes(updates), Bytes(y), workers);
      EXPECT_EQ(y, sums);
      Put(how, Combine::kReplace, nullptr, indices.data(), Bytes(updates), Bytes(y), workers);
      EXPECT_EQ(y, replaced);
    });
  }
}

TEST(Indexed, AddsOftenRepeatedIndicesAccuratelyWithTheSameBitsOnAnyNumberOfThreads) {
  for (const Indexing& how : {Indexing{kFloat32, 1, 1, 4, 1'000'000, 1, false},
                              Indexing{kFloat32, 1, 2, 4, 9000, 17, false},
                              Indexing{kFloat32, 1, 1, 4, 9000, 33, true}}) {
    std::vector<int64_t> indices(how.count * how.inner);
    for (size_t i = 0; i < indices.size(); ++i) indices[i] = i % 2 == 0 ? 0 : -1;  // A period.
    const std::vector<int64_t> places = Places(how, indices);
    std::vector<float> updates(places.size(), 0.1F);
    auto table = Random<float>(how.outer * how.size * how.inner, 1, 9);
    std::vector<double> sums(table.begin(), table.end());
    for (const int64_t place : places) sums[place] += 0.1F;
    std::vector<float> first;
    ForEachThreadCount(PutScratchBytes(how, Combine::kAdd), [&](const Workers& workers) {
      std::vector<float> y(table.size());
      Put(how, Combine::kAdd, Bytes(table), indices.data(), Bytes(updates), Bytes(y), workers);
      if (first.empty()) first = y;
      EXPECT_EQ(y, first);
    });
    for (size_t i = 0; i < sums.size(); ++i) EXPECT_NEAR(first[i], sums[i], 1e-5 * sums[i]) << i;
  }
}

TEST(Indexed, RefusesABadIndexFromAnyThread) {
  std::vector<int64_t> indices(50000);
  indices.back() = 7;
  std::vector<float> table(7);
  std::vector<float> y(indices.size());
  ForEachThreadCount(0, [&](const Workers& workers) {
    const absl::Status status = Guarded([&] {
      Take({kFloat32, 1, 1, 7, 50000, 1, false}, Bytes(table), indices.data(), Bytes(y), workers);
    });
    EXPECT_EQ(status.message(), "index 7 is out of range for an axis of size 7");
  });
}

TEST(Indexed, FindsTrueElementsWithinBoundsEvenIfTheCountIsWrong) {
  const auto mask = Random<uint8_t>(200001, 0, 1);
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < std::ssize(mask); ++i) {
    if (mask[i] != 0) positions.push_back(i);
  }
  for (const int64_t count : {int64_t{5}, std::ssize(positions), std::ssize(positions) + 5}) {
    std::vector<int64_t> expected = positions;
    expected.resize(count);
    expected.push_back(-1);
    ForEachThreadCount(0, [&](const Workers& workers) {
      std::vector<int64_t> found(count + 1, -1);
      FindTrue(reinterpret_cast<const bool*>(mask.data()), std::ssize(mask), found.data(), count,
               workers);
      EXPECT_EQ(found, expected);
    });
  }
}

TEST(Lines, ScansWideArraysFromTheEnd) {
  const Lines lines = {kInt64, 1, 70, 513};
  auto x = Random<int64_t>(lines.size * lines.inner, -9, 9);
  std::vector<int64_t> expected = x;
  for (int64_t i = std::ssize(x) - lines.inner; i-- > 0;) expected[i] += expected[i + lines.inner];
  ForEachThreadCount(0, [&](const Workers& workers) {
    std::vector<int64_t> y(x.size());
    Scan(lines, ScanOp::kSum, /*reverse=*/true, Bytes(x), nullptr, Bytes(y), workers);
    EXPECT_EQ(y, expected);
  });
}

TEST(Lines, ALongRunningSumDoesNotDrift) {
  std::vector<float> x(100000, 0.1F);
  std::vector<float> y(x.size());
  Scan({kFloat32, 1, 100000, 1}, ScanOp::kSum, false, Bytes(x), nullptr, Bytes(y),
       Workers(1, nullptr, 0));
  EXPECT_FLOAT_EQ(y.back(), 10000);
}

TEST(Lines, ResamplesEverySlabAlike) {
  const SparseMatrix matrix = {{0, 2, 2, 3}, {0, 1, 1}, {1, 2, 3}};
  auto x = Random<float>(3000 * 2 * 5, -9, 9);
  std::vector<float> expected(3000 * 3 * 5);
  for (int slab = 0; slab < 3000; ++slab) {
    for (int i = 0; i < 5; ++i) {
      expected[slab * 15 + i] = x[slab * 10 + i] + 2 * x[slab * 10 + 5 + i];
      expected[slab * 15 + 10 + i] = 3 * x[slab * 10 + 5 + i];
    }
  }
  ForEachThreadCount(0, [&](const Workers& workers) {
    std::vector<float> y(expected.size(), 1);
    Resample({kFloat32, 3000, 2, 5}, matrix, Bytes(x), Bytes(y), workers);
    EXPECT_EQ(y, expected);
  });
}

}  // namespace
}  // namespace flatgrad::kernels

#include "backends/cpu/kernels/find_leaves.h"

#include <algorithm>

#include "backends/cpu/kernels/pieces.h"

namespace flatgrad::kernels {
namespace {

using Branch = primitives::FindLeaves::Branch;

constexpr int64_t kWalks = 256;  // That step together.
constexpr int64_t kMostRows =
    64;  // Among those. They and a few trees stay in the first-level cache.

// Walks take turns, so that none waits for its loads, and those that end drop out with no branch.
// `leaves` gets those of one tree after another. False if a walk went astray.
template <typename X>
bool Walk(const ops::Arrays& arrays, Interval rows, Interval trees, int64_t* leaves) {
  // For each test, the outcomes that pass it: unordered, less, greater and equal, from bit 0 up.
  constexpr uint8_t kPassing[] = {0b1010, 0b0010, 0b1100, 0b0100, 0b1000, 0b0111};
  const uint64_t features = arrays.input_types[0].shape[1];
  const int64_t count = arrays.input_types[1].shape[0];
  const Branch* const branches = arrays.input<Branch>(1);
  const double* const splits = arrays.input<double>(2);
  const X* row_of[kWalks];
  int32_t open[kWalks];
  int32_t left = 0;
  for (int64_t tree = trees.begin, walk = 0; tree < trees.end; ++tree) {
    for (int64_t row = rows.begin; row < rows.end; ++row, ++walk) {
      row_of[walk] = arrays.input<X>(0) + row * features;
      leaves[walk] = arrays.input<int64_t>(3)[tree];
      open[left] = static_cast<int32_t>(walk);
      left += static_cast<int32_t>(leaves[walk] >= 0);
    }
  }
  for (int64_t steps = 0; left > 0; ++steps) {
    if (steps == count) return false;
    for (const int32_t walk : absl::MakeSpan(open, std::exchange(left, 0))) {
      const int64_t link = leaves[walk];
      if (link >= count) return false;
      const Branch& branch = branches[link];
      if (static_cast<uint64_t>(branch.feature) >= features ||
          static_cast<uint64_t>(branch.test) >= std::size(kPassing)) {
        return false;
      }
      const double x = row_of[walk][branch.feature];
      const int outcome = int{x <= splits[link]} + 2 * int{x >= splits[link]};
      int64_t passes = kPassing[branch.test] >> outcome & 1;
      if (x != x && branch.nan_passes != 0) passes = 1;
      const int64_t next = branch.if_false ^ ((branch.if_false ^ branch.if_true) & -passes);
      leaves[walk] = next;
      open[left] = walk;
      left += static_cast<int32_t>(next >= 0);
    }
  }
  return true;
}

// Calls start(rows), and then visit(row, tree, leaf) with each of those rows' trees in order.
void ForEachLeaf(const primitives::FindLeaves& find, const ops::Arrays& arrays,
                 const Workers& workers, const auto& start, const auto& visit) {
  const int64_t all_rows = arrays.input_types[0].shape[0];
  const int64_t all_trees = arrays.input_types[3].size();
  const auto walk = arrays.input_types[0].dtype == kFloat32 ? Walk<float> : Walk<double>;
  const int64_t grain = std::min(DivideRoundingUp(all_rows, 2 * workers.threads()), kMostRows);
  workers.ForRanges(all_rows, grain, [&](int64_t begin, int64_t end, std::byte*) {
    start(Interval{begin, end});
    int64_t links[kWalks];
    for (int64_t first = begin; first < end; first += kMostRows) {
      const Interval rows = {first, std::min(first + kMostRows, end)};
      const int64_t at_once = kWalks / rows.size();
      for (int64_t piece = 0; piece * at_once < all_trees; ++piece) {
        const Interval trees = Piece(all_trees, at_once, piece);
        const bool arrived = walk(arrays, rows, trees, links);
        const int64_t* link = links;
        for (int64_t tree = trees.begin; tree < trees.end; ++tree) {
          for (int64_t row = rows.begin; row < rows.end; ++row, ++link) {
            // The plain walk says what is wrong.
            visit(row, tree,
                  arrived && ~*link < find.leaves ? ~*link : find.LeafOf(arrays, row, tree));
          }
        }
      }
    }
  });
}

}  // namespace

void FindLeaves(const primitives::FindLeaves& find, const ops::Arrays& arrays,
                const Workers& workers) {
  const int64_t trees = arrays.input_types[3].size();
  ForEachLeaf(
      find, arrays, workers, [](Interval) {},
      [&](int64_t row, int64_t tree, int64_t leaf) {
        arrays.output<int64_t>(0)[row * trees + tree] = leaf;
      });
}

void CombineLeaves(const primitives::CombineLeaves& combine, const ops::Arrays& arrays,
                   const Workers& workers) {
  primitives::VisitFloat(arrays.output_types[0].dtype, [&]<typename T>(T) {
    const auto start = [&](Interval rows) {
      std::fill_n(arrays.output<T>(0) + rows.begin * combine.targets, rows.size() * combine.targets,
                  static_cast<T>(primitives::CombineLeaves::StartOf(combine.combine)));
    };
    ForEachLeaf({arrays.input_types[4].shape[0]}, arrays, workers, start,
                [&](int64_t row, int64_t, int64_t leaf) { combine.Add<T>(arrays, row, leaf); });
  });
}

}  // namespace flatgrad::kernels

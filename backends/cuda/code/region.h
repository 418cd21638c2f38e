// Element-wise work and reductions over one space of coordinates, and the steps that compute it.
#pragma once

#include <vector>

#include "backends/cuda/code/steps.h"
#include "ops/primitives/element_op.h"

namespace flatgrad::cuda {

struct Term {
  enum Kind : uint8_t {
    kLoad,
    kNumber,
    kGiven,    // The element that a kernel hands to its epilogue.
    kElement,  // code = ElementOp.
    kCast,
    kStore,
    kReduce,  // code = ReduceOp. Its result is dense, with stride 0 on the axes that it folds.
  };
  bool computes() const { return kind == kElement || kind == kCast || kind == kReduce; }
  bool touches_memory() const { return kind == kLoad || kind >= kStore; }

  Kind kind;
  DType dtype;
  absl::InlinedVector<int, 3> operands;  // Earlier terms.
  Place place;
  Ints strides;  // In elements.
  uint8_t code = 0;
  uint64_t bits = 0;  // Of a number.
  int origin = -1;
};

struct Region {
  int Add(Term term) {
    terms.push_back(std::move(term));
    return static_cast<int>(terms.size()) - 1;
  }
  int64_t size() const { return ElementCount(sizes); }
  // The same with no axis that could merge with its neighbour, and with one axis at least.
  Region Simplified() &&;

  Ints sizes;
  std::vector<Term> terms;
};

// One piece, or more if the region is long or its reductions need another pass.
void AddRegion(Region region, StepList& list);

// Copies or converts a dense array.
void AddCopy(Place from, DType source, Place to, const TensorType& type, StepList& list);

// Whether a region is short enough to end a kernel.
bool FitsEpilogue(const Region& region);

// Returns the function (Index at, Pack<T, width> given) that computes the region for `width`
// elements from the flat position `at` on. Its reductions go to `later`.
std::string WriteEpilogue(Region region, int width, PieceWriter& writer, StepList& list,
                          std::vector<Region>& later);

}  // namespace flatgrad::cuda

#include "runtime/execute/flow/var.h"

#include <algorithm>
#include <bit>

#include "base/memory.h"

namespace flatgrad::runtime {

const VarType& VarPool::Intern(const TensorType& type) {
  std::unique_ptr<VarType>& interned = types_[{type.dtype, type.shape}];
  if (interned) return *interned;
  CheckShape(type.shape);
  const int64_t bytes = type.bytes();
  // Four sizes to each doubling, so that a value which keeps growing still recycles its cells.
  const auto coarse = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)) / 8);
  const int64_t step =
      bytes <= kCellBytes ? int64_t{alignof(Cell)} : std::max(kAlignmentBytes, coarse);
  interned = std::make_unique<VarType>(VarType{type, bytes, IsFloat(type.dtype) && bytes > 0,
                                               ListFor(HeaderBytes(bytes) + RoundUp(bytes, step)),
                                               ListFor(kCellBytes)});
  return *interned;
}

Var VarPool::Borrow(const VarType& type, const std::byte* data) {
  Cell* cell = Take(*type.borrowing);
  *cell = {1, 0, &type, const_cast<std::byte*>(data), nullptr};
  return Var(cell);
}

Var VarPool::Part(const Var& whole, const VarType& type, int64_t offset_bytes) {
  Var part = Borrow(type, whole.data() + offset_bytes);
  part.cell_->owner = whole.cell_->owner;
  if (part.cell_->owner != nullptr) ++part.cell_->owner->owners;
  return part;
}

FreeCells* VarPool::ListFor(int64_t cell_bytes) {
  return &lists_.try_emplace(cell_bytes, FreeCells{nullptr, cell_bytes}).first->second;
}

void VarPool::Refill(FreeCells& list) {
  // Blocks grow with the pool, so that a short loop stays small and a long one allocates seldom.
  constexpr int64_t kLeastBlockBytes = 1024;
  constexpr int64_t kMostBlockBytes = int64_t{1} << 18;
  const int64_t count = std::max<int64_t>(
      1, std::clamp(bytes_ / 8, kLeastBlockBytes, kMostBlockBytes) / list.cell_bytes);
  std::byte* block = blocks_.emplace_back(AllocateAligned(count * list.cell_bytes)).get();
  bytes_ += count * list.cell_bytes;
  for (int64_t index = count; index-- > 0;) {
    list.first = new (block + index * list.cell_bytes) Cell{.owner = list.first};
  }
}

}  // namespace flatgrad::runtime

// The tensors that pass between the iterations of a loop. Unlike a Tensor, a Var costs a few
// nanoseconds to make, copy or compare: it is one pointer, its type is interned, its count of
// owners is not atomic, and its memory is recycled. One thread at a time uses a pool. Internal.
#pragma once

#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/tensor.h"

namespace flatgrad::runtime {

struct Cell;

// The unused cells of one size, linked through `owner`.
struct FreeCells {
  Cell* first = nullptr;
  int64_t cell_bytes = 0;
};

// Equal types of one pool have one address.
struct VarType : TensorType {
  int64_t byte_count;
  bool has_gradient;     // It is a float, and has elements.
  FreeCells* owning;     // For cells that hold the elements.
  FreeCells* borrowing;  // For cells that point to them.
};

struct Cell {
  int32_t owners;
  int32_t slot;  // Where its gradient gathers (machine.h), or 0.
  const VarType* type;
  std::byte* data;
  Cell* owner;  // Of the elements: this cell, another, or null for memory outside the pool.
};

// Null stands for an operand that is left out, or for zeros.
class Var {
 public:
  Var() = default;
  Var(const Var& other) : cell_(other.cell_) {
    if (cell_ != nullptr) ++cell_->owners;
  }
  Var(Var&& other) noexcept : cell_(std::exchange(other.cell_, nullptr)) {}
  Var& operator=(Var other) noexcept {
    std::swap(cell_, other.cell_);
    return *this;
  }
  ~Var() {
    for (Cell* cell = cell_; cell != nullptr && --cell->owners == 0;) {
      Cell* owner = cell->owner;
      FreeCells& list = *(owner == cell ? cell->type->owning : cell->type->borrowing);
      cell->owner = std::exchange(list.first, cell);
      cell = owner == cell ? nullptr : owner;
    }
  }

  explicit operator bool() const { return cell_ != nullptr; }
  const VarType& type() const { return *cell_->type; }
  std::byte* data() const { return cell_->data; }
  int32_t slot() const { return cell_ != nullptr ? cell_->slot : 0; }
  void set_slot(int32_t slot) { cell_->slot = slot; }
  // Whether it has elements of its own, which no other Var shows.
  bool IsAlone() const { return cell_->owners == 1 && cell_->owner == cell_; }
  bool OwnsElements() const { return cell_->owner == cell_; }
  Tensor AsTensor() const { return Tensor::Borrow(type(), data(), nullptr); }

 private:
  friend class VarPool;
  explicit Var(Cell* cell) : cell_(cell) {}

  Cell* cell_ = nullptr;
};

using Vars = absl::InlinedVector<Var, 16>;
using VarSpan = absl::Span<const Var>;

// Must outlive its Vars.
class VarPool {
 public:
  const VarType& Intern(const TensorType& type);

  Var Uninitialized(const VarType& type) {
    Cell* cell = Take(*type.owning);
    *cell = {1, 0, &type, reinterpret_cast<std::byte*>(cell) + HeaderBytes(type.byte_count), cell};
    return Var(cell);
  }
  // The memory of a Var that is alone, for another value of its size. The first is of no more use.
  static Var Reuse(const Var& given, const VarType& type) {
    given.cell_->type = &type;
    given.cell_->slot = 0;
    return given;
  }
  Var Borrow(const VarType& type, const std::byte* data);
  // Shares the elements of `whole` from an offset on, and has no slot.
  Var Part(const Var& whole, const VarType& type, int64_t offset_bytes);

  int64_t bytes() const { return bytes_; }  // That it has taken from the system.

 private:
  static constexpr int64_t kCellBytes = sizeof(Cell);
  // Elements that fill a cache line start on one.
  static int64_t HeaderBytes(int64_t bytes) {
    return bytes <= kCellBytes ? kCellBytes : 2 * kCellBytes;
  }

  Cell* Take(FreeCells& list) {
    if (list.first == nullptr) Refill(list);
    return std::exchange(list.first, list.first->owner);
  }
  void Refill(FreeCells& list);
  FreeCells* ListFor(int64_t cell_bytes);

  std::vector<std::shared_ptr<std::byte>> blocks_;
  int64_t bytes_ = 0;
  std::unordered_map<int64_t, FreeCells> lists_;
  absl::flat_hash_map<std::pair<DType, Shape>, std::unique_ptr<VarType>> types_;
};

}  // namespace flatgrad::runtime

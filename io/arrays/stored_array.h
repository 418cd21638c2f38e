// An array whose elements may still be in their file. Internal.
#pragma once

#include <bit>
#include <map>
#include <string>

#include "graph/tensor.h"
#include "io/files/input_file.h"

namespace flatgrad {

// Copies are cheap, and any number of threads may read. Reading refuses as InputFile does.
class StoredArray {
 public:
  StoredArray(Tensor tensor);
  // `elements` are row-major, and big-endian ones are read at once. Refuses (refusal.h) a bad
  // shape or a wrong size.
  StoredArray(TensorType type, InputFile elements, std::endian order = std::endian::little);

  const TensorType& type() const { return type_; }
  // Of `count` rows from `begin` on, along the first axis.
  void PrefetchRows(int64_t begin, int64_t count) const { Rows(begin, count).Prefetch(); }
  void ReadRows(int64_t begin, int64_t count, std::byte* destination) const;
  // Shares the elements if they are in memory.
  Tensor Load() const;

 private:
  InputFile Rows(int64_t begin, int64_t count) const;

  TensorType type_;
  InputFile elements_;
};

using StoredArrays = std::map<std::string, StoredArray, std::less<>>;

}  // namespace flatgrad

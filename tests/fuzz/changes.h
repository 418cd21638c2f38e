// What the mutators of foreign formats share. libFuzzer's own changes mostly break a file's
// envelope (a length, an offset, a CRC), so these open it, change the content and close it again.
#pragma once

#include <cstdint>
#include <random>
#include <string>

#include "absl/functional/function_ref.h"
#include "graph/tensor.h"

namespace flatgrad::testing {

class Changes {
 public:
  using Change = absl::FunctionRef<std::string(Changes&, const std::string&)>;

  // The work of LLVMFuzzerCustomMutator. It applies `change` to the file, or to one entry if that
  // is a zip archive. Now and then, and if `change` refuses, the envelope's own bytes change.
  static size_t Apply(uint8_t* data, size_t size, size_t max_size, unsigned seed, Change change);

  size_t Below(size_t count) { return random_() % count; }
  bool OneIn(size_t count) { return Below(count) == 0; }
  template <typename List>
  auto& OneOf(List& list) {
    return list[Below(std::size(list))];
  }

  // A neighbour, a small number, or one at the edge of some type.
  int64_t Integer(int64_t old);
  double Real(double old);
  // By libFuzzer's own mutations.
  std::string Bytes(std::string old);
  // Repeats or cuts raw elements to fill `type`, if that is small, and changes one of them.
  std::string Elements(std::string old, const TensorType& type);

 private:
  explicit Changes(unsigned seed) : random_(seed) {}

  std::string InArchive(const std::string& bytes, Change change);

  std::mt19937_64 random_;
};

}  // namespace flatgrad::testing

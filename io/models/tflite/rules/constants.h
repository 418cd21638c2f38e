// A file's constants as values of a draft.
//
// A quantised one is stored as its real values, which train, and a node rounds those as the file
// did. So a run sees the file's own integers. Large ones take no memory until they are asked for.
#pragma once

#include "io/models/tflite/file/source.h"
#include "io/models/tflite/rules/operation.h"

namespace flatgrad::importers::tflite {

// It gives the values that come from one tensor their names.
class TensorWriter : public NodeWriter {
 public:
  TensorWriter(Draft& into, std::string of) : NodeWriter(into) { name = std::move(of); }

 private:
  std::string NameFor(absl::string_view role) const override {
    return absl::StrCat(name, ".", role.empty() ? "number" : role);
  }
};

std::string NameOf(const ArrayT& tensor);  // Never empty.

class Constants {
 public:
  Constants(Draft& draft, Source& source);

  // Tensors with the same buffer and form are one value, in whatever subgraph they lie.
  Slot SlotOf(const SubGraphT& subgraph, const ArrayT& tensor);
  // The elements of a value that is a constant as it stands; else none.
  Tensor DataOf(Value value) const;
  // Counts a tensor of that type toward the limit.
  Tensor Zeros(const TensorType& type);

 private:
  Slot Add(const SubGraphT& subgraph, const ArrayT& tensor, Value leaf);
  Tensor Elements(const ArrayT& tensor);
  Value AddQuantized(const ArrayT& tensor, Value leaf);
  Value AddBlocks(const SubGraphT& subgraph, const ArrayT& tensor, Value leaf);

  struct Known {
    Value leaf;
    Slot slot;
  };

  Draft& draft_;
  Source& source_;
  Allowance allowance_;
  absl::flat_hash_map<std::string, Known> known_;
  absl::flat_hash_map<ValueId, Tensor> plain_;
};

}  // namespace flatgrad::importers::tflite

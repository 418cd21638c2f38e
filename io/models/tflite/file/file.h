// A .tflite file, verified and unpacked, with its buffers left where they lie. Each number in it
// that names a tensor, a buffer, an operator's code or a signature's subgraph is in range.
#pragma once

#include <string>
#include <vector>

#include "base/os.h"
#include "graph/shape.h"
#include "io/archives/zip.h"
#include "schema/tflite_generated.h"

namespace flatgrad::importers::tflite {

using schema::ArrayT;
using schema::OperatorT;
using schema::SubGraphT;
using schema::Type;

// Refuses (see refusal.h) a damaged file. Others that it names must lie in `folder`.
struct File {
  File(const SharedBytes& whole, const std::string& folder);

  // Such as "CONV_2D", a custom op's own name, or "operator 300".
  std::string NameOf(const OperatorT& op) const;
  const SubGraphT& Subgraph(int64_t index) const;  // Refuses one that is not there.
  // Empty unless it is a constant.
  const SharedBytes& BytesOf(const ArrayT& tensor) const { return buffers[tensor.buffer]; }
  uint32_t AddBuffer(SharedBytes added);

  SharedBytes Metadata(absl::string_view name) const;  // Empty if there is none.
  // The entries of the archive at the file's end.
  std::vector<ZipEntry> Attachments() const;

  SharedBytes bytes;
  schema::ModelT model;              // Without its buffers.
  std::vector<SharedBytes> buffers;  // Those of other files too. The first is empty.
  size_t total_bytes = 0;            // Of all its files.
  bool has_unknown_fields = false;   // Which `model` has lost.
};

// Null if the operand is left out.
inline ArrayT* OperandOf(const SubGraphT& subgraph, const OperatorT& op, size_t index) {
  const bool has = index < op.inputs.size() && op.inputs[index] >= 0;
  return has ? subgraph.tensors[op.inputs[index]].get() : nullptr;
}

// The defaults, if the operator has no such table.
template <typename Options>
const Options& OptionsOf(const OperatorT& op) {
  static const Options kDefaults;
  const bool has = op.options.type == schema::OptionsUnionTraits<Options>::enum_value &&
                   op.options.value != nullptr;
  return has ? *static_cast<const Options*>(op.options.value) : kDefaults;
}

inline Ints IntsOf(const std::vector<int32_t>& list) { return {list.begin(), list.end()}; }

// The file again, with only the buffers that are used, and then the attachments, if any.
void WriteModel(File file, const std::vector<ZipEntry>& attachments, ByteSink sink);

}  // namespace flatgrad::importers::tflite

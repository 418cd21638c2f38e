// Arrays on disk or in memory: .npz, .npy, .safetensors and IDX, each plain or gzipped.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "graph/tensor.h"
#include "io/arrays/stored_array.h"
#include "io/files/output_file.h"

namespace flatgrad {

using NameFilter = absl::FunctionRef<bool(absl::string_view name)>;

// Recognises the format by content. `wanted` is asked about every name, and only the arrays that it
// accepts are decoded. The single nameless array of a .npy or IDX file always comes, as "". Errors
// start with the path.
absl::StatusOr<NamedTensors> LoadArrayFile(
    const std::string& path, NameFilter wanted = [](absl::string_view) { return true; });

// The same from an open file, or from memory, which the tensors may then share.
absl::StatusOr<NamedTensors> ReadArrays(const InputFile& file, NameFilter wanted);

// The same, but it refuses (refusal.h), and elements that need no decoding stay in the file.
StoredArrays OpenArrays(InputFile file, NameFilter wanted);

// What a gzip file holds, or any other file as it is. It may refuse.
InputFile Unpacked(InputFile file);

// Writes atomically, by extension: .npy (exactly one array), .safetensors, and otherwise an
// uncompressed .npz. NumPy has no bfloat16, so its formats get float32 in that one's place.
absl::Status SaveArrayFile(const NamedTensors& arrays, const std::string& path,
                           const WriteOptions& options = {});

// The name of the array format that `bytes` start like, or nothing.
absl::string_view ArrayFormatOf(absl::string_view bytes);

}  // namespace flatgrad

// NumPy's .npy (versions 1 to 3), and .npz, which is a zip archive of them. Internal.
#pragma once

#include "io/arrays/array_file.h"

namespace flatgrad {

bool LooksLikeNpy(absl::string_view bytes);
StoredArray OpenNpy(const InputFile& file);
void WriteNpy(const Tensor& tensor, ByteSink sink);

StoredArrays OpenNpz(const InputFile& file, NameFilter wanted);
void WriteNpz(const NamedTensors& arrays, ByteSink sink);

}  // namespace flatgrad

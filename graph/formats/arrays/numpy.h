// NumPy's .npy (versions 1 to 3), and .npz, which is a zip archive of them. Internal.
#pragma once

#include "flatgrad/graph/formats/array_file.h"

namespace flatgrad {

bool LooksLikeNpy(absl::string_view bytes);
// Shares `bytes` if they are little-endian, row-major and aligned.
Tensor ReadNpy(const SharedBytes& bytes);
void WriteNpy(const Tensor& tensor, ByteSink sink);

NamedTensors ReadNpz(const SharedBytes& bytes, NameFilter wanted);
void WriteNpz(const NamedTensors& arrays, ByteSink sink);

}  // namespace flatgrad

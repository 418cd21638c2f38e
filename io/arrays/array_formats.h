// The formats behind array_file.h, each in the file of its name. Internal.
#pragma once

#include "io/arrays/array_file.h"

namespace flatgrad {

bool LooksLikeNpy(absl::string_view bytes);
StoredArray OpenNpy(const InputFile& file);
void WriteNpy(const Tensor& tensor, ByteSink sink);

StoredArrays OpenNpz(const InputFile& file, NameFilter wanted);
void WriteNpz(const NamedTensors& arrays, ByteSink sink);

bool LooksLikeSafetensors(absl::string_view bytes);
StoredArrays OpenSafetensors(const InputFile& file, NameFilter wanted);
void WriteSafetensors(const NamedTensors& arrays, ByteSink sink);

bool LooksLikeIdx(absl::string_view bytes);
StoredArray OpenIdx(const InputFile& file);

}  // namespace flatgrad

// safetensors: a 64-bit length, a JSON header of that length, then the elements. Internal.
#pragma once

#include "io/arrays/array_file.h"

namespace flatgrad {

bool LooksLikeSafetensors(absl::string_view bytes);
StoredArrays OpenSafetensors(const InputFile& file, NameFilter wanted);
void WriteSafetensors(const NamedTensors& arrays, ByteSink sink);

}  // namespace flatgrad

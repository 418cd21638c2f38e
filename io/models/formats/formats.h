// The formats of models. A new reader gets a row here.
#pragma once

#include <array>

#include "io/files/raw_tensor.h"
#include "io/files/text.h"
#include "io/models/fg/fg.h"
#include "io/models/onnx/reader.h"
#include "io/models/samediff/reader.h"
#include "io/models/tflite/reader.h"

namespace flatgrad {

struct ModelFormat {
  absl::string_view name;
  const char* part;  // Its word in a trimmed build; empty if every build keeps it.
  bool (*recognises)(absl::string_view bytes);
  // Files that the model refers to are in `folder`, which is empty if there is none.
  Graph (*read)(const InputFile& file, const std::string& folder);
  bool is_ours = false;
};

// Tried in order, so formats with a firm signature come first.
inline constexpr auto kModelFormats = std::to_array<ModelFormat>({
    {".fg", "", LooksLikeFg, [](const auto& file, const auto&) { return ReadFgFile(file); }, true},
    {"TFLite", "tflite", LooksLikeTflite, ReadTflite},
    {"its JSON form", "json", LooksLikeJson,
     [](const auto& file, const auto&) {
       CheckJsonSize(file.size());
       return ReadFgJson(file.Read().view);
     },
     true},
    {"SameDiff", "samediff", LooksLikeSameDiff,
     [](const auto& file, const auto&) { return ReadSameDiff(file.Read()); }},
    {"ONNX", "onnx", LooksLikeOnnx, ReadOnnx},
});

}  // namespace flatgrad

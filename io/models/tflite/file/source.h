// What a graph remembers of its TFLite file, whatever has become of that file since.
#pragma once

#include <map>

#include "io/models/kit/source_file.h"
#include "io/models/tflite/file/layers.h"

namespace flatgrad::importers::tflite {

struct Source : SourceFile {
  Source(const SharedBytes& bytes, const std::string& folder)
      : SourceFile(".tflite"), file(bytes, folder), layers(SettleLayers(file)) {}

  File file;
  Layers layers;
  // For a constant, the leaf that holds it. For any other tensor, its real value.
  absl::flat_hash_map<const ArrayT*, std::string> names;
  absl::flat_hash_map<const ArrayT*, std::string> ports;  // An input, or an output's real value.
  NamedTensors as_read;                                   // The graph's stored tensors.
};

}  // namespace flatgrad::importers::tflite

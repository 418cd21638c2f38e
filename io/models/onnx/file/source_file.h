// What a graph remembers of its ONNX file, so that weights can be written back whatever has become
// of that file since. It holds no second copy of the weights.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "base/os.h"
#include "io/models/kit/source_file.h"

namespace flatgrad {

struct OnnxSource : SourceFile {
  OnnxSource() : SourceFile(".onnx") {}

  // The model, as its module was restored, without the elements of its large tensors.
  std::string skeleton;
  // For each leaf that is an initializer or a Constant node: the number of its graph in AllGraphs,
  // and its name there. The graph's leaf has an initializer's elements.
  std::map<std::string, std::pair<int, std::string>> places;
  // By their numbers in AllTensors, the other elements that the skeleton lacks.
  std::map<int, SharedBytes> elements;
  absl::Status unreadable;  // Why one of those is missing, if no node needed it.
  // The leaves that are not initializers, to tell which have changed.
  NamedTensors as_read;
};

}  // namespace flatgrad

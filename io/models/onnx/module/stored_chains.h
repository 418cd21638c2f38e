// The values that follow from stored ones alone, such as a weight that is split and transposed on
// its way to a layer.
#pragma once

#include <optional>
#include <string>

#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

class StoredChains {
 public:
  explicit StoredChains(ModelEditor& editor) : editor_(editor) {}

  // Notes the node's results, unless it reads something that is not stored. Nodes come in order.
  bool Extend(const onnx::NodeProto& node);

  bool IsStored(const std::string& value) const { return ChainOf(value).has_value(); }
  // The one initializer of floats that the value comes from, in a few steps; or "".
  std::string RootOf(const std::string& value) const;
  // A value that has a root, computed once more from another.
  std::string Rerooted(const std::string& value, const std::string& root);

 private:
  struct Chain {
    std::string root;  // "" if it has no floats.
    int length = 0;    // Too great if it has several roots.
  };

  std::optional<Chain> ChainOf(const std::string& value) const;

  ModelEditor& editor_;
  absl::flat_hash_map<std::string, Chain> chains_;  // For the results of nodes.
  absl::flat_hash_map<std::pair<std::string, std::string>, std::string> rerooted_;
};

}  // namespace flatgrad::importers::onnx_format

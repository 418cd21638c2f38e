// The module that a node of the TorchScript exporter belongs to.
//
// A node's name is the path of the modules that were running: "/layer1/layer1.0/conv1/Conv". That
// leaves out containers that are never called, and numbers a module that is called again, as
// "/conv1_1/Conv". The tensors that kept their names settle both.
#pragma once

#include <string>

#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

// The node's name up to its last slash, or "".
std::string ScopeOf(const onnx::NodeProto& node);

// That scope with dots, as far as it alone tells the module: "layer1.0.conv1".
std::string DottedScopeOf(const onnx::NodeProto& node);

class Scopes {
 public:
  explicit Scopes(ModelEditor& editor);

  std::string ModuleOf(const onnx::NodeProto& node) const;  // "layer1.0.conv1", or "".
  // Whether the named tensor lies in the node's module or below it.
  static bool Owns(const onnx::NodeProto& node, absl::string_view tensor);

 private:
  absl::flat_hash_map<std::string, std::string> modules_;  // By the path with dots.
};

}  // namespace flatgrad::importers::onnx_format

// Where each node came from, by what its exporter left on it:
//  - PyTorch's default exporter: the modules and a Python traceback, in the node's metadata.
//  - The TorchScript exporter: the modules in its name, and with `verbose` the stack in its doc.
//  - tf2onnx: the layers in its name.
//  - flatgrad: the origin itself, in the metadata.
#pragma once

#include <onnx/onnx_pb.h>

#include <memory>

#include "graph/origin.h"

namespace flatgrad::importers::onnx_format {

class NodeOrigins {
 public:
  explicit NodeOrigins(const onnx::ModelProto& model)
      : from_tensorflow_(model.producer_name() == "tf2onnx") {}

  // Null if the node does not say. Its line is the innermost one outside PyTorch, if there is any.
  std::shared_ptr<const Origin> Of(const onnx::NodeProto& node);

 private:
  std::string ModuleInName(const onnx::NodeProto& node) const;

  bool from_tensorflow_;
  std::shared_ptr<const Origin> latest_;
};

}  // namespace flatgrad::importers::onnx_format

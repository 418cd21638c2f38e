// The adapters of ai.onnx.ml's three tree ensembles, which all become a tree_ensemble.
#pragma once

#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

void TreeEnsemble(OnnxNode& node);
void TreeEnsembleRegressor(OnnxNode& node);
void TreeEnsembleClassifier(OnnxNode& node);

}  // namespace flatgrad::importers::onnx_format

// Integers of 4 and of 2 bits, which quantised models hold and we have no dtype for.
//
// They are held in int8. Their type matters only to an op that makes them, so those that just read
// their values may use them, QuantizeLinear clips to their range, and any other op is Unsupported.
#pragma once

#include "io/models/onnx/rules/onnx_node.h"

namespace onnx {
class TensorProto;
}  // namespace onnx

namespace flatgrad::importers::onnx_format {

class ParsedModel;

// Defines `value` and returns true, if the tensor is narrow.
bool AddNarrowInitializer(ParsedModel& model, const onnx::TensorProto& tensor, Value value,
                          OnnxDraft& draft);

// For a node that has its op, and has not been adapted.
void CheckNarrowInputs(const OnnxNode& node);

// Tells a DequantizeLinear of blocks how few bits its integers have.
void StateNarrowRange(OnnxNode& node);

// Adapts a QuantizeLinear and returns true, if its result is narrow.
bool QuantizeToNarrow(OnnxNode& node);

}  // namespace flatgrad::importers::onnx_format

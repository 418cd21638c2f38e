// Traces branches and loops as ONNX's If and Loop. Their partners are branches and loops again, so
// every order of derivative can be saved. Internal.
#pragma once

#include <memory>

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::exporting {

// For ops that expand into a Trace. What cannot stay a branch or a loop is written out.
std::unique_ptr<runtime::ControlFlow> MakeTracedFlow();

}  // namespace flatgrad::exporting

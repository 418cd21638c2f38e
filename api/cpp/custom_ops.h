// Turns the ops of an embedding program or a plugin into records. Internal; a bad op is refused
// (refusal.h).
#pragma once

#include "flatgrad/custom_op.h"
#include "graph/graph.h"

namespace flatgrad::api {

// For Graph::custom_ops. It holds copies of the ops.
std::shared_ptr<const ops::OpRegistry> RegistryOf(absl::Span<const CustomOp> ops);

// The ops keep their library loaded.
std::vector<CustomOp> LoadPlugin(const std::string& path);

}  // namespace flatgrad::api

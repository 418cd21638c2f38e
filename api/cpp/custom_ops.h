// Turns the ops of an embedding program or a plugin into records. Internal; a bad op is refused
// (refusal.h).
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"

namespace flatgrad {

struct CustomOp;
namespace ops {
class OpRegistry;
}

namespace api {

// For Graph::custom_ops. It holds copies of the ops.
std::shared_ptr<const ops::OpRegistry> RegistryOf(absl::Span<const CustomOp> ops);

// The ops keep their library loaded.
std::vector<CustomOp> LoadPlugin(const std::string& path);

}  // namespace api
}  // namespace flatgrad

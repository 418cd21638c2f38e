// A walk (graph/walk.h) that finds an op under any of its names. Internal.
#pragma once

#include "graph/walk.h"
#include "ops/language/registry.h"

namespace flatgrad::runtime {

class Walk : public NodeWalk {
 public:
  explicit Walk(const Graph& graph) : NodeWalk(graph, BuiltinName) {}

 private:
  static absl::string_view BuiltinName(absl::string_view name) {
    const ops::Op* op = ops::BuiltinOps().Find(name);
    return op == nullptr ? absl::string_view() : op->name;
  }
};

}  // namespace flatgrad::runtime

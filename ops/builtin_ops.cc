#include "flatgrad/ops/registry.h"

namespace flatgrad::ops {

// The build lists the files of families/ in op_families.inc.
#define FLATGRAD_FAMILY(name, add) void add(OpRegistry& registry);
#include "flatgrad/op_families.inc"
#undef FLATGRAD_FAMILY

const OpRegistry& BuiltinOps() {
  static const OpRegistry* const kRegistry = [] {
    auto* registry = new OpRegistry;
#define FLATGRAD_FAMILY(name, add) \
  registry->StartFamily(#name);    \
  add(*registry);
#include "flatgrad/op_families.inc"
#undef FLATGRAD_FAMILY
    return registry;
  }();
  return *kRegistry;
}

}  // namespace flatgrad::ops

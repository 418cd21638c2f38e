#include "ops/builtin_ops.h"

#include "absl/strings/strip.h"
#include "graph/trimming.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {

// The build lists the files of families/ in op_families.inc.
#define FLATGRAD_FAMILY(name, add) void add(OpRegistry& registry);
#include "ops/families.inc"
#undef FLATGRAD_FAMILY

const OpRegistry& BuiltinOps() {
  static const OpRegistry* const kRegistry = [] {
    auto* registry = new OpRegistry;
#define FLATGRAD_FAMILY(name, add) \
  registry->StartFamily(#name);    \
  add(*registry);
#include "ops/families.inc"
#undef FLATGRAD_FAMILY
    // An op that was left out, but whose family stays, still serves other ops' expansions.
    for (const std::string_view name : kLeftOut) {
      auto* op = const_cast<Op*>(registry->Find({name.data(), name.size()}));
      if (op != nullptr) op->internal = true;
    }
    return registry;
  }();
  return *kRegistry;
}

void RefuseIfLeftOut(absl::string_view op) {
  while (absl::ConsumeSuffix(&op, kPartnerSuffix)) continue;
  if (!op.empty() && !Keeps({op.data(), op.size()})) RefuseLeftOut("op " + Quoted(op), op);
}

}  // namespace flatgrad::ops

// Gathers the families into the built-in ops, which language/registry.h declares.
#include "absl/strings/strip.h"
#include "graph/trimming.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {

// The build lists the files of families/ in families.inc.
#define FLATGRAD_ENTRY(stem, name) void Add##name##Ops(OpRegistry& registry);
#include "ops/families.inc"
#undef FLATGRAD_ENTRY

const OpRegistry& BuiltinOps() {
  static const OpRegistry* const kRegistry = [] {
    auto* registry = new OpRegistry;
#define FLATGRAD_ENTRY(stem, name) \
  registry->StartFamily(#stem);    \
  if constexpr (Keeps("ops/families/" #stem ".cc")) Add##name##Ops(*registry);
#include "ops/families.inc"
#undef FLATGRAD_ENTRY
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
  if (!KeepsWord({op.data(), op.size()})) RefuseLeftOut("op " + Quoted(op), op);
}

}  // namespace flatgrad::ops

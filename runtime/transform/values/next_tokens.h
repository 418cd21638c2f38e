// Tells a language model's loss from other cross-entropies. Internal.
#pragma once

#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {

inline bool AreNextTokens(const Walk& walk, ValueId labels) {
  return walk.MadeBy(walk.Skip(labels, {OpKind::kSameOrder}), {"next_tokens"}) != nullptr;
}

}  // namespace flatgrad::runtime

// Says which file, node or option a refusal (refusal.h) is about. Internal.
#pragma once

#include "base/refusal.h"

namespace flatgrad {

// Returns what `work` does, and puts `where()` before the message of its refusal.
template <typename Where, typename Work>
auto Locating(const Where& where, const Work& work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    throw Refusal{Within(where(), refusal.status)};
  }
}

// The same for words that are at hand, such as a path.
template <typename Work>
auto About(absl::string_view where, const Work& work) {
  return Locating([where] { return where; }, work);
}

}  // namespace flatgrad

// How a reader gives up on one node, and not on the model. The node stays in the graph under an op
// that no registry has, so only a run that needs it is refused.
#pragma once

#include <optional>
#include <string>

#include "base/refusal.h"

namespace flatgrad::importers {

// Refuses with UNIMPLEMENTED. The pieces name the feature, and will complete the op's name.
template <typename... Pieces>
[[noreturn]] void Unsupported(const Pieces&... pieces) {
  RefuseWith(absl::StatusCode::kUnimplemented, absl::StrCat(pieces...));
}

// Runs `work`, and returns what it found Unsupported, if anything. Other refusals pass on.
inline std::optional<std::string> UnsupportedIn(absl::FunctionRef<void()> work) {
  const absl::Status status = GuardedStatus(work);
  if (absl::IsUnimplemented(status)) return std::string(status.message());
  OrRefuse(status);
  return std::nullopt;
}

// "family::op", or "family::op(feature)" if only that feature is lacking.
inline std::string UnsupportedOp(absl::string_view family, absl::string_view op,
                                 const std::optional<std::string>& feature) {
  return absl::StrCat(family, "::", op, feature ? "(" + *feature + ")" : "");
}

}  // namespace flatgrad::importers

// Turns the dataflow of TensorFlow 1, which SameDiff shares, into `if` and `while`. Internal.
#pragma once

#include "absl/strings/str_cat.h"
#include "io/models/kit/draft.h"

namespace flatgrad::importers::samediff {

// An op that has no translation, or none with that feature.
inline std::string LackingOp(absl::string_view op, absl::string_view feature = "") {
  return absl::StrCat("samediff::", op, feature.empty() ? "" : " ", feature);
}

// The ops that only a draft has. Each has one input and one output, unless it says otherwise. A
// file cannot name one, since an op that no rule knows becomes a LackingOp.
inline constexpr char kSwitchOp[] = "switch";  // (x, predicate) -> (if false, if true).
inline constexpr char kMergeOp[] = "merge";    // Two inputs.
inline constexpr char kEnterOp[] = "enter";    // The attribute "frame" numbers its loop.
inline constexpr char kExitOp[] = "exit";
inline constexpr char kNextOp[] = "next_iteration";
// (x, control inputs...). It stays, as a real op, where it waits for an assertion.
inline constexpr char kAfterOp[] = "after";

// A draft's nodes are in any order, and its loops are cycles. Afterwards it has none of the ops
// above, but may have names that nothing defines or reads any more. What has no structured form
// becomes an unsupported op, and a cycle that is no loop is refused (see refusal.h).
void ReplaceFrames(Draft& draft);

}  // namespace flatgrad::importers::samediff

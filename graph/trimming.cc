#include "graph/trimming.h"

#include "base/refusal.h"

namespace flatgrad {

void RefuseLeftOut(absl::string_view what, absl::string_view word) {
  RefuseWith(
      absl::StatusCode::kUnimplemented,
      absl::StrCat(what, " was left out of this trimmed build of flatgrad. To get it back, ",
                   "add ", Quoted(word), " to the CMake option FLATGRAD_KEEP, and rebuild."));
}

}  // namespace flatgrad

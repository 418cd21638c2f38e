// Runs a test's body once for each Highway target that was built and that this CPU has.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace flatgrad::kernels {

// Look loops up inside `body`: a lookup picks the target that is current.
inline void ForEachTarget(absl::FunctionRef<void()> body) {
  hwy::SetSupportedTargetsForTest(0);
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace flatgrad::kernels

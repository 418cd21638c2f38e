// For tests that need a device which the machine may lack.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/refusal.h"

namespace flatgrad::testing {

// For SetUp. With FLATGRAD_TESTS_NEED_GPU set, a missing device fails the test.
inline void SkipIfMissing(absl::FunctionRef<void()> open) {
  const absl::Status status = Guarded(open);
  if (status.ok()) return;
  const bool is_missing = absl::IsUnavailable(status) || absl::IsUnimplemented(status);
  ASSERT_TRUE(is_missing && secure_getenv("FLATGRAD_TESTS_NEED_GPU") == nullptr) << status;
  GTEST_SKIP() << status.message();
}

}  // namespace flatgrad::testing

// The batch axis (ports.h) of an input that has none.
#pragma once

#include <cstdint>

namespace flatgrad {

// Such an input is never cut into samples: every batch gets all of it.
inline constexpr int64_t kNoBatchAxis = -1;

}  // namespace flatgrad

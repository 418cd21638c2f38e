// The ops of libnd4j that flatgrad will not have, since they make no sense in a pure graph.
#pragma once

#include "absl/strings/string_view.h"

namespace flatgrad::runtime {

// Why, as the end of a sentence; empty for any other op. The name may have a reader's prefix.
absl::string_view WhyDeclined(absl::string_view op);

}  // namespace flatgrad::runtime

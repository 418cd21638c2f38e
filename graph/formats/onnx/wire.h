// Protobuf's wire format, for what its generated classes cannot do: leave a field's bytes in place,
// and read a field that is newer than they are.
#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"

namespace flatgrad::onnx_format {

struct Field {
  uint64_t number = 0;
  absl::string_view whole;    // With its tag.
  absl::string_view payload;  // Empty unless it is a string, a message or a packed list.
};

// Removes the first field from `bytes`. Refuses one that is cut short or malformed.
Field TakeField(absl::string_view& bytes);

}  // namespace flatgrad::onnx_format

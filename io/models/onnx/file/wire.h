// Protobuf's wire format, for what its generated classes cannot do: leave a field's bytes in place,
// and read a field that is newer than they are.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "io/files/input_file.h"

namespace flatgrad::importers::onnx_format {

struct Field {
  uint64_t number = 0;
  absl::string_view whole;    // With its tag.
  absl::string_view payload;  // Empty unless it is a string, a message or a packed list.
};

// Removes the first field from `bytes`. Refuses one that is cut short or malformed.
Field TakeField(absl::string_view& bytes);

// A field of at least 4 KiB, which has not been read.
struct LargeField {
  uint64_t number = 0;
  InputFile whole;
  InputFile payload;
};

// Goes through a message in order. `small` gets the bytes of some small fields at a time.
void VisitFields(const InputFile& message, absl::FunctionRef<void(absl::string_view)> small,
                 absl::FunctionRef<void(const LargeField&)> large);

}  // namespace flatgrad::importers::onnx_format

#include "flatgrad/graph/formats/onnx/wire.h"

#include "flatgrad/graph/formats/raw_tensor.h"

namespace flatgrad::onnx_format {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

absl::string_view TakeBytes(absl::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) {
    RefuseDamaged("the ONNX model is cut short or damaged: a field needs ", count, " bytes, but ",
                  bytes.size(), " are left. Copy or export it again.");
  }
  const absl::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

uint64_t TakeVarint(absl::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(TakeBytes(bytes, 1)[0]);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  RefuseDamaged("the ONNX model is damaged: a number is longer than 10 bytes");
}

}  // namespace

Field TakeField(absl::string_view& bytes) {
  const absl::string_view start = bytes;
  const uint64_t tag = TakeVarint(bytes);
  Field field = {.number = tag >> 3};
  switch (tag & 7) {
    case kVarint:
      TakeVarint(bytes);
      break;
    case kFixed64:
      TakeBytes(bytes, 8);
      break;
    case kDelimited:
      field.payload = TakeBytes(bytes, TakeVarint(bytes));
      break;
    case kFixed32:
      TakeBytes(bytes, 4);
      break;
    default:
      field.number = 0;
  }
  if (field.number == 0) {
    RefuseDamaged("the ONNX model is damaged: ", tag,
                  " is no field's tag. Copy or export it again.");
  }
  field.whole = start.substr(0, start.size() - bytes.size());
  return field;
}

}  // namespace flatgrad::onnx_format

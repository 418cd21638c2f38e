#include "io/models/onnx/file/wire.h"

#include <algorithm>
#include <optional>

#include "io/files/raw_tensor.h"

namespace flatgrad::importers::onnx_format {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

constexpr size_t kLargeBytes = 4096;
constexpr size_t kMostHeadBytes = 20;  // Two varints.

void RequireLeft(uint64_t count, size_t left) {
  if (count <= left) return;
  RefuseDamaged("the ONNX model is cut short or damaged: a field needs ", count, " bytes, but ",
                left, " are left. Copy or export it again.");
}

absl::string_view TakeBytes(absl::string_view& bytes, uint64_t count) {
  RequireLeft(count, bytes.size());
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

struct Head {
  uint64_t number = 0;
  uint64_t payload_bytes = 0;
};

// Removes all of the first field but its payload.
Head TakeHead(absl::string_view& bytes) {
  const uint64_t tag = TakeVarint(bytes);
  Head head = {.number = tag >> 3};
  switch (tag & 7) {
    case kVarint:
      TakeVarint(bytes);
      break;
    case kFixed64:
      TakeBytes(bytes, 8);
      break;
    case kDelimited:
      head.payload_bytes = TakeVarint(bytes);
      break;
    case kFixed32:
      TakeBytes(bytes, 4);
      break;
    default:
      head.number = 0;
  }
  if (head.number == 0) {
    RefuseDamaged("the ONNX model is damaged: ", tag,
                  " is no field's tag. Copy or export it again.");
  }
  return head;
}

}  // namespace

Field TakeField(absl::string_view& bytes) {
  const absl::string_view start = bytes;
  const Head head = TakeHead(bytes);
  const absl::string_view payload = TakeBytes(bytes, head.payload_bytes);
  return {head.number, start.substr(0, start.size() - bytes.size()), payload};
}

void VisitFields(const InputFile& message, absl::FunctionRef<void(absl::string_view)> small,
                 absl::FunctionRef<void(const LargeField&)> large) {
  for (InputFile rest = message; rest.size() > 0;) {
    // Any small field that starts in the first kLargeBytes lies whole in the window.
    const SharedBytes window = rest.Part(0, 2 * kLargeBytes + kMostHeadBytes).Read();
    size_t end = 0;
    std::optional<LargeField> next;
    while (!next && end < std::min(rest.size(), kLargeBytes)) {
      absl::string_view unread = window.view.substr(end);
      const Head head = TakeHead(unread);
      const size_t payload = window.view.size() - unread.size();
      RequireLeft(head.payload_bytes, rest.size() - payload);
      if (head.payload_bytes < kLargeBytes) {
        end = payload + head.payload_bytes;
      } else {
        next = {head.number, rest.Part(end, payload + head.payload_bytes - end),
                rest.Part(payload, head.payload_bytes)};
      }
    }
    if (end > 0) small(window.view.substr(0, end));
    if (next) large(*next);
    rest = rest.Part(end + (next ? next->whole.size() : 0));
  }
}

}  // namespace flatgrad::importers::onnx_format

#include "io/models/onnx/file/wire.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <climits>

#include "io/files/raw_tensor.h"

namespace flatgrad::importers::onnx_format {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

CodedInputStream StreamOver(absl::string_view bytes) {
  return CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()),
                          static_cast<int>(std::min<size_t>(bytes.size(), INT_MAX)));
}

void RequireLeft(uint64_t count, size_t left) {
  if (count <= left) return;
  RefuseDamaged("the ONNX model is cut short or damaged: a field needs ", count, " bytes, but ",
                left, " are left. Copy or export it again.");
}

// Where a field lies in its message. Only a string, a message or a packed list has a payload.
struct Field {
  uint64_t number;
  size_t head_bytes;
  size_t payload_bytes;

  size_t bytes() const { return head_bytes + payload_bytes; }
};

constexpr size_t kMaxVarintBytes = 10;

// The field at the start of `bytes`, which need hold only its head. The message has `left` from
// there.
Field FirstField(absl::string_view bytes, size_t left) {
  CodedInputStream stream = StreamOver(bytes);
  const auto read_number = [&] {
    const bool may_be_cut = left - stream.CurrentPosition() < kMaxVarintBytes;
    uint64_t number = 0;
    if (stream.ReadVarint64(&number)) return number;
    if (may_be_cut) RequireLeft(1, 0);
    RefuseDamaged("the ONNX model is damaged: a number is longer than 10 bytes");
  };
  const uint64_t tag = read_number();
  const uint64_t type = tag & 7;
  const uint64_t number = type == kVarint || type == kDelimited ? read_number() : 0;
  const size_t fixed = type == kFixed64 ? 8 : type == kFixed32 ? 4 : 0;
  RequireLeft(fixed, left - stream.CurrentPosition());
  if (tag >> 3 == 0 || (type > kDelimited && type != kFixed32)) {
    RefuseDamaged("the ONNX model is damaged: ", tag,
                  " is no field's tag. Copy or export it again.");
  }
  const Field field = {tag >> 3, stream.CurrentPosition() + fixed, type == kDelimited ? number : 0};
  RequireLeft(field.payload_bytes, left - field.head_bytes);
  return field;
}

}  // namespace

void MergeInto(google::protobuf::MessageLite& message, absl::string_view bytes) {
  Require(bytes.size() < INT_MAX, "a part of the ONNX model is over protobuf's limit of 2 GiB");
  CodedInputStream stream = StreamOver(bytes);
  if (!message.MergeFromCodedStream(&stream) || !stream.ConsumedEntireMessage()) {
    RefuseDamaged(
        "the ONNX model is damaged: protobuf cannot parse its ", message.GetTypeName(),
        ". Copy or export it again, unless its subgraphs nest past the limit of about 30.");
  }
}

size_t BytesBeforeField(absl::string_view fields, uint64_t number) {
  size_t place = 0;
  while (place < fields.size()) {
    const Field field = FirstField(fields.substr(place), fields.size() - place);
    if (field.number >= number) break;
    place += field.bytes();
  }
  return place;
}

void VisitPayloads(absl::string_view fields, uint64_t number,
                   absl::FunctionRef<void(absl::string_view)> visit) {
  while (!fields.empty()) {
    const Field field = FirstField(fields, fields.size());
    if (field.number == number) visit(fields.substr(field.head_bytes, field.payload_bytes));
    fields.remove_prefix(field.bytes());
  }
}

std::vector<std::string> Payloads(const google::protobuf::MessageLite& message, uint64_t number) {
  std::vector<std::string> payloads;
  VisitPayloads(message.SerializeAsString(), number,
                [&](absl::string_view payload) { payloads.emplace_back(payload); });
  return payloads;
}

void VisitFields(InputFile rest, absl::FunctionRef<void(absl::string_view)> small,
                 absl::FunctionRef<void(const LargeField&)> large) {
  constexpr size_t kLargeBytes = 4096;
  while (rest.size() > 0) {
    // Any small field that starts in the first kLargeBytes lies whole in the window.
    const SharedBytes window = rest.Part(0, 2 * (kLargeBytes + kMaxVarintBytes)).Read();
    size_t end = 0;
    std::optional<LargeField> next;
    while (!next && end < std::min(rest.size(), kLargeBytes)) {
      const Field field = FirstField(window.view.substr(end), rest.size() - end);
      if (field.payload_bytes < kLargeBytes) {
        end += field.bytes();
      } else {
        const InputFile whole = rest.Part(end, field.bytes());
        next = {field.number, whole, whole.Part(field.head_bytes)};
      }
    }
    if (end > 0) small(window.view.substr(0, end));
    if (next) large(*next);
    rest = rest.Part(end + (next ? next->whole.size() : 0));
  }
}

void MergeExcept(google::protobuf::MessageLite& message, const InputFile& bytes,
                 absl::FunctionRef<bool(const LargeField&)> take) {
  VisitFields(
      bytes, [&](absl::string_view fields) { MergeInto(message, fields); },
      [&](const LargeField& field) {
        if (!take(field)) MergeInto(message, field.whole.Read().view);
      });
}

std::string FieldHead(int number, size_t payload_bytes) {
  uint8_t head[2 * kMaxVarintBytes];
  uint8_t* const size = CodedOutputStream::WriteTagToArray(number << 3 | kDelimited, head);
  return {head, CodedOutputStream::WriteVarint64ToArray(payload_bytes, size)};
}

}  // namespace flatgrad::importers::onnx_format

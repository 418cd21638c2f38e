// Protobuf's wire format, for what its own classes cannot do: leave a large field in the file,
// reach a field that they do not know, and write one from where its bytes lie. Reading refuses
// (refusal.h) what is damaged.
#pragma once

#include <google/protobuf/message_lite.h>

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "io/files/input_file.h"

namespace flatgrad::importers::onnx_format {

// Refuses bytes that are not such a message.
void MergeInto(google::protobuf::MessageLite& message, absl::string_view bytes);

// Of a serialized message: up to its first field of that number or a higher one.
size_t BytesBeforeField(absl::string_view fields, uint64_t number);

// Calls `visit` with the payload of each field that has that number.
void VisitPayloads(absl::string_view fields, uint64_t number,
                   absl::FunctionRef<void(absl::string_view)> visit);

// The strings or messages in a field, whether or not the message's class knows it.
std::vector<std::string> Payloads(const google::protobuf::MessageLite& message, uint64_t number);

// One of at least 4 KiB, which has not been read.
struct LargeField {
  uint64_t number;
  InputFile whole;
  InputFile payload;
};

// Goes through a message in order, in windows, since a stream ends at 2 GiB and a file need not.
// `small` gets the bytes of some small fields at a time.
void VisitFields(InputFile rest, absl::FunctionRef<void(absl::string_view)> small,
                 absl::FunctionRef<void(const LargeField&)> large);

// Merges the fields into `message`, apart from the large ones for which `take` returns true.
void MergeExcept(google::protobuf::MessageLite& message, const InputFile& bytes,
                 absl::FunctionRef<bool(const LargeField&)> take);

// The bytes that come before a string or a message of that size in the field of that number.
std::string FieldHead(int number, size_t payload_bytes);

}  // namespace flatgrad::importers::onnx_format

// For formats that are FlatBuffers, where any field may be absent.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/string_view.h"
#include "flatbuffers/flatbuffers.h"

namespace flatgrad::importers {

// FlatBuffers cannot address more than 2 GiB. A file may go on after that, with arrays.
inline flatbuffers::Verifier VerifierOf(absl::string_view bytes) {
  const size_t size = std::min<size_t>(bytes.size(), FLATBUFFERS_MAX_BUFFER_SIZE - 1);
  return {reinterpret_cast<const uint8_t*>(bytes.data()), size, /*max_depth=*/16,
          /*max_tables=*/static_cast<flatbuffers::uoffset_t>(size / 4)};
}

// Null unless the bytes, which must be aligned to 8, start with a sound buffer of that root.
template <typename Root>
const Root* Verified(absl::string_view bytes) {
  const bool sound = bytes.size() >= 8 && VerifierOf(bytes).VerifyBuffer<Root>(nullptr);
  return sound ? flatbuffers::GetRoot<Root>(bytes.data()) : nullptr;
}

inline absl::string_view TextOf(const flatbuffers::String* text) {
  return text == nullptr ? absl::string_view() : absl::string_view(text->c_str(), text->size());
}

// A copy of a list of numbers, which may be absent or, from some writers, misaligned.
template <typename T>
std::vector<T> ListOf(const flatbuffers::Vector<T>* list) {
  std::vector<T> values(list == nullptr ? 0 : list->size());
  if (!values.empty()) std::memcpy(values.data(), list->Data(), values.size() * sizeof(T));
  return values;
}

template <typename T>
std::vector<const T*> ListOf(const flatbuffers::Vector<flatbuffers::Offset<T>>* list) {
  return list == nullptr ? std::vector<const T*>()
                         : std::vector<const T*>(list->begin(), list->end());
}

}  // namespace flatgrad::importers

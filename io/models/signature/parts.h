// The JSON of each part of a signature. Every part has fields of its own in one object, and writes
// none if it says nothing. Reading refuses (refusal.h), or throws the JSON library's exceptions.
#pragma once

#include <algorithm>

#include "base/refusal.h"
#include "graph/signature.h"
#include "io/files/json.h"

namespace flatgrad::signature_json {

inline void RequireSound(bool condition, absl::string_view cause) {
  Require(condition, "the model's stored signature is damaged: ", cause, ".");
}

// The library's own conversion would wrap a large integer, and is undefined for a large float.
int IntIn(const Json& number);
Ints IntsIn(const Json& list);

// The enumerator whose place `word` has among `words`.
template <typename Enum>
Enum EnumNamed(const std::string& word, absl::Span<const char* const> words) {
  const auto found = std::ranges::find(words, word);
  RequireSound(found != words.end(), "it has the unknown word " + Quoted(word));
  return static_cast<Enum>(found - words.begin());
}

// Adds the fields "by" and "evidence" to an object, and reads them.
Json WithBasis(Json object, const Basis& basis);
Basis BasisIn(const Json& object);

void Write(const StoredTensors& tensors, Json& root);
StoredTensors TensorsIn(const Json& root);

void Write(const Ports& ports, Json& root);
Ports PortsIn(const Json& root);

void Write(const Preparation& preparation, Json& root);
Preparation PreparationIn(const Json& root);

}  // namespace flatgrad::signature_json

// The parts of from_nodes.h, each of which notes one thing that the nodes show. Internal.
#pragma once

#include <optional>

#include "graph/signature.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad {

using runtime::OpKind;
using runtime::TypedAttr;
using runtime::Walk;

// Sets an entry that says nothing yet.
template <typename Value>
void Note(std::optional<Stated<Value>>& entry, Value value, Basis basis) {
  if (!entry) entry = Stated<Value>{std::move(value), std::move(basis), /*from_nodes=*/true};
}

// Whether the leaf is an input that must be fed, and is not declared as a scalar.
bool TakesSamples(const Leaf& leaf);

void NoteBatchAxes(const Walk& walk, Ports& ports);
void NoteOwnScaling(const Walk& walk, Ports& ports);
void NoteOutput(const Walk& walk, ValueId value, OutputMeaning& meaning);

}  // namespace flatgrad

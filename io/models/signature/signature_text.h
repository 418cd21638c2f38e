// A signature as files keep it: JSON under one key of the metadata. docs/signature.md lists its
// fields. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad {

// Empty if the signature says nothing.
std::string SignatureText(const Signature& signature);
// Refuses (refusal.h) text that is damaged.
Signature SignatureOfText(absl::string_view text);

// The graph's metadata with its signature, unless that says nothing.
Graph::Metadata MetadataToSave(const Graph& graph);

// Moves the signature out of the metadata of a graph that was just read. Refuses (refusal.h) one
// that is damaged.
void TakeSignatureFromMetadata(Graph& graph);

}  // namespace flatgrad

// Finds out whether a model takes tokens, and what its other inputs and its outputs are then.
// Internal.
#pragma once

#include <string>

#include "graph/graph.h"

namespace flatgrad {

// Fills in Preparation::text from the names that Hugging Face's exporters and ONNX Runtime GenAI's
// builder give, and from the configurations in `folder`, which may be empty for none. What the
// model's file has stated stays. It refuses nothing.
void DescribeText(Graph& graph, const std::string& folder);

// Adds the user's word on the tokenizer, which also says that the model takes tokens. Refuses
// (refusal.h) a model that has no input for them.
void StateTokenizer(Graph& graph, const std::string& path);

}  // namespace flatgrad

// Finds the tokenizer that goes with a model. Internal; its lack is refused (refusal.h).
#pragma once

#include <memory>
#include <string>

#include "graph/graph.h"
#include "graph/text_input.h"
#include "io/data/text/tokenizer.h"

namespace flatgrad::text {

// The file `chosen`, if that is not "". Else the one that was chosen when the model was loaded,
// else the one that the model holds, else the one beside it. A folder stands for its
// tokenizer.json. The latest few stay in memory, for as long as their files stay the same.
std::shared_ptr<const Tokenizer> TokenizerOf(const Graph& graph, const std::string& chosen = "");
bool HasTokenizer(const Graph& graph, const std::string& chosen = "");

// Puts that tokenizer into the model, so that every file that it is saved to holds it.
void KeepTokenizer(Graph& graph, const std::string& chosen = "");

// Those that the model's publisher states, or else the tokenizer's usual ones.
Tokens StopTokens(const TextInput& model, const Tokenizer& tokenizer);

}  // namespace flatgrad::text

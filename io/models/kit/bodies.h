// What the reader notes about subgraphs and sequences while it reads.
//
// A subgraph's nodes first go into the main graph, under names of their own, so that every pass
// over the draft sees them. Outline then moves them out into functions.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/graph.h"

namespace flatgrad::importers::onnx_format {

using NameList = std::vector<std::string>;

// A node's attribute that is a graph.
struct Subgraph {
  NameList input_names;  // As in the file.
  // Adds its nodes to the draft, with these values for its inputs, and returns its outputs.
  std::function<NameList(const NameList& inputs)> read;
};

// The values of ours that stand for one of ONNX's.
struct Parts {
  std::string value;    // A tensor, or the items of a list.
  std::string shapes;   // Only for a sequence.
  std::string present;  // Only for an optional.
};

// The op of the node that defines the ONNX name of a sequence or an optional. No tensor stands for
// one, so whatever needs that node is refused.
inline constexpr absl::string_view kNoTensor = "onnx::Sequence or Optional(as a tensor)";

struct Body {
  const char* attribute;  // That names it in our op.
  int number;
  NameList inputs;  // A loop's start with the counter, and ONNX Loop's go on with the condition.
  NameList outputs;
};

// An `if`, `while` or `scan` in the draft. Its operands are followed by its bodies' outputs.
struct Control {
  std::string last_output;
  size_t operand_count;
  std::vector<Body> bodies;
};

struct FlowDraft {
  int open_body = 0;  // 0 is the main graph.
  int body_count = 0;
  absl::flat_hash_map<std::string, int> body_of;  // For each value that a body defines.
  absl::flat_hash_map<std::string, Parts> parts;  // For each sequence or optional.
  std::vector<Control> controls;                  // Inner ones first.
};

// Moves the bodies into functions, and passes each the values that it uses from outside.
void Outline(const FlowDraft& flow, Graph& graph);

}  // namespace flatgrad::importers::onnx_format

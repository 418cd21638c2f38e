// Edits the sizes that a graph's reshapes and resizes have stored. Internal.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

// It may add leaves, but no node, so that an ONNX file can take the change back.
class StoredSizes {
 public:
  explicit StoredSizes(Graph& graph);

  // The leaf behind the node's operand, through nodes that only rearrange it. If others read that
  // too, the operand gets a copy. Null if it is computed, or if no copy could stand in for it.
  Leaf* Own(Node& node, size_t operand);

  // In the list that the node has as `attribute` or as `operand`, puts `size` in place of `old`: at
  // `place` if that is given and the list is stored whole, and else where `old` is last. A list may
  // be joined from stored and computed pieces. Returns whether there was such an entry.
  bool Replace(Node& node, absl::string_view attribute, size_t operand, std::optional<int> place,
               int64_t old, int64_t size);

  int ReadersOf(ValueId value) const { return readers_[value]; }

 private:
  bool ReplaceInLeaf(Node& node, size_t operand, std::optional<int> place, int64_t old,
                     int64_t size);

  Graph& graph_;
  std::vector<int> readers_;  // For each value, how many operands it is.
};

}  // namespace flatgrad::runtime

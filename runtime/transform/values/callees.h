// The functions that a call, branch or loop runs. Internal.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

struct Callees {
  struct Each {
    std::string attr;  // That names the function, or "" for the node's op.
    std::string name;

    void Replace(Node& node, const std::string& other) const;
  };

  // Empty for any other node. `graph` holds the functions.
  static Callees Of(const Graph& graph, const Node& node);

  std::vector<Each> functions;
  bool is_loop = false;
  bool has_counter = false;  // The functions take the iteration's number first.
  bool has_partner = false;  // One has a partner of its own, which a changed copy would lose.
  size_t first_operand = 0;  // The one after a branch's condition or a loop's limit.
  size_t passed_on = 0;      // So many of the last operands are each function's last inputs.
};

// Whether the node calls one of `functions`, or has one as a body. They need not be in a graph yet.
bool RunsAny(const Node& node, const std::set<std::string>& functions);

}  // namespace flatgrad::runtime

// What the report draws: one box for each node, and for each input. Internal.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/origin.h"
#include "runtime/debug/differences.h"

namespace flatgrad::debug {

struct Picture {
  // An operand or a result. In a loop, it is that of the first iteration.
  struct Array {
    std::string name;
    TensorType type;
    Summary values;
    std::optional<Summary> gradient;
    std::optional<Verdict> verdict;
  };
  struct Box {
    int site = -1;  // As Finding::picture_node. An input has none.
    std::string name;
    std::string op;
    std::string attrs;
    int64_t runs = 0;
    std::vector<int> sources;  // Earlier boxes.
    std::vector<Array> operands;
    std::vector<Array> results;
    std::optional<double> gradient;  // The largest norm of any result's, in any iteration.
    std::shared_ptr<const Origin> origin;
  };
  struct Level {
    double gradient = 0;  // The largest norm at this depth.
    int box = -1;
  };

  std::vector<Box> boxes;
  std::vector<Level> levels;  // By depth.
};

}  // namespace flatgrad::debug

// What a model's calls have made of graphs, such as sessions with their plans, for later calls that
// come with the same graph and the same question. It keeps the latest few. Any number of threads
// may use it at once. Internal.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/brief_mutex.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

class KeptWork {
 public:
  // As Evaluator::Recall. Graphs are the same if their leaves, nodes, functions and ops are.
  std::shared_ptr<const void> Recall(const Graph& graph, const std::string& question,
                                     Evaluator::Maker make);

 private:
  struct Entry {
    std::string question;
    std::shared_ptr<const Graph> graph;
    std::shared_ptr<const void> made;
  };

  BriefMutex mutex_;
  std::vector<std::shared_ptr<const Entry>> latest_first_;
};

// For work that ends before the graph does.
inline std::shared_ptr<const Graph> Unowned(const Graph& graph) {
  return {std::shared_ptr<void>(), &graph};
}

}  // namespace flatgrad::runtime

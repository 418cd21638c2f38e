// What stands behind a Model. Internal.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "flatgrad/api/boundary.h"
#include "flatgrad/graph/graph.h"
#include "flatgrad/model.h"

namespace flatgrad {
namespace api {

class OptionReader;
struct PreparedCall;

// What a model hands down to those that are made from it, beside its graph.
struct Heritage {
  std::string path;           // Absolute, if weights can be written back into that file's graph.
  std::vector<CustomOp> ops;  // Those in the graph's `custom_ops`.
  std::set<std::string> changed;  // The weights that are no longer as they were loaded.

  Heritage WithoutFile() const { return {"", ops, changed}; }
};

Model MakeModel(Graph graph, Heritage heritage);
// `graph` has the leaves of `model`, some of them with new values.
Model WithNewWeights(const Model::State& model, Graph graph);
// Applies the options of Model::Load.
Model FinishLoading(Graph graph, Heritage heritage, OptionReader& options);

}  // namespace api

struct Model::State {
  Graph graph;
  api::Heritage heritage;
  std::vector<const Leaf*> leaves;  // By value.

  mutable std::mutex mutex;
  mutable std::vector<std::shared_ptr<const api::PreparedCall>> calls;  // The latest first.
};

}  // namespace flatgrad

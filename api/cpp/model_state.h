// What stands behind a Model. Internal.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "api/cpp/boundary.h"
#include "api/cpp/messages.h"
#include "base/brief_mutex.h"
#include "flatgrad/model.h"
#include "graph/graph.h"
#include "io/files/job_files.h"

namespace flatgrad::api {

class OptionReader;
struct PreparedCall;

// What a model hands down to those that are made from it, beside its graph.
struct Heritage {
  std::string path;           // Absolute, if it was loaded from a file, which it may be saved over.
  std::vector<CustomOp> ops;  // Those in the graph's `custom_ops`.
  std::set<std::string> changed;  // The weights that are no longer as they were loaded.
  JobFiles files;                 // Those that it was read from.
  std::string weights_path;       // Like `path`, of the latest file of weights.
  std::vector<std::string> function_parameters;  // See function_parameters.h.
};

struct ModelState {
  static const ModelState& Of(const Model& model) { return *model.state_; }
  static Model Wrap(std::shared_ptr<const ModelState> state) { return Model(std::move(state)); }

  Graph graph;
  Heritage heritage;
  std::vector<const Leaf*> leaves;  // By value.

  mutable WarningLog warnings;
  mutable runtime::BriefMutex mutex;
  mutable std::vector<std::shared_ptr<const PreparedCall>> calls;  // The latest first.
};

Model MakeModel(Graph graph, Heritage heritage);
// `graph` has the leaves of `model`, some of them with new values.
Model WithNewWeights(const ModelState& model, Graph graph);
// Applies the options of Model::Load.
Model FinishLoading(Graph graph, Heritage heritage, OptionReader& options);

}  // namespace flatgrad::api

// What stands behind a Model. Internal.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "api/cpp/boundary.h"
#include "api/cpp/job.h"
#include "api/cpp/messages.h"
#include "base/brief_mutex.h"
#include "flatgrad/model.h"
#include "runtime/execute/sessions/kept_work.h"

namespace flatgrad::runtime {
class LanguageModel;
}

namespace flatgrad::api {

struct PreparedCall;

struct PreparedCalls {
  runtime::BriefMutex mutex;
  std::vector<std::shared_ptr<const PreparedCall>> latest_first;
};

struct PlacedWeights {
  Tensor Of(const Leaf& leaf, const Device& device);

  runtime::BriefMutex mutex;
  std::map<std::pair<const Device*, ValueId>, Tensor> copies;
};

struct LanguageModels {
  runtime::BriefMutex mutex;
  std::map<const runtime::Backend*, std::shared_ptr<const runtime::LanguageModel>> by_backend;
};

struct ModelState {
  static const ModelState& Of(const Model& model) { return *model.state_; }
  static Model Wrap(std::shared_ptr<const ModelState> state) { return Model(std::move(state)); }

  // The model that `change` makes of a copy.
  absl::StatusOr<Model> With(absl::FunctionRef<void(Job&)> change) const;

  Graph graph;
  Heritage heritage;
  std::vector<const Leaf*> leaves;  // By value.

  mutable WarningLog warnings;
  std::shared_ptr<PreparedCalls> calls = std::make_shared<PreparedCalls>();
  // The snapshots of a trainer share their calls, and so feed these weights, in which they differ.
  std::vector<ValueId> trained;  // In order.
  mutable PlacedWeights placed;  // Those weights, on each device that has wanted them.
  mutable LanguageModels language_models;
  mutable runtime::KeptWork kept;  // For predictions, scores and explanations.
};

// A job on a copy of a model, in which the warnings that nobody has taken from it wait afterwards.
struct ModelJob : Job {
  explicit ModelJob(const Model& of) : ModelJob(ModelState::Of(of)) {}
  explicit ModelJob(const ModelState& of) : Job{of.graph, of.heritage}, model(of) {
    kept = &of.kept;
  }
  ~ModelJob() { model.warnings.Add(warnings); }

  const ModelState& model;
};

// Takes the job's graph, heritage and warnings.
Model MakeModel(Job&& job);
// The same for a graph that comes from `model`. It notes which weights have new values.
Model MakeModel(Job&& job, const ModelState& model);
// The same for one of many that differ only in the `trained` weights, and share `calls`.
Model MakeSnapshot(Job&& job, const ModelState& model, const NamedTensors& trained,
                   std::shared_ptr<PreparedCalls> calls);
// What Train gets in place of a model, so that it builds a perceptron.
absl::StatusOr<Model> NoModel();
// Applies the options of Model::Load first.
Model FinishLoading(Job&& job, const Settings& settings);

}  // namespace flatgrad::api

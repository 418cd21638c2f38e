#include "api/cpp/training_models.h"

namespace flatgrad::api {

Model Snapshots::Make(runtime::Snapshot snapshot, const ModelState& start,
                      const Heritage& heritage) {
  const std::pair counts(snapshot.trained.size(), snapshot.graph.value_count());
  if (std::exchange(counts_, counts) != counts) calls_ = std::make_shared<PreparedCalls>();
  return MakeSnapshot({std::move(snapshot.graph), heritage}, start, snapshot.trained, calls_);
}

FailedStep MakeFailedStep(Graph graph, const NamedTensors& batch, const Heritage& heritage) {
  graph.source = nullptr;  // Its ONNX file has other nodes.
  return {MakeModel({std::move(graph), heritage}), ReadOnlyArrays(batch)};
}

}  // namespace flatgrad::api

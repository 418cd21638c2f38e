// A folder of data files and small models for them.
#pragma once

#include "io/arrays/array_file.h"
#include "io/data/inputs/predict.h"
#include "io/data/inputs/training_data.h"
#include "io/models/fg/fg.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/values/first_weights.h"
#include "tests/graph/helpers.h"

namespace flatgrad::runtime {

// y = flat(x) w, where a sample of x has `shape`, as "2,3". `labels` declares an input for `loss`.
inline Graph Linear(const std::string& shape, int width, int outputs,
                    const std::string& labels = "", const std::string& loss = "", int batch = -1) {
  Graph graph = ReadFgJson(absl::StrCat(
      R"({"inputs": [{"name": "x", "dtype": "float32", "shape": [)", batch, ",", shape, "]},",
      labels,
      R"(], "parameters": [{"name": "w", "dtype": "float32", "initializer": "normal", "shape": [)",
      width, ",", outputs,
      R"(]}], "nodes": [{"op": "reshape", "inputs": ["x"], "outputs": ["flat"], "attrs": {"shape": [-1,)",
      width, R"(]}}, {"op": "matmul", "inputs": ["flat", "w"], "outputs": ["y"]},)",
      loss.empty()
          ? R"(], "outputs": ["y"]})"
          : R"({"op": ")" + loss +
                R"(", "inputs": ["y", "t"], "outputs": ["loss"]}], "outputs": ["loss"]})"));
  InitializeParameters(graph, 0);
  return graph;
}

class DataFiles : public ::testing::Test {
 protected:
  std::string Write(const std::string& name, const std::string& contents) const {
    std::filesystem::create_directories(std::filesystem::path(folder_.Path(name)).parent_path());
    return folder_.Write(name, contents);
  }
  std::string Save(const std::string& name, const Tensor& array) const {
    const std::string path = Write(name, "");
    OrRefuse(SaveArrayFile({{"", array}}, path));
    return path;
  }

  Dataset Open(Graph& graph, const std::vector<std::string>& texts,
               const DataOptions& options = {}) {
    TrainingData opened = OpenTrainingData(
        graph, FindInputSources(graph, texts, graph.losses.empty() ? "labels" : ""), {},
        {options, SessionEvaluator(), warnings_});
    losses_ = opened.losses;
    summary_ = opened.summary;
    return opened.data;
  }
  absl::Status Opening(Graph graph, const std::vector<std::string>& texts,
                       const DataOptions& options = {}) {
    return Guarded([&] { Open(graph, texts, options); });
  }
  Dataset Validation(const Graph& graph, const std::string& text) {
    return OpenValidationData(graph, losses_, FindInputSources(graph, {text}),
                              {{}, SessionEvaluator(), warnings_});
  }
  Predictions Run(const Graph& graph, const std::string& text,
                  const std::vector<std::string>& outputs = {}) {
    return Predict(graph, FindInputSources(graph, {text}), outputs, Keeping::kValuesToo,
                   {{}, SessionEvaluator(), warnings_});
  }

  static std::vector<double> All(const Dataset& data, const std::string& name) {
    return data.Take(Iota(data.size())).at(name).ToDoubles();
  }
  static void SetWeights(Graph& graph, const std::vector<double>& values) {
    Tensor& weights = graph.FindLeaf(graph.Find("w"))->data;
    weights = Tensor::FromDoubles(weights.type(), values);
  }

  ScratchFolder folder_;
  Warnings warnings_;
  std::vector<ValueId> losses_;
  std::string summary_;
};

}  // namespace flatgrad::runtime

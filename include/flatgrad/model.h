// A graph with its weights.
#pragma once

#include <optional>

#include "absl/strings/string_view.h"
#include "flatgrad/custom_op.h"

namespace flatgrad {
namespace api {
struct ModelState;
}

// An input as the model declares it.
struct InputInfo {
  std::string name;
  std::optional<ElementType> dtype;
  std::optional<Sizes> shape;  // -1 is any size.
};

// A model never changes, so any number of threads may use it at once, and a call that fails leaves
// it as it was. Copies are cheap, and the With methods give a model that shares the rest.
class FLATGRAD_API Model {
 public:
  // Reads .fg, its JSON form, ONNX, TFLite, SameDiff or a checkpoint. The model does not need the
  // file afterwards.
  static absl::StatusOr<Model> Load(const std::string& path, const Options& options = {});
  // Copies `bytes`, unless the option "borrow" promises that they outlive the model and its
  // results.
  static absl::StatusOr<Model> LoadFromMemory(absl::string_view bytes, const Options& options = {});

  Model(const Model&) = default;  // There is no move, and so no empty model.
  Model& operator=(const Model&) = default;

  std::vector<InputInfo> inputs() const;
  std::vector<std::string> outputs() const;
  Arrays parameters() const;  // Read-only.

  // These read `inputs` in place, where a parameter's name stands in for its stored value. Results
  // are new arrays, or the caller's own if the option "into" names them. The first call with each
  // set of options and shapes compiles a plan, which is kept.
  absl::StatusOr<Arrays> Run(const Arrays& inputs, const Options& options = {}) const;
  // The loss's gradients, each under the name of the value that it is for.
  absl::StatusOr<Arrays> Grad(const Arrays& inputs, const Options& options = {}) const;
  // The Jacobian-vector product: how each output moves as the named values move by `tangents`.
  absl::StatusOr<Arrays> Jvp(const Arrays& inputs, const Arrays& tangents,
                             const Options& options = {}) const;
  // The Hessian-vector product: how the loss's gradient for each of those values moves.
  absl::StatusOr<Arrays> Hvp(const Arrays& inputs, const Arrays& tangents,
                             const Options& options = {}) const;
  // For each value in "wrt", the gradient of each element of the output: [output..., value...].
  // With several outputs, the results are named "OUTPUT,VALUE".
  absl::StatusOr<Arrays> Jacobian(const Arrays& inputs, const Options& options = {}) const;
  // For each value in "wrt", the loss's second derivatives: [value..., value...]. Those between two
  // values are named "FIRST,SECOND".
  absl::StatusOr<Arrays> Hessian(const Arrays& inputs, const Options& options = {}) const;

  // A model with the gradients as further outputs, NAME.grad, to save or to differentiate again.
  absl::StatusOr<Model> WithGradients(const Options& options = {}) const;
  // Copies of `weights` replace the parameters and constants of their names.
  absl::StatusOr<Model> WithWeights(const Arrays& weights) const;
  // The same from a .safetensors or .npz file, or from all the shards that it is one of or indexes.
  absl::StatusOr<Model> WithWeightsFile(const std::string& path) const;
  // Adds a loss between the output and a new input "labels". The kinds are "cross-entropy",
  // "binary-cross-entropy", "squared-error", "l1", "huber", "kl" and "cosine".
  absl::StatusOr<Model> WithLoss(const std::string& kind, const Options& options = {}) const;
  absl::StatusOr<Model> WithOp(CustomOp op) const;
  // The ops of a shared library (c_api.h), whose code then runs in this process.
  absl::StatusOr<Model> WithPlugin(const std::string& path) const;
  // Nodes whose op is `name` run `body`. A function NAME_bp is the partner of NAME.
  absl::StatusOr<Model> WithFunction(const std::string& name, const Model& body) const;

  // Atomically, and by the extension: .fg, .json, .onnx, .tflite, or .safetensors or .npz for the
  // parameters alone. Custom ops are saved by name only, and a new ONNX file cannot hold them.
  absl::Status Save(const std::string& path, const Options& options = {}) const;
  absl::StatusOr<std::string> SaveToMemory() const;  // The bytes of a .fg file.

  // What the command would print as warnings: those of the call that made this model, and of the
  // calls on it and its copies since they were last taken. Train and Predict return their own.
  std::vector<std::string> TakeWarnings() const;

 private:
  friend struct api::ModelState;
  explicit Model(std::shared_ptr<const api::ModelState> state) : state_(std::move(state)) {}

  std::shared_ptr<const api::ModelState> state_;
};

}  // namespace flatgrad

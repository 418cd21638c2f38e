// Builds a model from ops, which docs/ops.md lists. One thread at a time.
//
//   flatgrad::Builder builder;
//   builder.Input("x", flatgrad::ElementType::kFloat32, {-1, 2});
//   builder.NewParameter("w", flatgrad::ElementType::kFloat32, {2, 1}, "glorot_uniform");
//   builder.Output(builder.Apply("tanh", {builder.Apply("matmul", {"x", "w"})}, {}, "y"));
//   absl::StatusOr<flatgrad::Model> model = builder.Build();
#pragma once

#include "flatgrad/model.h"

namespace flatgrad {

// Values go by name, and may be used before they are defined. Each method that defines one value
// returns its name. Build reports the first mistake; ops are checked when they are first needed.
class FLATGRAD_API Builder {
 public:
  Builder();
  // Starts with all of the model's values, outputs and losses, under their names.
  explicit Builder(const Model& model);
  ~Builder();

  // A size of -1 is any size.
  std::string Input(const std::string& name, ElementType dtype, const Sizes& shape);
  std::string Input(const std::string& name);  // Of any type and shape.
  // Arrays are copied.
  std::string Constant(const std::string& name, const Array& values);
  std::string Parameter(const std::string& name, const Array& values);
  // docs/file-format.md lists the initializers.
  std::string NewParameter(const std::string& name, ElementType dtype, const Sizes& shape,
                           const std::string& initializer);

  // A node with one output, which gets a fresh name if none is given.
  std::string Apply(const std::string& op, absl::Span<const std::string> inputs,
                    const Options& attributes = {}, const std::string& output = "");
  // An empty name leaves an optional input or output out.
  void Node(const std::string& op, absl::Span<const std::string> inputs,
            absl::Span<const std::string> outputs, const Options& attributes = {});

  // Says where the nodes that are added from now on came from, for messages and findings: the
  // `source` as "FILE:LINE", a module's path, and what that line says. Any of them may be "".
  void SetOrigin(const std::string& source, const std::string& module = "",
                 const std::string& code = "");

  // The gradient of the sum of `value` for `wrt`, as a value that a loss may use in its turn. All
  // values must be defined by now.
  std::string Gradient(const std::string& value, const std::string& wrt,
                       const std::string& output = "");

  // Whether a value of that name is defined by now.
  bool Has(const std::string& name) const;

  void Output(const std::string& name);
  void Loss(const std::string& name);  // All losses add up.

  absl::StatusOr<Model> Build(const Options& options = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flatgrad

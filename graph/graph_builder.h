// Builds a Graph from names, in any order: a node may read a value that is defined later. Mistakes
// are reported by Build. Each method that defines one value returns its name, so calls nest.
//
//   GraphBuilder builder;
//   builder.Input("x", kFloat32, Shape{kAnySize, 2});
//   builder.Parameter("w", Tensor::FromDoubles({kFloat32, {2}}, {0.5, -1}));
//   builder.Output(builder.Apply("relu", {builder.Apply("multiply", {"x", "w"})}, "y"));
//   absl::StatusOr<Graph> graph = std::move(builder).Build();
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"

namespace flatgrad {

class GraphBuilder {
 public:
  using Names = absl::Span<const absl::string_view>;

  explicit GraphBuilder(std::string function_name = "");
  explicit GraphBuilder(Graph unchecked) : graph_(std::move(unchecked)) {}

  std::string Input(absl::string_view name, std::optional<DType> dtype = std::nullopt,
                    std::optional<Shape> shape = std::nullopt, Tensor default_value = {});
  std::string Parameter(absl::string_view name, Tensor data);
  std::string Parameter(absl::string_view name, TensorType type, std::string initializer);
  std::string Constant(absl::string_view name, Tensor data);

  // An empty name leaves an optional operand or output out. The node's name defaults to its first
  // output's.
  void AddNode(absl::string_view op, Names inputs, Names outputs, Attrs attrs = {},
               absl::string_view name = "");
  // A node with one output, which gets a fresh name if none is given.
  std::string Apply(absl::string_view op, Names inputs, absl::string_view output = "",
                    Attrs attrs = {});

  // Of the nodes that are added from now on.
  void SetOrigin(std::shared_ptr<const Origin> origin) { origin_ = std::move(origin); }

  void Output(absl::string_view name);
  void Loss(absl::string_view name);
  void AddFunction(Graph function);
  void SetMetadata(std::string key, std::string value);

  // Checks that names are defined once, that no cycle exists and that leaves fit their declared
  // types, and orders the nodes, keeping the given order where it is valid. Ops and attributes are
  // checked later, against a registry.
  absl::StatusOr<Graph> Build() &&;

 private:
  std::string AddLeaf(absl::string_view name, Leaf leaf);
  ValueIds Intern(Names names);

  Graph graph_;
  std::shared_ptr<const Origin> origin_;
};

}  // namespace flatgrad

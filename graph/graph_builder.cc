#include "graph/graph_builder.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/refusal.h"
#include "base/spelling.h"
#include "graph/elements.h"
#include "graph/initializer.h"
#include "graph/node_limit.h"
#include "graph/topological_order.h"

namespace flatgrad {
namespace {

void CheckDefault(const Leaf& input) {
  const DType dtype = input.dtype.value_or(input.data.dtype());
  const Shape shape = input.shape.value_or(input.data.shape());
  if (dtype == input.data.dtype() && FitsDeclared(input.data.shape(), shape)) return;
  Refuse("it is declared as ", NameOf(dtype), ToString(shape), ", but its default is ",
         ToString(input.data.type()));
}

void CheckLeaf(const Leaf& leaf) {
  if (leaf.shape) {
    Shape known = *leaf.shape;
    if (leaf.kind == LeafKind::kInput)
      std::replace(known.begin(), known.end(), kAnySize, int64_t{1});
    CheckShape(known);
  }
  if (leaf.kind == LeafKind::kInput && leaf.data) CheckDefault(leaf);
  if (leaf.kind == LeafKind::kInput || leaf.data) return;
  Require(!leaf.initializer.empty(), "it has no values");
  CheckInitializer(leaf.initializer);
  Require(IsFloat(*leaf.dtype) || leaf.initializer == "zeros" || leaf.initializer == "ones",
          "initializer ", Quoted(leaf.initializer), " draws floats, but the dtype is ",
          NameOf(*leaf.dtype));
}

void CheckDefinitions(const Graph& graph) {
  std::vector<bool> defined(graph.value_count());
  const auto define = [&](ValueId value) {
    if (defined[value]) {
      Refuse("value ", Quoted(graph.NameOf(value)), " is defined twice. Give each its own name.");
    }
    defined[value] = true;
  };
  for (const Leaf& leaf : graph.leaves) {
    const std::string& name = graph.NameOf(leaf.value);
    Require(!name.empty(), "an input, parameter or constant has no name");
    define(leaf.value);
    const absl::Status status = Guarded([&] { CheckLeaf(leaf); });
    if (!status.ok()) OrRefuse(Within(Quoted(name), status));
  }
  for (const Node& node : graph.nodes) {
    if (node.outputs.empty()) Refuse(Describe(node), " has no outputs");
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) define(output);
    }
  }
  const auto refuse_undefined = [&](absl::string_view reader, ValueId value) {
    std::vector<absl::string_view> known;
    for (ValueId other = 0; other < graph.value_count(); ++other) {
      if (defined[other]) known.emplace_back(graph.NameOf(other));
    }
    Refuse(reader, " ", Quoted(graph.NameOf(value)), ", which nothing defines.",
           DidYouMean(graph.NameOf(value), known));
  };
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && !defined[input]) refuse_undefined(Describe(node) + " reads", input);
    }
  }
  for (const ValueId output : graph.outputs) {
    if (!defined[output]) refuse_undefined("the outputs list", output);
  }
  for (const ValueId loss : graph.losses) {
    if (!defined[loss]) refuse_undefined("the loss is", loss);
  }
}

void CheckFunctions(const Graph& graph) {
  absl::flat_hash_set<absl::string_view> names;
  for (const Graph& function : graph.functions) {
    Require(!function.name.empty(), "a function has no name");
    const std::string called = "function " + Quoted(function.name);
    Require(names.insert(function.name).second, called, " is defined twice");
    Require(function.functions.empty(), called,
            " holds functions of its own. Define them in the outermost graph.");
    Require(function.LeavesOf(LeafKind::kParameter).empty(), called,
            " holds parameters. Define them in the outermost graph, and pass them as inputs.");
    Require(!function.outputs.empty(), called, " has no outputs");
  }
}

}  // namespace

GraphBuilder::GraphBuilder(std::string function_name) { graph_.name = std::move(function_name); }

std::string GraphBuilder::AddLeaf(absl::string_view name, Leaf leaf) {
  leaf.value = graph_.Intern(name);
  graph_.leaves.push_back(std::move(leaf));
  return std::string(name);
}

ValueIds GraphBuilder::Intern(Names names) {
  ValueIds values;
  for (const auto name : names) values.push_back(name.empty() ? kNoValue : graph_.Intern(name));
  return values;
}

std::string GraphBuilder::Input(absl::string_view name, std::optional<DType> dtype,
                                std::optional<Shape> shape, Tensor default_value) {
  return AddLeaf(name,
                 {LeafKind::kInput, kNoValue, dtype, std::move(shape), std::move(default_value)});
}

std::string GraphBuilder::Parameter(absl::string_view name, Tensor data) {
  return AddLeaf(name,
                 {LeafKind::kParameter, kNoValue, data.dtype(), data.shape(), std::move(data)});
}

std::string GraphBuilder::Parameter(absl::string_view name, TensorType type,
                                    std::string initializer) {
  return AddLeaf(name, {LeafKind::kParameter, kNoValue, type.dtype, std::move(type.shape), Tensor(),
                        std::move(initializer)});
}

std::string GraphBuilder::Constant(absl::string_view name, Tensor data) {
  return AddLeaf(name,
                 {LeafKind::kConstant, kNoValue, data.dtype(), data.shape(), std::move(data)});
}

void GraphBuilder::AddNode(absl::string_view op, Names inputs, Names outputs, Attrs attrs,
                           absl::string_view name) {
  for (const absl::string_view output : outputs) {
    if (name.empty()) name = output;
  }
  graph_.nodes.push_back({std::string(name), std::string(op), Intern(inputs), Intern(outputs),
                          std::move(attrs), origin_});
}

std::string GraphBuilder::Apply(absl::string_view op, Names inputs, absl::string_view output,
                                Attrs attrs) {
  std::string name(output);
  if (name.empty())
    name = graph_.NameOf(graph_.AddUnique(absl::StrCat(op, "#", graph_.nodes.size())));
  AddNode(op, inputs, {name}, std::move(attrs));
  return name;
}

void GraphBuilder::Output(absl::string_view name) { graph_.outputs.push_back(graph_.Intern(name)); }

void GraphBuilder::Loss(absl::string_view name) { graph_.losses.push_back(graph_.Intern(name)); }

void GraphBuilder::AddFunction(Graph function) { graph_.functions.push_back(std::move(function)); }

void GraphBuilder::SetMetadata(std::string key, std::string value) {
  graph_.metadata[std::move(key)] = std::move(value);
}

absl::StatusOr<Graph> GraphBuilder::Build() && {
  const absl::Status status = Guarded([&] {
    CheckNodeCount(graph_.nodes.size());
    CheckDefinitions(graph_);
    CheckFunctions(graph_);
    SortTopologically(graph_);
  });
  if (status.ok()) return std::move(graph_);
  return graph_.name.empty() ? status : Within("function " + Quoted(graph_.name), status);
}

}  // namespace flatgrad

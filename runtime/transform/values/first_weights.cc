#include "runtime/transform/values/first_weights.h"

#include <algorithm>

#include "base/random.h"
#include "graph/initializer.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad {
namespace {

using ops::Port;
using runtime::OpKind;
using runtime::TypedAttr;

// The fans of a weight of rank 2 or more, as the node's operand number `operand`.
std::optional<Fans> FansIn(const ops::Op& op, const Node& node, size_t operand,
                           const Shape& shape) {
  const auto size = [&](size_t axis) { return static_cast<double>(shape[axis]); };
  const auto taps = static_cast<double>(ElementCount(IntSpan(shape).subspan(2)));
  const auto of_matrix = [&, last = shape.size() - 1](bool sums_last) {
    return sums_last ? Fans{size(last), size(last - 1)} : Fans{size(last - 1), size(last)};
  };
  switch (operand < op.inputs.size() ? op.inputs[operand].axes : Port::kUnstated) {
    case Port::kFilters:
      return Fans{size(1) * taps, size(0) * taps};
    case Port::kTransposedFilters: {
      const int64_t groups = std::max<int64_t>(TypedAttr(node, "group", 1).AsInt(), 1);
      return Fans{size(0) / static_cast<double>(groups) * taps, size(1) * taps};
    }
    case Port::kRowPerOutput:
      return of_matrix(true);
    case Port::kLeftFactor:
      return of_matrix(!TypedAttr(node, "transpose_a", false).AsBool());
    case Port::kRightFactor:
      return of_matrix(TypedAttr(node, "transpose_b", false).AsBool());
    default:
      return std::nullopt;
  }
}

// The shape of the node's result, if that is still the weight.
std::optional<Shape> ShapeAfter(const ops::Op& op, const Node& node, size_t operand,
                                const Shape& shape) {
  if (op.name == "multiply") return shape;
  if (operand > 0) return std::nullopt;
  if (op.Is(OpKind::kCopyOrCast) || op.name == "fake_quantize") return shape;
  if (!op.Is(OpKind::kTranspose) || node.inputs.size() > 1) return std::nullopt;
  const Ints permutation = TypedAttr(node, "permutation", Ints()).AsInts();
  if (node.attrs.Find("permutation") == nullptr) return Shape(shape.rbegin(), shape.rend());
  Shape moved;
  for (const int64_t axis : permutation) {
    if (axis < -std::ssize(shape) || axis >= std::ssize(shape)) return std::nullopt;
    moved.push_back(shape[axis < 0 ? axis + shape.size() : axis]);
  }
  return moved.size() == shape.size() ? std::optional(moved) : std::nullopt;
}

class FanFinder {
 public:
  explicit FanFinder(const Graph& graph) : graph_(graph) {
    Index(graph);
    for (const Graph& function : graph.functions) {
      Index(function);
      functions_[function.name] = {&function, function.LeavesOf(LeafKind::kInput)};
    }
  }

  std::optional<Fans> Find(const Leaf& weight) const {
    constexpr size_t kMostSteps = 64;  // So that the time stays in step with the graph's size.
    std::vector<Step> steps = {{{&graph_, weight.value}, *weight.shape}};
    for (size_t at = 0; at < std::min(steps.size(), kMostSteps); ++at) {
      const auto [place, shape] = steps[at];
      const auto found = uses_.find(place);
      if (found == uses_.end()) continue;
      for (const auto& [node, operand] :
           absl::MakeConstSpan(found->second).subspan(0, kMostSteps)) {
        if (EnterFunctions(*node, operand, shape, steps)) continue;
        const ops::Op* op = ops::BuiltinOps().Find(node->op);
        if (op == nullptr) continue;
        if (const std::optional<Fans> fans = FansIn(*op, *node, operand, shape)) return fans;
        const std::optional<Shape> after = ShapeAfter(*op, *node, operand, shape);
        if (after && !node->outputs.empty())
          steps.push_back({{place.first, node->outputs[0]}, *after});
      }
    }
    return std::nullopt;
  }

 private:
  using Place = std::pair<const Graph*, ValueId>;
  struct Step {
    Place place;
    Shape shape;
  };
  struct Callee {
    const Graph* graph;
    std::vector<ValueId> inputs;
  };

  void Index(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      for (size_t operand = 0; operand < node.inputs.size(); ++operand) {
        uses_[{&graph, node.inputs[operand]}].emplace_back(&node, operand);
      }
    }
  }

  // A call's operands are its function's inputs. Those of a branch or a loop are the last of them.
  bool EnterFunctions(const Node& node, size_t operand, const Shape& shape,
                      std::vector<Step>& steps) const {
    if (const auto called = functions_.find(node.op); called != functions_.end()) {
      const auto& [graph, inputs] = called->second;
      if (operand < inputs.size()) steps.push_back({{graph, inputs[operand]}, shape});
      return true;
    }
    for (const char* role : {"body", "then", "else"}) {
      const auto body = functions_.find(TypedAttr(node, role, "").AsString());
      if (body == functions_.end()) continue;
      const auto& [graph, inputs] = body->second;
      const size_t from_end = node.inputs.size() - operand;
      if (from_end <= inputs.size())
        steps.push_back({{graph, inputs[inputs.size() - from_end]}, shape});
    }
    return false;
  }

  const Graph& graph_;
  absl::flat_hash_map<Place, std::vector<std::pair<const Node*, size_t>>> uses_;
  absl::flat_hash_map<std::string, Callee> functions_;
};

Fans FansOfShape(const Shape& shape) {
  if (shape.empty()) return {};
  const auto out = static_cast<double>(shape.back());
  return {shape.size() < 2 ? out : static_cast<double>(ElementCount(shape)) / out, out};
}

std::vector<Fans> FindFans(const Graph& graph, absl::Span<Leaf* const> weights) {
  std::vector<Fans> fans;
  if (weights.empty()) return fans;
  const FanFinder finder(graph);
  for (const Leaf* weight : weights) {
    const Fans plain = FansOfShape(*weight->shape);
    fans.push_back(weight->shape->size() < 2 ? plain : finder.Find(*weight).value_or(plain));
  }
  return fans;
}

std::vector<Leaf*> ParametersOf(Graph& graph, bool with_values) {
  std::vector<Leaf*> parameters;
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kParameter && static_cast<bool>(leaf.data) == with_values) {
      parameters.push_back(&leaf);
    }
  }
  return parameters;
}

}  // namespace

void InitializeParameters(Graph& graph, uint64_t seed) {
  const std::vector<Leaf*> parameters = ParametersOf(graph, /*with_values=*/false);
  const std::vector<Fans> fans = FindFans(graph, parameters);
  for (size_t index = 0; index < parameters.size(); ++index) {
    Leaf& leaf = *parameters[index];
    const uint64_t key = RandomKey(seed, graph.NameOf(leaf.value));
    leaf.data = DrawValues(leaf.initializer, {*leaf.dtype, *leaf.shape}, fans[index], key);
    leaf.initializer.clear();
  }
}

void RedrawAsVersion1(Graph& graph, uint64_t seed) {
  const std::vector<Leaf*> parameters = ParametersOf(graph, /*with_values=*/true);
  const std::vector<Fans> fans = FindFans(graph, parameters);
  for (size_t index = 0; index < parameters.size(); ++index) {
    Tensor& data = parameters[index]->data;
    const Fans by_shape = FansOfShape(data.shape());
    if (data.size() == 0 || fans[index] == by_shape) continue;
    for (const uint64_t tried : {seed, uint64_t{0}}) {
      const uint64_t key = RandomKey(tried, graph.NameOf(parameters[index]->value));
      for (const char* initializer : {"uniform", "glorot_uniform", "he_uniform"}) {
        const auto drew = [&](const Tensor& part) {
          return DrawValues(initializer, part.type(), fans[index], key).Identical(part);
        };
        // One row rules out stored weights quickly.
        if (drew(data.Rows(0, 1)) && drew(data))
          data = DrawValues(initializer, data.type(), by_shape, key);
      }
    }
  }
}

}  // namespace flatgrad

#include "graph/fans.h"

#include <algorithm>

#include "base/one_of.h"

namespace flatgrad {
namespace {

// A node's attributes have not been checked against its op yet.
const Attr* FindAttr(const Node& node, absl::string_view name, AttrType type) {
  const Attr* attr = node.attrs.Find(name);
  return attr != nullptr && attr->ConvertsTo(type) ? attr : nullptr;
}

// The fans of a weight of rank 2 or more, as the node's operand number `operand`.
std::optional<Fans> FansIn(const Node& node, size_t operand, const Shape& shape) {
  const auto size = [&](size_t axis) { return static_cast<double>(shape[axis]); };
  const size_t last = shape.size() - 1;
  const auto taps = static_cast<double>(ElementCount(IntSpan(shape).subspan(2)));
  if (IsOneOf(node.op, {"conv", "deform_conv"}) && operand == 1) {
    return Fans{size(1) * taps, size(0) * taps};
  }
  if (node.op == "conv_transpose" && operand == 1) {
    const Attr* group = FindAttr(node, "group", AttrType::kInt);
    const int64_t groups = group == nullptr ? 1 : std::max<int64_t>(group->AsInt(), 1);
    return Fans{size(0) / static_cast<double>(groups) * taps, size(1) * taps};
  }
  if (IsOneOf(node.op, {"rnn", "gru", "lstm"}) && (operand == 1 || operand == 2)) {
    return Fans{size(last), size(last - 1)};
  }
  if (IsOneOf(node.op, {"matmul", "mmul", "gemm"}) && operand < 2) {
    const Attr* flag =
        FindAttr(node, operand == 0 ? "transpose_a" : "transpose_b", AttrType::kBool);
    const bool sums_last = (flag != nullptr && flag->AsBool()) == (operand == 1);
    return sums_last ? Fans{size(last), size(last - 1)} : Fans{size(last - 1), size(last)};
  }
  return std::nullopt;
}

// The shape of the node's result, if that is still the weight.
std::optional<Shape> ShapeAfter(const Node& node, size_t operand, const Shape& shape) {
  if (IsOneOf(node.op, {"multiply", "mul"})) return shape;
  if (operand > 0) return std::nullopt;
  if (IsOneOf(node.op, {"identity", "linear", "cast", "Cast", "fake_quantize"})) return shape;
  if (!IsOneOf(node.op, {"transpose", "permute"}) || node.inputs.size() > 1) return std::nullopt;
  const Attr* permutation = FindAttr(node, "permutation", AttrType::kInts);
  if (permutation == nullptr) return Shape(shape.rbegin(), shape.rend());
  Shape moved;
  for (const int64_t axis : permutation->AsInts()) {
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
        if (const std::optional<Fans> fans = FansIn(*node, operand, shape)) return fans;
        const std::optional<Shape> after = ShapeAfter(*node, operand, shape);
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
      const Attr* name = FindAttr(node, role, AttrType::kString);
      const auto body = name == nullptr ? functions_.end() : functions_.find(name->AsString());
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

}  // namespace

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

}  // namespace flatgrad

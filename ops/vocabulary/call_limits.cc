#include "ops/vocabulary/call_limits.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "ops/language/registry.h"
#include "ops/vocabulary/control_ops.h"

namespace flatgrad::runtime {
namespace {

constexpr int kMaxOrder = ops::OpRegistry::kMaxOrder;
// So many operands, values or items of attributes take about as long to write out as one node.
constexpr int64_t kItemsPerNode = 16;

int64_t ItemsOf(const Node& node) {
  size_t items = node.inputs.size() + node.outputs.size();
  for (const Attrs::Entry& attr : node.attrs) {
    std::visit(
        [&](const auto& value) {
          if constexpr (requires { value.size(); }) items += value.size();
        },
        attr.value.variant());
  }
  return static_cast<int64_t>(items);
}

// The recursion is no deeper than kMaxCallDepth.
class Unfolding {
 public:
  struct Size {
    int64_t nodes = 0;
    int depth = 0;

    void Add(Size other) {
      nodes += other.nodes;
      depth = std::max(depth, other.depth);
      if (nodes <= kMaxInlinedNodes) return;
      Refuse("function calls expand to more than the limit of ", kMaxInlinedNodes,
             " nodes, where each order of derivative doubles the count");
    }
  };

  explicit Unfolding(const Graph& graph) {
    for (const Graph& function : graph.functions) functions_[function.name] = &function;
  }

  // What the node calls, from `level` calls deep.
  Size OfNode(const Node& node, int order, int level) {
    absl::string_view op = node.op;
    int suffixes = 0;
    while (absl::ConsumeSuffix(&op, ops::kPartnerSuffix)) ++suffixes;
    if (order + suffixes > kMaxOrder) {
      Refuse(Describe(node), " is a derivative of order ", order + suffixes,
             ", with those of its callers; the limit is ", kMaxOrder);
    }
    if (functions_.empty()) return {};
    if (const std::optional<Size> size = OfName(node.op, order, level)) return *size;
    Size size;
    for (const std::string& name : BodiesOf(op, node.attrs)) {
      const Graph* body = Find(name);
      if (body == nullptr) continue;
      size.Add(PartnerOf(*body) != nullptr ? OfName(name, order + suffixes, level).value()
                                           : OfBody(*body, order + suffixes, level));
    }
    return size;
  }

  Size OfBody(const Graph& function, int order, int level) {
    constexpr int64_t kOnThePath = -1;
    const auto [entry, added] = sizes_.try_emplace({&function, order}, Size{kOnThePath, 1});
    Size size = entry->second;
    if (added && level < kMaxCallDepth) {
      size = {(function.value_count() + std::ssize(function.outputs)) / kItemsPerNode << order};
      for (const Node& node : function.nodes) {
        size.Add({(1 + ItemsOf(node) / kItemsPerNode) << order});
        size.Add(OfNode(node, order, level + 1));
      }
      ++size.depth;
      sizes_[{&function, order}] = size;
    }
    Require(level + size.depth <= kMaxCallDepth, "function calls nest more than the limit of ",
            kMaxCallDepth, " deep");
    if (size.nodes == kOnThePath) {
      Refuse("function ", Quoted(function.name), " calls itself, in a cycle");
    }
    return size;
  }

 private:
  const Graph* Find(absl::string_view name) const {
    const auto found = functions_.find(name);
    return found == functions_.end() ? nullptr : found->second;
  }
  const Graph* PartnerOf(const Graph& function) const {
    return Find(absl::StrCat(function.name, ops::kPartnerSuffix));
  }

  // Nothing if no function goes by that name. As in OpRegistry::Resolve, the shortest stem wins.
  std::optional<Size> OfName(absl::string_view name, int order, int level) {
    const Graph* function = nullptr;
    int total = 0;
    for (int suffixes = 0; suffixes <= kMaxOrder; ++suffixes) {
      if (const Graph* stem = Find(name))
        std::tie(function, total) = std::pair(stem, order + suffixes);
      if (!absl::ConsumeSuffix(&name, ops::kPartnerSuffix)) break;
    }
    if (function == nullptr) return std::nullopt;
    // A function with a partner of its own only runs forward, and the partner takes the rest.
    Size size;
    for (; total > 0 && PartnerOf(*function) != nullptr; --total) {
      size.Add(OfBody(*function, 0, level));
      function = PartnerOf(*function);
    }
    size.Add(OfBody(*function, total, level));
    return size;
  }

  absl::flat_hash_map<absl::string_view, const Graph*> functions_;
  absl::flat_hash_map<std::pair<const Graph*, int>, Size> sizes_;  // By function and order.
};

}  // namespace

void CheckCalls(const Graph& graph, int order) {
  Unfolding unfolding(graph);
  Unfolding::Size total;
  for (const Node& node : graph.nodes) total.Add(unfolding.OfNode(node, order, 0));
  for (const Graph& function : graph.functions) unfolding.OfBody(function, 0, 0);
}

}  // namespace flatgrad::runtime

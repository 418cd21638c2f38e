#include "runtime/transform/recognise/recognise.h"

#include <algorithm>

#include "base/joined.h"
#include "graph/trimming.h"
#include "ops/language/tracer.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/recognise/bodies.h"
#include "runtime/transform/recognise/match.h"
#include "runtime/transform/recognise/stabilise.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;

struct Pattern {
  const char* op;  // The space keeps it apart from any op that a file could mean.
  Fusion (*match)(Match&, ValueId);
};

constexpr Pattern kPatterns[] = {
    {"fused attention", MatchAttention}, {"fused conv", MatchConvNorm},
    {"fused gelu", MatchGelu},           {"fused norm", MatchNorm},
    {"fused rotation", MatchRotation},   {"fused softmax", MatchSoftmax},
    {"fused loss", MatchLinearLoss}};

struct Found {
  std::vector<Node> pieces;  // In order.
  ValueIds operands;
  Fusion fusion;
};

// The pieces are expanded either way, which checks them. Whatever ends up unread costs nothing.
Exprs Expand(const Found& found, const ops::Call& call) {
  Values values;
  for (size_t index = 0; index < found.operands.size(); ++index) {
    values[found.operands[index]] = call[index];
  }
  for (const Node& piece : found.pieces) {
    Exprs operands;
    for (const ValueId input : piece.inputs) {
      operands.push_back(input == kNoValue ? Expr() : values.at(input));
    }
    InNode(piece, [&] {
      const Exprs results =
          call.tracer().Apply({ops::BuiltinOps().Find(piece.op)}, operands, piece.attrs,
                              static_cast<int>(piece.outputs.size()));
      for (size_t i = 0; i < piece.outputs.size(); ++i) values[piece.outputs[i]] = results[i];
    });
  }
  const Expr plain = values.at(found.pieces.back().outputs[0]);
  const bool suits = (plain.dtype() == kFloat32 || IsHalf(plain.dtype())) && plain.size() > 0;
  const Expr fused = suits ? found.fusion(values) : Expr();
  return {fused && fused.type() == plain.type() ? fused : plain};
}

void AddOps(ops::OpRegistry& registry, const std::shared_ptr<const std::vector<Found>>& found) {
  for (const Pattern& pattern : kPatterns) {
    registry.Add({
        .name = pattern.op,
        .inputs = {ops::Many(ops::Untyped("x"))},
        .attrs = {ops::RequiredAttr("match", AttrType::kInt)},
        .expand = ops::Expansion(std::function([found](const ops::Call& call) {
          const auto index = static_cast<size_t>(call.Int("match"));
          Require(index < found->size() && (*found)[index].operands.size() == call.inputs().size(),
                  "a graph may not call this op");
          return Expand((*found)[index], call);
        })),
    });
  }
}

// Empty if something else reads a value within the pieces, which would then be computed twice.
Found Gather(const Graph& graph, std::vector<int> pieces, const std::vector<int>& readers) {
  SortDistinct(pieces);
  Found found;
  absl::flat_hash_map<ValueId, int> readers_left;
  for (const int index : pieces) {
    const Node& piece = found.pieces.emplace_back(graph.nodes[index]);
    for (const ValueId input : piece.inputs) {
      if (input == kNoValue) continue;
      if (const auto inner = readers_left.find(input); inner != readers_left.end()) {
        --inner->second;
      } else if (std::ranges::count(found.operands, input) == 0) {
        found.operands.push_back(input);
      }
    }
    for (const ValueId output : piece.outputs) {
      if (index != pieces.back() && output != kNoValue) readers_left[output] = readers[output];
    }
  }
  const bool closed =
      std::ranges::all_of(readers_left, [](const auto& entry) { return entry.second == 0; });
  return closed ? found : Found();
}

// `graph` is the model, or one of its functions.
void ReplacePatterns(const Graph& model, Graph& graph, const Facts& facts,
                     std::vector<Found>& matches) {
  std::vector<bool> taken(graph.nodes.size());
  // Backwards, so that a norm is met with its scale and bias.
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    Node& node = graph.nodes[index];
    if (taken[index] || node.outputs.size() != 1 || node.outputs[0] == kNoValue) continue;
    for (const Pattern& pattern : kPatterns) {
      Match match(model, facts);
      Fusion fusion = pattern.match(match, node.outputs[0]);
      Found found = fusion ? Gather(graph, match.pieces(), facts.readers) : Found();
      if (found.pieces.empty()) continue;
      for (const int piece : match.pieces()) taken[piece] = true;
      node = {
          node.name,  pattern.op, found.operands, node.outputs, {{"match", std::ssize(matches)}},
          node.origin};
      found.fusion = std::move(fusion);
      matches.push_back(std::move(found));
      break;
    }
  }
}

}  // namespace

void Recognise(Graph& graph, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt) {
  if constexpr (!Keeps("patterns")) return;
  Stabilise(graph, wrt);
  const auto matches = std::make_shared<std::vector<Found>>();
  ForEachBody(graph, results, wrt, [&](Graph& body, const Facts& facts) {
    ReplacePatterns(graph, body, facts, *matches);
  });
  if (!matches->empty()) AddOps(ExtendCustomOps(graph), matches);
}

}  // namespace flatgrad::runtime

// What a pattern is written with. Internal.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ops/language/expr.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {

// What is known of each value of a graph.
struct Facts {
  Walk walk;
  std::vector<int> readers;
  std::vector<bool> wanted;                    // Its gradient is.
  std::vector<bool> varies;                    // A wanted gradient may flow through it.
  std::vector<std::optional<double>> numbers;  // If it is a stored scalar that does not.
  std::vector<bool> has_axes;                  // If such a number does, all of size 1.
};
// What holds for an input of a function in every call.
struct Passed {
  bool varies = true;
  std::optional<double> number;
};
// With no `results`, they are the graph's outputs. `passed` is empty, or has one for each input.
Facts FactsOf(const Graph& graph, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt,
              absl::Span<const Passed> passed = {});

// The pieces that one attempt at a pattern has gathered, from its last node backwards.
class Match {
 public:
  // The facts are those of `model`, or of one of its functions.
  Match(const Graph& model, const Facts& facts) : model_(model), facts_(facts) {}

  // The node that makes `value`, which becomes a piece, if its op is among `names` and it has at
  // least `operands` operands.
  const Node* Take(ValueId value, Walk::Ops names, size_t operands = 1);
  // The same, only if nothing else reads the value.
  const Node* TakeUnshared(ValueId value, Walk::Ops names, size_t operands = 1) {
    return IsUnshared(value) ? Take(value, names, operands) : nullptr;
  }
  // As Take, for a node that may have several results.
  const Node* TakeAnyOutput(ValueId value, Walk::Ops names);
  // Whether `attempt` succeeds. If not, the pieces that it took are given back.
  bool Try(absl::FunctionRef<bool()> attempt);
  // Takes a node of two operands, and tries them in both orders.
  bool TakeEitherWay(ValueId value, absl::string_view op,
                     absl::FunctionRef<bool(ValueId, ValueId)> attempt);

  std::optional<double> Number(ValueId value) const { return facts_.numbers[value]; }
  bool IsUnshared(ValueId value) const { return facts_.readers[value] == 1; }
  bool Varies(ValueId value) const { return facts_.varies[value]; }
  const Walk& walk() const { return facts_.walk; }

  const std::vector<int>& pieces() const { return pieces_; }  // Nodes, perhaps more than once.

 private:
  const Graph& model_;
  const Facts& facts_;
  std::vector<int> pieces_;
};

// The pieces' operands and results, once shapes are known.
using Values = absl::flat_hash_map<ValueId, ops::Expr>;
// The fused form of the last piece's result, or nothing if the types do not suit it. It is only
// asked if the result is a float of at most 32 bits.
using Fusion = std::function<ops::Expr(const Values&)>;

// Each is empty unless its pattern ends in `result`.
Fusion MatchAttention(Match& match, ValueId result);
Fusion MatchConvNorm(Match& match, ValueId result);
Fusion MatchGelu(Match& match, ValueId result);
Fusion MatchLinearLoss(Match& match, ValueId result);
Fusion MatchNorm(Match& match, ValueId result);
Fusion MatchRotation(Match& match, ValueId result);
Fusion MatchSoftmax(Match& match, ValueId result);

}  // namespace flatgrad::runtime

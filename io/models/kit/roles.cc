#include "io/models/kit/roles.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/one_of.h"
#include "ops/language/signature.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::importers {
namespace {

using runtime::OpKind;
using runtime::Walk;
using Use = ops::Port::Use;

// What each value is to the nodes that read it.
std::vector<Use> UsesOfValues(const Walk& walk) {
  const Graph& graph = walk.graph();
  std::vector<Use> uses(graph.value_count(), Use::kSetting);
  for (const ValueId output : graph.outputs) uses[output] = Use::kPlain;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    Use of_result = Use::kSetting;
    for (const ValueId output : node->outputs) {
      if (output != kNoValue) of_result = std::max(of_result, uses[output]);
    }
    const ops::Op* op = runtime::BuiltinOf(graph, *node);
    // An operand that is passed on has the use of the result.
    const bool passes = walk.Is(*node, {OpKind::kRearrangement, OpKind::kRounding, OpKind::kCut,
                                        OpKind::kRepeat, OpKind::kJoin});
    for (size_t index = 0; index < node->inputs.size(); ++index) {
      if (node->inputs[index] == kNoValue) continue;
      Use use = op == nullptr || op->inputs.empty() ? Use::kPlain : ops::InputPort(*op, index).use;
      if ((passes && use == Use::kPlain) ||
          (use != Use::kStatistic && of_result == Use::kSetting)) {
        use = of_result;
      }
      uses[node->inputs[index]] = std::max(uses[node->inputs[index]], use);
    }
  }
  return uses;
}

// Marks the stored values that are added straight to a layer's result, perhaps after a reshape.
std::vector<bool> Biases(const Walk& walk) {
  const Graph& graph = walk.graph();
  std::vector<bool> is_result(graph.value_count());
  std::vector<bool> is_bias(graph.value_count());
  for (const Node& node : graph.nodes) {
    if (walk.Is(node, {OpKind::kLayer})) MarkOutputs(node, is_result);
  }
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->inputs.empty() || std::ranges::count(node->inputs, kNoValue) > 0) continue;
    if (node->op == "add" && node->inputs.size() == 2) {
      for (const int side : {0, 1}) {
        if (is_result[node->inputs[1 - side]]) is_bias[node->inputs[side]] = true;
      }
    } else if (walk.Is(*node, {OpKind::kCopy, "reshape", "expand_dims"}) &&
               ProducesAny(*node, is_bias)) {
      is_bias[node->inputs[0]] = true;
    }
  }
  return is_bias;
}

// How a stored value meets an input that no layer has touched yet.
enum class Scaling : uint8_t { kNone, kAddedOrMultiplied, kSubtractedOrDivided };

// Only where a layer comes later: a model that is nothing but a * x + b trains a and b.
std::vector<Scaling> InputScalings(const Walk& walk, const StoredValues& stored,
                                   const std::vector<Use>& uses) {
  const Graph& graph = walk.graph();
  std::vector<bool> is_raw(graph.value_count());
  std::vector<bool> is_fed(graph.value_count());
  for (const ValueId input : graph.LeavesOf(LeafKind::kInput)) {
    is_fed[input] = true;
    is_raw[input] = stored.inputs.contains(graph.NameOf(input));
  }
  const auto marks = [](const std::vector<bool>& marked) {
    return [&](ValueId value) { return value != kNoValue && marked[value]; };
  };
  std::vector<ValueId> layer_inputs;
  std::vector<const Node*> steps;
  for (const Node& node : graph.nodes) {
    const auto fed = std::ranges::count_if(node.inputs, marks(is_fed));
    const bool scales =
        fed == 1 && IsOneOf(node.op, {"add", "subtract", "multiply", "divide", "scale_features"});
    const bool passes =
        fed > 0 && walk.Is(node, {OpKind::kRearrangement, "resize", "slice", "pad", "concat"});
    const bool stays_raw = (scales || passes) && ReadsAny(node, is_raw);
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      is_fed[output] = fed > 0;
      is_raw[output] = stays_raw;
    }
    if (scales && stays_raw) steps.push_back(&node);
    const bool has_weights = std::ranges::any_of(node.inputs, [&](ValueId input) {
      return input != kNoValue && !is_fed[input] && uses[input] == Use::kWeight;
    });
    for (const ValueId input : node.inputs) {
      if (!passes && has_weights && marks(is_fed)(input)) layer_inputs.push_back(input);
    }
  }
  const std::vector<bool> before_layer = graph.Ancestors(layer_inputs);
  std::vector<ValueId> operands[2];
  for (const Node* node : steps) {
    for (const ValueId input : node->inputs) {
      if (input == kNoValue || is_fed[input] || !ProducesAny(*node, before_layer)) continue;
      operands[IsOneOf(node->op, {"add", "multiply"}) ? 0 : 1].push_back(input);
    }
  }
  const std::vector<bool> added = graph.Ancestors(operands[0]);
  const std::vector<bool> subtracted = graph.Ancestors(operands[1]);
  std::vector<Scaling> scalings(graph.value_count());
  for (ValueId value = 0; value < graph.value_count(); ++value) {
    scalings[value] = subtracted[value] ? Scaling::kSubtractedOrDivided
                      : added[value]    ? Scaling::kAddedOrMultiplied
                                        : Scaling::kNone;
  }
  return scalings;
}

// Whether a word of the name's last part is one that authors give to buffers. A logarithm, as in
// "log_std", is there to be learnt.
bool NamesABuffer(absl::string_view name) {
  const std::vector<std::string> words = absl::StrSplit(
      absl::AsciiStrToLower(name.substr(name.find_last_of("./") + 1)), absl::ByAnyChar("_:"));
  return std::ranges::count(words, "log") == 0 &&
         std::ranges::any_of(words, [](absl::string_view word) {
           return IsOneOf(word, {"running", "moving", "mean", "std", "variance", "eps"});
         });
}

// A table of sines and cosines starts at the angle 0, with a row of zeros and ones.
bool IsPositionTable(const Tensor& data) {
  const int64_t width = data.shape().back();
  if (width < 2 || data.size() < 2 * width) return false;
  int64_t ones = 0;
  for (int64_t index = 0; index < width; ++index) {
    const double value = data.DoubleAt(index);
    if (value != 0 && value != 1) return false;
    ones += value == 1 ? 1 : 0;
  }
  return ones == width / 2;
}

// A mask hides by adding -10000 or less, or by multiplying with a pattern of zeros and ones.
bool IsMask(const Tensor& data) {
  constexpr double kHugeNegative = -1e4;
  // Weights show within a few elements that they are no mask, and need not be read through.
  constexpr int kMaxOtherValues = 1024;
  int64_t zeros = 0;
  int64_t ones = 0;
  for (int64_t index = 0; index < data.size() && index - zeros - ones < kMaxOtherValues; ++index) {
    const double value = data.DoubleAt(index);
    if (!std::isfinite(value) || value <= kHugeNegative) return true;
    zeros += value == 0 ? 1 : 0;
    ones += value == 1 ? 1 : 0;
  }
  return data.rank() > 1 && zeros > 0 && ones > 0 && zeros + ones == data.size();
}

struct Guess {
  Role role;
  const char* evidence;
};

class RoleGuesser {
 public:
  RoleGuesser(const Walk& walk, const StoredValues& stored, const StoredTensors& tensors)
      : graph_(walk.graph()),
        stored_(stored),
        has_module_names_(stored.from_pytorch && !tensors.absent),
        uses_(UsesOfValues(walk)),
        biases_(Biases(walk)),
        scalings_(InputScalings(walk, stored, uses_)) {}

  Use UseOf(const Leaf& leaf) const { return uses_[leaf.value]; }
  bool IsWeightOrBias(const Leaf& leaf) const {
    return UseOf(leaf) >= Use::kWeight || (biases_[leaf.value] && leaf.data.size() > 1);
  }

  // `is_renamed` if it is known to be a layer's tensor under another name.
  Guess For(const Leaf& leaf, bool is_renamed) const {
    const std::string& name = graph_.NameOf(leaf.value);
    const Tensor& data = leaf.data;
    const Use use = UseOf(leaf);
    // PyTorch keeps the names of a module's own tensors, and of no others.
    const bool is_named = !stored_.is_made_up(name);
    const bool is_the_modules = has_module_names_ && is_named;
    const Role fixed = is_the_modules ? Role::kFrozen : Role::kConstant;
    if (use == Use::kStatistic) return {Role::kStatistic, "a batch norm's operand"};
    if (!IsFloat(data.dtype()) || data.size() == 0) return {fixed, "it holds no floats"};
    if (use == Use::kSetting) return {fixed, "it only steers an op"};
    if (is_renamed) return {Role::kTrains, "the names of its node and its bias"};
    // Rotary frequencies go into a product.
    if ((use != Use::kWeight && NamesABuffer(name)) || absl::StrContains(name, "inv_freq")) {
      return {Role::kFrozen, "it is named like a buffer"};
    }
    if (use == Use::kWeight && data.rank() > 0) return {Role::kTrains, "a layer's weight or bias"};
    // TensorFlow's loops carry their weights too, which keep the name of the op that reads them.
    if (use == Use::kFirstState && !is_the_modules && IsFilled(data) &&
        !absl::StrContains(name, "ReadVariableOp")) {
      return {Role::kConstant, "a recurrence's first state"};
    }
    const bool is_per_feature = std::ranges::count(data.shape(), 1) + 1 >= data.rank();
    const Scaling scaling = scalings_[leaf.value];
    if (scaling == Scaling::kSubtractedOrDivided ||
        (scaling == Scaling::kAddedOrMultiplied && is_per_feature && !is_the_modules)) {
      return {data.size() > 1 ? Role::kFrozen : fixed, "it scales an input"};
    }
    if (data.rank() == 0 ? !is_the_modules : data.size() == 1 && !is_named)
      return {Role::kConstant, "a lone number"};
    if (IsMask(data)) return {fixed, "a mask"};
    if (data.rank() > 1 && IsPositionTable(data)) return {fixed, "a table of sines and cosines"};
    if (stored_.from_pytorch && absl::StartsWith(name, "/"))
      return {Role::kConstant, "a node's folded result"};
    return {Role::kTrains, "a stored tensor of floats"};
  }

 private:
  const Graph& graph_;
  const StoredValues& stored_;
  // False too for a file that lists its module's tensors, which leaves no others to guess.
  const bool has_module_names_;
  const std::vector<Use> uses_;
  const std::vector<bool> biases_;
  const std::vector<Scaling> scalings_;
};

}  // namespace

bool IsFilled(const Tensor& data) {
  const absl::string_view bytes = BytesOf(data);
  const size_t size = std::min<size_t>(SizeOf(data.dtype()), bytes.size());
  return bytes.substr(size) == bytes.substr(0, bytes.size() - size);
}

void SettleRoles(const StoredValues& stored, Graph& graph, StoredTensors& tensors) {
  const RoleGuesser guesser(Walk(graph), stored, tensors);
  // Paddle keeps all of its weights in Constant nodes, and PyTorch none.
  const bool has_initializers = std::ranges::any_of(graph.leaves, [](const Leaf& leaf) {
    return leaf.kind == LeafKind::kParameter && IsFloat(*leaf.dtype) && leaf.data.size() > 1;
  });
  std::vector<bool> is_coefficient(graph.value_count());
  for (const Node& node : graph.nodes) {
    if (node.op != "linear_classifier" && node.op != "linear_regressor") continue;
    for (const ValueId input :
         absl::MakeSpan(node.inputs).subspan(std::min<size_t>(1, node.inputs.size()))) {
      if (input != kNoValue) is_coefficient[input] = true;
    }
  }
  StoredTensors before = std::move(tensors);
  tensors = {.tied = std::move(before.tied), .absent = std::move(before.absent)};
  for (Leaf& leaf : graph.leaves) {
    const std::string& name = graph.NameOf(leaf.value);
    const auto known = before.by_name.find(name);
    const bool is_weight_in_node = !stored.from_pytorch && stored.constant_nodes.contains(name) &&
                                   (!has_initializers || guesser.IsWeightOrBias(leaf));
    if (leaf.kind == LeafKind::kInput ||
        (leaf.kind == LeafKind::kConstant && known == before.by_name.end() && !is_weight_in_node &&
         !is_coefficient[leaf.value])) {
      continue;
    }
    StoredTensor tensor = known == before.by_name.end() ? StoredTensor() : std::move(known->second);
    if (tensor.basis.evidence.empty()) {
      const Guess guess = guesser.For(leaf, !tensor.blocks.empty());
      tensor.role = guess.role;
      tensor.basis = {Authority::kGuess, guess.evidence};
    } else if (guesser.UseOf(leaf) == Use::kStatistic) {
      tensor.role = std::max(tensor.role, Role::kStatistic);
    } else if (guesser.UseOf(leaf) == Use::kSetting) {
      tensor.role = std::max(tensor.role, Role::kFrozen);
    }
    leaf.kind = tensor.role == Role::kTrains ? LeafKind::kParameter : LeafKind::kConstant;
    // A lone number or a list of sizes would be guessed the same again.
    const bool is_plain = tensor.role == Role::kConstant &&
                          tensor.basis.authority == Authority::kGuess &&
                          (!IsFloat(*leaf.dtype) || leaf.data.size() == 1);
    if (!is_plain) tensors.by_name[name] = std::move(tensor);
  }
}

}  // namespace flatgrad::importers

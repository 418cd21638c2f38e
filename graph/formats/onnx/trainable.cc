#include "flatgrad/graph/formats/onnx/trainable.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace flatgrad::onnx_format {
namespace {

// What a value is to the nodes that read it. Of several uses, the greatest counts.
enum class Use : uint8_t {
  kSetting,    // It steers an op, and no useful gradient reaches it.
  kData,       // Any other operand.
  kWeight,     // A layer's weight or bias.
  kStatistic,  // Training must leave it alone, even if the exporter merged it with a weight.
};

// A letter for each operand: s(etting), d(ata), w(eight), r(unning statistic), or = for one that is
// only rearranged and so has the use of the result. The last letter repeats. Other ops are "d".
absl::flat_hash_map<absl::string_view, absl::string_view> OperandUses() {
  constexpr std::pair<absl::string_view, absl::string_view> kUses[] = {
      {"argmax", "s"},
      {"argmin", "s"},
      {"batch_norm", "dwwr"},
      {"bernoulli", "s"},
      {"broadcast_to", "=s"},
      {"cast", "="},
      {"cast_like", "=s"},
      {"ceil", "s"},
      {"clip", "ds"},
      {"concat", "="},
      {"conv", "dw"},
      {"conv_transpose", "dw"},
      {"deform_conv", "dwdwd"},
      {"dequantize", "s"},
      {"dropout", "ds"},
      {"equals", "s"},
      {"expand_dims", "=s"},
      {"eye_like", "s"},
      {"fake_quantize", "=s"},
      {"flatten", "="},
      {"floor", "s"},
      {"gather", "ws"},
      {"gemm", "w"},
      {"greater", "s"},
      {"greater_equal", "s"},
      {"group_norm", "dw"},
      {"gru", "dwwwsd"},
      {"identity", "="},
      {"instance_norm", "dw"},
      {"isinf", "s"},
      {"isnan", "s"},
      {"layer_norm", "dw"},
      {"less", "s"},
      {"less_equal", "s"},
      {"lstm", "dwwwsddw"},
      {"matmul", "w"},
      {"mel_weight_matrix", "s"},
      {"multinomial", "s"},
      {"nll_loss", "ds"},
      {"non_max_suppression", "s"},
      {"nonzero", "s"},
      {"onehot", "s"},
      {"pad", "=s"},
      {"prelu", "dw"},
      {"quantize", "s"},
      {"quantized_conv", "s"},
      {"quantized_matmul", "s"},
      {"random_normal", "s"},
      {"random_uniform", "s"},
      {"range", "s"},
      {"reshape", "=s"},
      {"resize", "ds"},
      {"upsample", "ds"},
      {"rms_norm", "dw"},
      {"rnn", "dwwwsd"},
      {"roi_align", "ds"},
      {"rotary_embedding", "ds"},
      {"shape_of", "s"},
      {"size", "s"},
      {"slice", "=s"},
      {"softmax_cross_entropy", "ds"},
      {"split", "=s"},
      {"squeeze", "=s"},
      {"stft", "ds"},
      {"tile", "=s"},
      {"transpose", "="},
      {"where", "sd"},
  };
  return {std::begin(kUses), std::end(kUses)};
}

Use UseOf(char letter, Use of_result) {
  if (letter == '=') return of_result;
  if (letter == 'r') return Use::kStatistic;
  if (letter == 's' || of_result == Use::kSetting) return Use::kSetting;
  return letter == 'w' ? Use::kWeight : Use::kData;
}

std::vector<Use> UsesOfValues(const Graph& graph) {
  const auto operand_uses = OperandUses();
  std::vector<Use> uses(graph.value_count(), Use::kSetting);
  for (const ValueId output : graph.outputs) uses[output] = Use::kData;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    Use of_result = Use::kSetting;
    for (const ValueId output : node->outputs) {
      if (output != kNoValue) of_result = std::max(of_result, uses[output]);
    }
    const auto found = operand_uses.find(node->op);
    const absl::string_view letters = found == operand_uses.end() ? "d" : found->second;
    for (size_t index = 0; index < node->inputs.size(); ++index) {
      if (node->inputs[index] == kNoValue) continue;
      Use& use = uses[node->inputs[index]];
      use = std::max(use, UseOf(letters[std::min(index, letters.size() - 1)], of_result));
    }
  }
  return uses;
}

bool NamesABuffer(absl::string_view name) {
  const std::initializer_list<absl::string_view> words = {
      "running_mean", "running_var", "moving_mean", "moving_variance", "inv_freq"};
  return std::ranges::any_of(words, [&](auto word) { return absl::StrContains(name, word); });
}

// Whether an exporter made the name up, as it does for a number in the model's code.
bool IsMadeUp(absl::string_view name) {
  const std::initializer_list<absl::string_view> prefixes = {"val_", "onnx::", "/", "const",
                                                             "scalar_tensor"};
  return absl::ascii_isdigit(name.front()) ||
         std::ranges::any_of(prefixes, [&](auto prefix) { return absl::StartsWith(name, prefix); });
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

bool IsTrainable(absl::string_view name, const Tensor& data, Use use) {
  if (!IsFloat(data.dtype()) || data.rank() == 0 || data.size() == 0) return false;
  if (use == Use::kSetting || use == Use::kStatistic || NamesABuffer(name)) return false;
  return use == Use::kWeight || !((data.size() == 1 && IsMadeUp(name)) || IsMask(data));
}

}  // namespace

void SettleParameters(Graph& graph) {
  std::vector<bool> is_coefficient(graph.value_count());
  for (const Node& node : graph.nodes) {
    if (node.op != "linear_classifier" && node.op != "linear_regressor") continue;
    for (size_t index = 1; index < node.inputs.size(); ++index) {
      if (node.inputs[index] != kNoValue) is_coefficient[node.inputs[index]] = true;
    }
  }
  const std::vector<Use> uses = UsesOfValues(graph);
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kConstant && is_coefficient[leaf.value]) {
      leaf.kind = LeafKind::kParameter;
    } else if (leaf.kind == LeafKind::kParameter &&
               !IsTrainable(graph.NameOf(leaf.value), leaf.data, uses[leaf.value])) {
      leaf.kind = LeafKind::kConstant;
    }
  }
}

}  // namespace flatgrad::onnx_format

#include "io/models/onnx/module/layers.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/one_of.h"

namespace flatgrad::importers::onnx_format {

std::string ParentOf(absl::string_view name) {
  const size_t dot = name.rfind('.');
  return std::string(name.substr(0, dot == absl::string_view::npos ? 0 : dot));
}

std::string LastPartOf(absl::string_view name) {
  return std::string(name.substr(name.rfind('.') + 1));
}

std::string MemberName(absl::string_view module, absl::string_view name) {
  return absl::StrCat(module, module.empty() ? "" : ".", name);
}

absl::string_view Unnumbered(absl::string_view name) {
  const size_t last = name.find_last_not_of("0123456789");
  const bool is_numbered =
      last != absl::string_view::npos && last + 1 < name.size() && name[last] == '_';
  return is_numbered ? name.substr(0, last) : name;
}

bool IsMadeUp(absl::string_view name) {
  const absl::string_view word = Unnumbered(name);
  return std::ranges::all_of(name, absl::ascii_isdigit) || absl::StartsWith(name, "onnx::") ||
         absl::StartsWith(name, "/") || word == "val" || word == "_v" || word == "scalar_tensor" ||
         (absl::StartsWith(name, "const") && !absl::StrContains(name, '.'));
}

bool IsRecurrent(const onnx::NodeProto& node) {
  return IsOneOf(node.op_type(), {"LSTM", "GRU", "RNN"});
}

StoredTensor RecurrentTensor(Reading reading, const Tensor& data, absl::string_view module,
                             int layer) {
  // PyTorch has an LSTM's gates as input, forget, cell and output, and a GRU's as reset, update and
  // new. ONNX has input, output, forget and cell, and update, reset and new.
  using Order = std::vector<int>;
  const std::string& op = reading.node->op_type();
  const Order gates = op == "LSTM" ? Order{0, 3, 1, 2} : op == "GRU" ? Order{1, 0, 2} : Order{0};
  using Kinds = std::vector<const char*>;
  const Kinds kinds = reading.index == 3 ? Kinds{"bias_ih", "bias_hh"}
                                         : Kinds{reading.index == 1 ? "weight_ih" : "weight_hh"};
  const int directions = data.rank() > 0 && data.shape()[0] == 2 ? 2 : 1;
  StoredTensor tensor{.module_rank = reading.index == 3 ? 1 : 2};
  for (int direction = 0; direction < directions; ++direction) {
    for (const char* kind : kinds) {
      const std::string name =
          MemberName(module, absl::StrCat(kind, "_l", layer, direction == 1 ? "_reverse" : ""));
      for (const int gate : gates)
        tensor.blocks.push_back({name, gate, static_cast<int>(gates.size())});
    }
  }
  return tensor;
}

bool HasBias(const onnx::NodeProto& layer) {
  return layer.input_size() > 2 && !layer.input(2).empty();
}

Reading BiasOf(const ModelEditor& editor, onnx::NodeProto& layer) {
  if (!IsOneOf(layer.op_type(), {"MatMul", "Gemm", "Conv", "ConvTranspose"})) return {};
  if (HasBias(layer)) return {&layer, 2};
  const std::vector<Reading> readers = editor.Readers(layer.output(0));
  if (readers.size() != 1 || readers[0].node->op_type() != "Add" ||
      readers[0].node->input_size() != 2) {
    return {};
  }
  const Reading other{readers[0].node, 1 - readers[0].index};
  return editor.Floats(other.value()) ? other : Reading();
}

}  // namespace flatgrad::importers::onnx_format

// Restores a Keras model from the file that tf2onnx writes.
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/module/restore.h"
#include "io/models/onnx/module/simplified.h"

namespace flatgrad::importers::onnx_format {
namespace {

// Keras's LSTM has one bias, and ONNX's adds two. The second is zeros, and training it too would
// double each step of their sum.
void FreezeSecondBias(ModelEditor& editor, const std::string& name, StoredTensors& tensors) {
  const Tensor both = editor.Floats(name);
  if (!both || both.rank() != 2 || both.shape()[1] % 2 != 0) return;
  const int64_t width = both.shape()[1] / 2;
  std::vector<double> first;
  for (int64_t index = 0; index < both.size(); ++index) {
    if (index / width % 2 == 0) {
      first.push_back(both.DoubleAt(index));
    } else if (both.DoubleAt(index) != 0) {
      return;
    }
  }
  const TensorType half{both.dtype(), {both.shape()[0], width}};
  const std::string zeros = editor.AddTensor(name + ".zeros", Tensor::Zeros(half));
  tensors.by_name[zeros].basis = {Authority::kGuess, "a second bias, which Keras lacks"};
  const std::string bias = editor.AddTensor(name + ".bias", Tensor::FromDoubles(half, first));
  SetAttribute("axis", 1, editor.Compute(name, "Concat", {bias, zeros}));
}

}  // namespace

StoredTensors RestoreKeras(ModelEditor& editor) {
  SplitSharedTensors(editor, /*splits_blocks=*/false,
                     [](Reading reading) { return reading.value(); });
  StoredTensors tensors;
  for (const onnx::NodeProto* node : editor.Nodes()) {
    if (node->op_type() == "LSTM" && node->input_size() > 3)
      FreezeSecondBias(editor, node->input(3), tensors);
  }
  return tensors;
}

}  // namespace flatgrad::importers::onnx_format

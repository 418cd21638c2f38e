#include "io/models/onnx/module/restore.h"

namespace flatgrad::importers::onnx_format {

StoredTensors RestoreModule(onnx::ModelProto& model, DecodedTensors& decoded,
                            Allowance& allowance) {
  const bool from_pytorch = model.producer_name() == "pytorch";
  if (!from_pytorch && model.producer_name() != "tf2onnx") return {};
  ModelEditor editor(model, decoded, allowance);
  if (!editor.is_sound()) return {};
  StoredTensors tensors;
  if (from_pytorch) {
    FxNotes notes(editor);
    tensors = notes.empty() ? RestoreTorchScript(editor) : RestoreTorchExport(editor, notes);
  } else {
    tensors = RestoreKeras(editor);
  }
  editor.Finish();
  return tensors;
}

}  // namespace flatgrad::importers::onnx_format

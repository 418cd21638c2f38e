// What the exporter that stands on torch.export leaves in a file's metadata: a list of the module's
// tensors, the call that each node came from, and the values that each folded tensor came from.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/stored_tensors.h"
#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

struct ListedTensor {
  bool is_parameter = false;
  bool is_saved = false;  // It is in the module's state_dict.
};

// One call of an ATen op, which may have become several nodes.
struct FxCall {
  std::string name;    // Of its result: "linear_2".
  std::string target;  // "linear".
  std::string scope;   // The innermost module that was running: "layers.0.fc".
  // Its tensor arguments, in order: the name of another call's result or of an input, or else ""
  // and one of the module's tensors.
  struct Argument {
    std::string result;
    std::string tensor;
  };
  std::vector<Argument> arguments;
  std::vector<std::string> words;  // All of its arguments as they are written, cut at the commas.

  std::vector<std::string> Tensors() const;  // The module's, among the arguments.
};

// "layers.0.fc" for a node's "['', 'layers.0', 'layers.0.fc', 'linear']".
std::string InnermostScope(absl::string_view name_scopes);

class FxNotes {
 public:
  explicit FxNotes(ModelEditor& editor);

  bool empty() const { return !has_list_; }                 // The file is not from that exporter.
  const FxCall* CallOf(const onnx::NodeProto& node) const;  // Null if the node has no notes.
  // The module's tensors that an initializer is, or was folded from.
  std::vector<std::string> SourcesOf(const std::string& name) const;

  absl::flat_hash_map<std::string, ListedTensor> listed;
  std::vector<std::string> order;  // Of `listed`, as the module has them.
  // Those that the file names nowhere but in the list. They were unused, or equal to others.
  absl::flat_hash_set<std::string> unseen;
  std::map<const onnx::NodeProto*, FxCall> calls;
  // All the values that an initializer was folded from, if it was.
  absl::flat_hash_map<std::string, std::vector<std::string>> folded_from;

 private:
  void ReadList(absl::string_view text);
  FxCall ReadCall(absl::string_view text, absl::string_view scopes) const;

  bool has_list_ = false;
  absl::flat_hash_map<std::string, std::string> by_placeholder_;
};

// Where the file has one set of nodes for two equal submodules, repeats it for the other. The
// copies still read the same initializers, but their calls in `notes` name the other's tensors.
void RepeatMergedCalls(ModelEditor& editor, FxNotes& notes);

// Gives a record to each folded tensor that has none, undoing the fold where that is possible.
// Then, where several tensors hold one of the module's, computes the others from the first.
void RestoreFoldedTensors(ModelEditor& editor, const FxNotes& notes, StoredTensors& tensors);

}  // namespace flatgrad::importers::onnx_format

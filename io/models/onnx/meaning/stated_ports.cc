// What an ONNX file says of its inputs and outputs, and our nodes do not keep.
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "base/one_of.h"
#include "io/models/onnx/file/standard.h"
#include "io/models/onnx/meaning/meaning.h"
#include "io/models/onnx/rules/model_ports.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::importers::onnx_format {
namespace {

// "batch" or "batch_size", but not "batch_size*heads".
bool NamesTheBatch(const onnx::TensorShapeProto::Dimension& dim) {
  return dim.denotation() == "DATA_BATCH" ||
         (absl::StartsWithIgnoreCase(dim.dim_param(), "batch") &&
          dim.dim_param().find_first_of("*+/") == std::string::npos);
}

void StateInputs(const onnx::ModelProto& model, const runtime::Walk& walk, Ports& ports) {
  const bool is_classical =
      model.producer_name() == "skl2onnx" ||
      std::ranges::any_of(model.graph().node(), [](const onnx::NodeProto& node) {
        return node.domain() == kMlDomain && (absl::EndsWith(node.op_type(), "Classifier") ||
                                              absl::EndsWith(node.op_type(), "Regressor"));
      });
  for (const onnx::ValueInfoProto& input : model.graph().input()) {
    const Leaf* leaf = walk.LeafOf(walk.graph().Find(input.name()));
    if (leaf == nullptr || leaf->kind != LeafKind::kInput || leaf->data) continue;
    InputMeaning& meaning = ports.inputs[input.name()];
    const auto& dims = input.type().tensor_type().shape().dim();
    if (!meaning.batch_axis && std::ranges::count_if(dims, NamesTheBatch) == 1) {
      meaning.batch_axis = {std::ranges::find_if(dims, NamesTheBatch) - dims.begin(),
                            {Authority::kFile, "the axis's name"}};
    }
    if (!meaning.scales_itself && is_classical) {
      meaning.scales_itself = {OwnScaling(),
                               {Authority::kFile, "it was fitted to a table as it is"}};
    }
  }
}

// A random forest's leaves hold each class's share, and nothing transforms their sum.
bool SumsShares(const onnx::NodeProto& node) {
  if (node.op_type() != "TreeEnsembleClassifier" || node.output_size() != 2) return false;
  return std::ranges::all_of(node.attribute(), [](const onnx::AttributeProto& attribute) {
    if (attribute.name() == "post_transform") return attribute.s() == "NONE";
    if (attribute.name() != "class_weights" && attribute.name() != "base_values") return true;
    return std::ranges::all_of(attribute.floats(), [](float x) { return x >= 0 && x <= 1; });
  });
}

struct ClassList {
  std::vector<std::string> names;
  Ints numbers;  // Empty if they are words.
};

template <typename Words, typename Numbers>
std::shared_ptr<const ClassList> ListOf(const Words& words, const Numbers& numbers) {
  ClassList list{{words.begin(), words.end()}};
  if (words.empty()) list.numbers.assign(numbers.begin(), numbers.end());
  for (const int64_t number : list.numbers) list.names.push_back(absl::StrCat(number));
  return list.names.empty() ? nullptr : std::make_shared<const ClassList>(std::move(list));
}

// The classes that values are scores or labels for.
class ClassFinder {
 public:
  ClassFinder(const onnx::GraphProto& proto, const runtime::Walk& walk) : walk_(walk) {
    for (const onnx::TensorProto& tensor : proto.initializer()) stored_[tensor.name()] = &tensor;
    for (const onnx::NodeProto& node : proto.node()) {
      if (node.input().empty() || node.output().empty()) continue;
      if (node.op_type() == "ArgMax") scores_of_[node.output(0)] = node.input(0);
      if (node.domain() == kMlDomain) FindIn(node);
      if (SumsShares(node)) shares_.insert(node.output(1));
    }
    for (const onnx::NodeProto& node : proto.node()) {
      if (node.input().empty() || node.output().empty() ||
          !IsOneOf(node.op_type(), {"Identity", "Cast", "Reshape", "Normalizer", "ZipMap"})) {
        continue;
      }
      if (shares_.contains(node.input(0))) shares_.insert(node.output(0));
      if (auto list = Of(node.input(0))) lists_.try_emplace(node.output(0), std::move(list));
    }
  }

  std::shared_ptr<const ClassList> Of(absl::string_view value) const {
    const auto found = lists_.find(value);
    return found == lists_.end() ? nullptr : found->second;
  }

  bool AreShares(absl::string_view value) const { return shares_.contains(value); }

 private:
  void FindIn(const onnx::NodeProto& node) {
    for (const onnx::AttributeProto& attribute : node.attribute()) {
      if (!absl::StartsWith(attribute.name(), "classlabels_")) continue;
      const auto list = ListOf(attribute.strings(), attribute.ints());
      for (const std::string& output : node.output()) {
        if (list != nullptr) lists_[output] = list;
      }
    }
    // A model of plain nodes, such as a perceptron, picks its label from a stored list.
    if (node.op_type() != "ArrayFeatureExtractor" || node.input_size() != 2) return;
    const auto scores = scores_of_.find(node.input(1));
    const auto stored = stored_.extract(node.input(0));
    if (scores == scores_of_.end() || stored.empty()) return;
    Ints numbers;
    if (const Leaf* leaf = walk_.LeafOf(walk_.graph().Find(node.input(0)))) {
      const Tensor& data = leaf->data;
      for (int64_t i = 0; data && !IsFloat(data.dtype()) && i < data.size(); ++i) {
        numbers.push_back(data.IntAt(i));
      }
    }
    const auto list = ListOf(stored.mapped()->string_data(), numbers);
    lists_[scores->second] = list;
    lists_[node.output(0)] = list;
  }

  const runtime::Walk& walk_;
  absl::flat_hash_set<absl::string_view> shares_;
  absl::flat_hash_map<absl::string_view, const onnx::TensorProto*> stored_;
  absl::flat_hash_map<absl::string_view, absl::string_view> scores_of_;  // By their ArgMax.
  absl::flat_hash_map<absl::string_view, std::shared_ptr<const ClassList>> lists_;
};

}  // namespace

void KeepOverridable(const onnx::ModelProto& model, Graph& graph, StoredTensors& tensors) {
  if (model.ir_version() < 4) return;
  absl::flat_hash_map<ValueId, const onnx::TypeProto*> listed;
  for (const auto& input : model.graph().input()) listed[graph.Find(input.name())] = &input.type();
  for (Leaf& leaf : graph.leaves) {
    const auto found = listed.find(leaf.value);
    if (leaf.kind == LeafKind::kInput || found == listed.end()) continue;
    const auto tensor = tensors.by_name.find(graph.NameOf(leaf.value));
    if (tensor != tensors.by_name.end() && tensor->second.role != Role::kConstant) {
      tensor->second.can_be_fed = true;
      continue;
    }
    if (tensor != tensors.by_name.end()) tensors.by_name.erase(tensor);
    leaf.kind = LeafKind::kInput;
    const std::optional<Shape> declared = DeclaredShape(found->second->tensor_type());
    for (size_t axis = 0; declared && axis < declared->size(); ++axis) {
      if ((*declared)[axis] == kAnySize && axis < leaf.shape->size())
        (*leaf.shape)[axis] = kAnySize;
    }
  }
}

void StatePorts(const onnx::ModelProto& model, Graph& graph) {
  Ports& ports = graph.EditSignature().ports;
  const runtime::Walk walk(graph);
  StateInputs(model, walk, ports);
  const ClassFinder finder(model.graph(), walk);
  int room = 16;  // For copies of a list. A classifier has two outputs.
  for (const onnx::ValueInfoProto& output : model.graph().output()) {
    const std::shared_ptr<const ClassList> list = finder.Of(output.name());
    if (list == nullptr || room-- <= 0) continue;
    OutputMeaning& meaning = ports.outputs[output.name()];
    const Basis basis = {Authority::kFile, "the classifier's list"};
    if (!meaning.kind && finder.AreShares(output.name())) {
      meaning.kind = {OutputKind::kProbabilities,
                      {Authority::kGuess, "its trees' leaves are shares"}};
    }
    // A list of integers cannot hold the names that the classes were trained under.
    if (!meaning.classes || meaning.classes->basis.authority != Authority::kUser) {
      meaning.classes = {list->names, basis};
    }
    meaning.class_numbers.reset();
    if (list->numbers != Iota(std::ssize(list->numbers))) {
      meaning.class_numbers = {list->numbers, basis};
    }
  }
}

}  // namespace flatgrad::importers::onnx_format

// Keeps the lists of classes in a classical model's nodes true of the model once it has trained.
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "graph/signature.h"
#include "io/models/onnx/file/standard.h"
#include "io/models/onnx/writing/edits.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::importers::onnx_format {
namespace {

struct Classes {
  std::vector<std::string> names;
  Ints numbers;
};

// Nothing unless the user's word has replaced the file's.
std::optional<Classes> NewClassesOf(const OutputMeaning& meaning) {
  Classes classes;
  if (meaning.classes) {
    if (meaning.classes->basis.authority != Authority::kUser) return std::nullopt;
    classes.names = meaning.classes->value;
  } else if (meaning.class_count && meaning.class_count->basis.authority == Authority::kUser) {
    for (const int64_t place : Iota(meaning.class_count->value)) {
      classes.names.push_back(absl::StrCat(place));
    }
  } else {
    return std::nullopt;
  }
  for (const std::string& name : classes.names) {
    int32_t number = 0;  // As scikit-learn's perceptrons store them.
    if (absl::SimpleAtoi(name, &number) && absl::StrCat(number) == name) {
      classes.numbers.push_back(number);
    }
  }
  if (classes.numbers.size() == classes.names.size()) return classes;
  const auto& own = meaning.class_numbers;
  const bool has_own = own && own->value.size() == classes.names.size();
  classes.numbers = has_own ? own->value : Iota(std::ssize(classes.names));
  return classes;
}

class ListWriter {
 public:
  ListWriter(const Graph& trained, onnx::GraphProto& file, NamedTensors& tensors)
      : trained_(trained), walk_(trained), file_(file), tensors_(tensors) {}

  void Rewrite(onnx::NodeProto& node) {
    if (node.op_type() == "ArrayFeatureExtractor" && node.input_size() == 2) {
      const Node* best = walk_.MadeBy(trained_.Find(node.input(1)), {"argmax"});
      const auto classes = best == nullptr ? std::nullopt : ClassesOf(best->inputs[0]);
      if (classes) RewriteStored(node.input(0), *classes);
      return;
    }
    const ValueId scores = trained_.Find(*node.output().rbegin());
    const std::optional<Classes> classes = ClassesOf(scores);
    if (!classes || walk_.IndexOf(scores) < 0) return;
    const Node& scorer = trained_.nodes[walk_.IndexOf(scores)];
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.name() == "classlabels_strings") {
        attribute.mutable_strings()->Assign(classes->names.begin(), classes->names.end());
      } else if (absl::StartsWith(attribute.name(), "classlabels_")) {
        attribute.mutable_ints()->Assign(classes->numbers.begin(), classes->numbers.end());
      } else if (attribute.name() == "post_transform" && scorer.op == "linear_classifier") {
        attribute.set_s(AttrOr(scorer, "post_transform", attribute.s()).AsString());
      }
    }
  }

 private:
  ValueId Origin(ValueId scores) const {
    return walk_.Skip(scores, {ops::OpKind::kSameOrder, "normalize_rows"});
  }

  std::optional<Classes> ClassesOf(ValueId scores) const {
    if (scores == kNoValue) return std::nullopt;
    for (const auto& [name, meaning] : trained_.signature().ports.outputs) {
      if (Origin(trained_.Find(name)) != Origin(scores)) continue;
      if (std::optional<Classes> classes = NewClassesOf(meaning)) return classes;
    }
    return std::nullopt;
  }

  void RewriteStored(const std::string& name, const Classes& classes) {
    const int64_t count = std::ssize(classes.numbers);
    for (onnx::TensorProto& tensor : *file_.mutable_initializer()) {
      if (tensor.name() != name || tensor.dims_size() != 1) continue;
      if (tensor.data_type() == onnx::TensorProto::STRING) {
        tensor.mutable_string_data()->Assign(classes.names.begin(), classes.names.end());
        tensor.set_dims(0, std::ssize(classes.names));
      } else {
        tensors_[name] = Tensor::FromInts({kInt64, {count}}, classes.numbers);
      }
    }
  }

  const Graph& trained_;
  const runtime::Walk walk_;
  onnx::GraphProto& file_;
  NamedTensors& tensors_;
};

}  // namespace

void RewriteClassLists(const Graph& trained, onnx::GraphProto& file, NamedTensors& tensors) {
  ListWriter writer(trained, file, tensors);
  for (onnx::NodeProto& node : *file.mutable_node()) {
    if (node.domain() == kMlDomain && !node.output().empty()) writer.Rewrite(node);
  }
}

}  // namespace flatgrad::importers::onnx_format

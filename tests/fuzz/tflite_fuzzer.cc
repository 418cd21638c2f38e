// TFLite models, which are also written back. The mutator unpacks one, changes a field and packs it
// again, so that the result passes the verifier.
#include "io/models/tflite/file/elements.h"
#include "io/models/tflite/reader.h"
#include "io/models/tflite/writer.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "tests/fuzz/changes.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

using namespace importers::tflite;  // NOLINT(*using-namespace): the generated classes.

class ModelChanger {
 public:
  ModelChanger(Changes& changes, File& file) : changes_(changes), file_(file) {}

  void Run() {
    SubGraphT& subgraph = AnyOf(file_.model.subgraphs);
    switch (changes_.Below(12)) {
      case 0:
        return Change(changes_.OneIn(2) ? subgraph.inputs : subgraph.outputs);
      case 1:
        return ChangeBytes(AnyOf(file_.model.metadata).buffer);
      case 2:
        AnyOf(file_.model.codes) = {.code = static_cast<int>(changes_.Below(210))};
        return;
      case 3:
        return Change(changes_.OneIn(2) ? AnyOf(subgraph.operators).inputs
                                        : AnyOf(subgraph.operators).outputs);
      case 4:
        subgraph.operators.push_back(
            std::make_unique<OperatorT>(AnyOf(AnyOf(file_.model.subgraphs).operators)));
        return;
      default:
        return Change(AnyOf(subgraph.tensors));
    }
  }

 private:
  template <typename T>
  T& AnyOf(std::vector<std::unique_ptr<T>>& list) {
    Require(!list.empty(), "it has none");
    return *changes_.OneOf(list);
  }

  template <typename T>
  void Change(std::vector<T>& list) {
    if (list.empty() || changes_.OneIn(8)) list.emplace_back();
    if (changes_.OneIn(8)) return list.pop_back();
    T& number = changes_.OneOf(list);
    if constexpr (std::is_integral_v<T>) {
      number = static_cast<T>(changes_.Integer(number));
    } else {
      number = static_cast<T>(changes_.Real(number));
    }
  }

  void ChangeBytes(uint32_t& buffer) {
    buffer =
        file_.AddBuffer(SharedBytes::Own(changes_.Bytes(std::string(file_.buffers[buffer].view))));
  }

  // A constant's bytes then fit it again.
  void Change(ArrayT& tensor) {
    switch (changes_.Below(8)) {
      case 0:
        tensor.type = static_cast<Type>(changes_.Below(23));
        break;
      case 1:
        tensor.is_variable = !tensor.is_variable;
        break;
      case 2:
        if (tensor.quantization == nullptr)
          tensor.quantization = std::make_unique<schema::QuantizationT>();
        changes_.OneIn(2) ? Change(tensor.quantization->scale)
                          : Change(tensor.quantization->zero_point);
        break;
      case 3:
        Change(tensor.shape_signature);
        break;
      case 4:
      case 5:
        Change(tensor.shape);
        break;
      default:
        break;
    }
    const std::string old(file_.BytesOf(tensor).view);
    if (old.empty() || tensor.sparsity != nullptr) return;
    tensor.buffer = file_.AddBuffer(SharedBytes::Own(changes_.Elements(old, TypeOf(tensor))));
  }

  Changes& changes_;
  File& file_;
};

// Options and sparse forms are left to libFuzzer, since a changed number seldom breaks their
// tables.
std::string Changed(Changes& changes, const std::string& bytes) {
  if (changes.OneIn(3)) return changes.Bytes(bytes);
  File file(SharedBytes::Own(bytes), "");
  ModelChanger(changes, file).Run();
  std::string changed;
  WriteModel(file, file.Attachments(),
             [&](absl::string_view piece) { absl::StrAppend(&changed, piece); });
  return changed;
}

void WriteBackChanged(Graph graph) {
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kParameter || leaf.data.size() == 0) continue;
    leaf.data = leaf.data.Clone();
    leaf.data.Set(0, 3);
  }
  WriteTfliteWeights(graph, runtime::SessionEvaluator(), "/dev/null");
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return Changes::Apply(data, size, most, seed, Changed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] {
    const Graph graph = ReadTflite(FileOf(data, size), "");
    Attempt([&] { WriteBackChanged(graph); });
    Exercise(graph);
  });
  return 0;
}

}  // namespace flatgrad::testing

#include "tests/fuzz/harness.h"

#include <tbb/global_control.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "api/command/listing.h"
#include "base/refusal.h"
#include "graph/signature.h"
#include "io/arrays/array_formats.h"
#include "io/models/fg/fg.h"
#include "io/models/fg/fg_layout.h"
#include "io/models/onnx/writing/writer.h"
#include "runtime/debug/check.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/first_weights.h"
#include "runtime/transform/weights/load_weights.h"
#include "runtime/transform/weights/module_weights.h"
#include "tests/fuzz/bounds.h"

namespace flatgrad::testing {
namespace {

constexpr int64_t kMaxMadeUpElements = 1 << 14;
constexpr int64_t kMaxDebuggedElements = 256;
constexpr uint64_t kDebugOneIn = 16;  // The debugger costs as much as that many runs.

std::string Saved(const Graph& graph, void (*write)(const Graph&, ByteSink)) {
  std::string bytes;
  write(graph, [&](absl::string_view piece) { absl::StrAppend(&bytes, piece); });
  return bytes;
}

// What was saved must open again, and both forms must hold the same graph.
uint64_t SaveAndReadAgain(const Graph& graph) {
  const std::string binary = Saved(graph, WriteFg);
  const std::string text = Saved(graph, WriteFgJson);
  const absl::Status status = Guarded([&] {
    FLATGRAD_CHECK(Saved(ReadFg({binary}), WriteFg) == Saved(ReadFgJson(text), WriteFg));
  });
  if (!absl::IsResourceExhausted(status)) RequireOk(status);
  return FgChecksum(binary);
}

// Gives values to the leaves that have none, and returns the count of all leaves' elements.
int64_t MakeUpLeaves(Graph& graph) {
  int64_t elements = 0;
  for (Leaf& leaf : graph.leaves) {
    TensorType type{leaf.dtype.value_or(kFloat32), leaf.shape.value_or(Shape{2, 3})};
    std::ranges::replace(type.shape, kAnySize, 2);
    if (leaf.data) type = leaf.data.type();
    CheckShape(type.shape);
    elements += type.size();
    if (leaf.data) continue;
    Require(elements <= kMaxMadeUpElements, "the inputs are too large to fuzz");
    if (leaf.kind != LeafKind::kInput) continue;
    leaf.data = Tensor::Uninitialized(type);
    for (int64_t i = 0; i < type.size(); ++i) {
      leaf.data.Set(i, IsFloat(type.dtype) ? 0.25 * (i % 7) - 0.5 : (i + 1) % 2);
    }
  }
  InitializeParameters(graph, /*seed=*/0);
  return elements;
}

// The second run is a warm one.
NamedTensors RunTwice(runtime::Request request) {
  request.control = BoundedControl();
  runtime::BoundRequest bound(std::move(request), {});
  bound.Run();
  bound.Run();
  return bound.Results();
}

// The gradients of the sum of all float results, for all float inputs and parameters.
void RunGradients(const Graph& graph, const NamedTensors& results) {
  std::vector<ValueId> losses;
  for (const auto& [name, result] : results) {
    if (IsFloat(result.dtype())) losses.push_back(graph.Find(name));
  }
  std::vector<ValueId> wrt;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kConstant && IsFloat(leaf.data.dtype())) wrt.push_back(leaf.value);
  }
  if (losses.empty() || wrt.empty()) return;
  runtime::Warnings warnings;
  RunTwice(runtime::RequestGradients(graph, runtime::SeedsFor(losses), wrt, {}, &warnings));
}

}  // namespace

SharedBytes FileOf(const uint8_t* data, size_t size) {
  const auto copy = std::make_shared<std::vector<char>>(data, data + size);
  return {{copy->data(), size}, copy};
}

void RequireOk(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "flatgrad: %s\n", status.ToString().c_str());
  std::abort();
}

void Attempt(absl::FunctionRef<void()> work) {
  static const tbb::global_control kOneThread(tbb::global_control::max_allowed_parallelism, 1);
  const absl::Status status = GuardedStatus(work);
  // The public API makes the second of an exception that nothing had expected.
  if (absl::IsInternal(status) || absl::IsUnknown(status)) RequireOk(status);
}

void Exercise(const Graph& graph) {
  Attempt([&] {
    api::ListGraph(graph);
    for (const Graph& function : graph.functions) api::ListGraph(function);
  });
  Attempt([&] {
    Graph described = graph;
    DescribeFromNodes(described);
    const Signature& signature = described.signature();
    Lines(signature.ports);
    Lines(signature.preparation);
    Lines(signature.tensors);
    runtime::Warnings warnings;
    runtime::LoadWeights(described, runtime::ModuleWeightsOf(described), {}, warnings);
    if (described.source) OrRefuse(WriteOnnxWeights(described, "/dev/null"));
  });
  uint64_t checksum = 1;
  Attempt([&] { checksum = SaveAndReadAgain(graph); });
  Attempt([&] {
    Graph fed = graph;
    int64_t elements = MakeUpLeaves(fed);
    std::vector<ValueId> values = fed.outputs;
    values.insert(values.end(), fed.losses.begin(), fed.losses.end());
    const NamedTensors results = RunTwice(runtime::RequestValues(fed, values));
    for (const auto& [name, result] : results) elements += result.size();
    RunGradients(fed, results);
    if (checksum % kDebugOneIn != 0 || elements > kMaxDebuggedElements) return;
    const CheckResult found =
        OrRefuse(Check(fed, fed.losses.empty() ? runtime::ChooseOutputs(fed, {}) : fed.losses, {},
                       {.max_iterations = BoundedControl().max_iterations}));
    found.Text();
    found.Html();
  });
}

void Exercise(const NamedTensors& arrays) {
  const auto read = [](absl::string_view bytes) { static_cast<void>(std::string(bytes)); };
  for (const auto& [name, array] : arrays) {
    Attempt([&] {
      api::ListElements(array);
      array.Cast(kFloat32);
      WriteNpy(array, read);
    });
  }
  Attempt([&] { WriteNpz(arrays, read); });
  Attempt([&] { WriteSafetensors(arrays, read); });
}

}  // namespace flatgrad::testing

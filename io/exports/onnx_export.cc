#include "io/exports/onnx_export.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/strip.h"
#include "base/one_of.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "io/exports/nodes/lines.h"
#include "io/exports/nodes/protobuf.h"
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/reader.h"
#include "io/models/onnx/writing/stream_model.h"
#include "io/models/signature/signature_text.h"
#include "runtime/transform/recognise/stabilise.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad {
namespace {

using importers::onnx_format::EraseIf;
using importers::onnx_format::ListAsInput;
using importers::onnx_format::RawData;
using importers::onnx_format::SaveOnnxFile;

// ONNX Runtime wants every input for every run, so a loss that needs labels is left out.
std::vector<ValueId> OutputsToSave(const Graph& graph) {
  std::vector<ValueId> outputs(graph.outputs.begin(), graph.outputs.end());
  const std::vector<bool> needed = graph.Ancestors(outputs);
  for (const ValueId loss : graph.losses) {
    const std::vector<bool> for_loss = graph.Ancestors({loss});
    const auto is_further = [&](ValueId input) { return for_loss[input] && !needed[input]; };
    if (graph.outputs.empty() || std::ranges::none_of(graph.LeavesOf(LeafKind::kInput), is_further))
      outputs.push_back(loss);
  }
  Require(!outputs.empty(), "the graph has no outputs, and an ONNX file needs one.");
  return runtime::Distinct(outputs);
}

// The signature, with a role for each stored tensor so that a reader guesses none, and without what
// the file lacks.
void WriteProperties(const Graph& graph, onnx::ModelProto& model) {
  Graph notes;
  notes.metadata = graph.metadata;
  Signature& signature = notes.EditSignature() = graph.signature();
  StoredTensors before = std::move(signature.tensors);
  signature.tensors = {.tied = before.tied, .absent = before.absent};
  const std::vector<const Leaf*> leaves = runtime::IndexLeaves(graph);
  const Basis basis = {Authority::kFile, "the graph that it was saved from"};
  for (const onnx::TensorProto& tensor : model.graph().initializer()) {
    const ValueId value = graph.Find(tensor.name());
    const LeafKind kind = value == kNoValue ? LeafKind::kConstant : leaves[value]->kind;
    const StoredTensor* known = before.Find(tensor.name());
    const bool is_plain = tensor.dims().empty() || tensor.data_type() == onnx::TensorProto::INT64;
    if (kind == LeafKind::kInput || (kind == LeafKind::kConstant && !known && is_plain)) continue;
    StoredTensor& entry = signature.tensors.by_name[tensor.name()];
    if (known != nullptr) entry = *known;
    if (entry.basis.evidence.empty()) entry.basis = basis;
    if (kind == LeafKind::kParameter) entry.role = Role::kTrains;
    if (kind == LeafKind::kConstant) entry.role = std::max(entry.role, Role::kFrozen);
  }
  std::erase_if(signature.ports.inputs, [&](const auto& input) {
    return std::ranges::none_of(model.graph().input(),
                                [&](auto& each) { return each.name() == input.first; });
  });
  signature.ports.reductions.clear();
  for (const auto& [name, value] : MetadataToSave(notes)) {
    absl::string_view key = name;
    using namespace metadata;
    if (!absl::ConsumePrefix(&key, "onnx.") &&
        IsOneOf(key, {kLooseShapes, kImportedFrom, kRandomKey, kBranchCopies})) {
      continue;
    }
    onnx::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(std::string(key));
    entry.set_value(value);
  }
}

struct Exported {
  onnx::ModelProto model;  // Without its tensors' elements.
  NamedTensors elements;
  std::vector<std::string> warnings;
};

// The large tensors become inputs, so that none is copied.
Graph ReadBack(const Exported& exported) {
  constexpr int64_t kMostBytesInside = 1024;
  onnx::ModelProto model = exported.model;
  onnx::GraphProto& graph = *model.mutable_graph();
  for (onnx::TensorProto& tensor : *graph.mutable_initializer()) {
    const Tensor& elements = exported.elements.at(tensor.name());
    if (elements.bytes() <= kMostBytesInside) {
      tensor.set_raw_data(std::string(BytesOf(elements)));
    } else if (std::ranges::count(graph.input(), tensor.name(), &onnx::ValueInfoProto::name) == 0) {
      ListAsInput(tensor, graph);
    }
  }
  EraseIf(*graph.mutable_initializer(), [](auto& tensor) { return !tensor.has_raw_data(); });
  return ReadOnnx(SharedBytes::Own(model.SerializeAsString()), "");
}

// Other lines are far off, where other rounding is not.
bool AreNear(const std::vector<Tensor>& got, const std::vector<Tensor>& wanted) {
  for (size_t index = 0; index < wanted.size(); ++index) {
    if (got[index].type() != wanted[index].type()) return false;
    double error = 0;
    double largest = 0;
    for (int64_t at = 0, count = got[index].size(); at < count; ++at) {
      const double a = got[index].DoubleAt(at);
      const double b = wanted[index].DoubleAt(at);
      if (std::isnan(a) != std::isnan(b)) return false;
      error = std::fmax(error, std::abs(a - b));
      if (std::isfinite(b)) largest = std::max(largest, std::abs(b));
    }
    if (error > 0.03 * largest + 1e-4) return false;
  }
  return true;
}

Exported Export(Graph graph, const NamedTensors& example, const runtime::Evaluator& evaluator) {
  const std::vector<ValueId> outputs = OutputsToSave(graph);
  // It runs with its unstable pieces joined, so it is saved that way.
  runtime::Stabilise(graph);
  exporting::Trials trials(graph, outputs, example);
  Exported exported;
  runtime::Evaluator::Trial run_graph;
  runtime::Evaluator::Trial run_file;
  const auto write = [&] {
    exporting::Builder builder;
    WriteLines(trials, outputs, builder);
    exported.model.Clear();
    exported.elements = WriteMessages(builder, graph, exported.model);
    run_file = nullptr;
  };
  const auto is_right = [&](NamedTensors fed) -> std::optional<bool> {
    if (!run_graph) run_graph = evaluator.Prepare(graph, outputs);
    std::vector<Tensor> wanted;
    if (!GuardedStatus([&] { wanted = run_graph(fed); }).ok()) return std::nullopt;
    if (!run_file) {
      const Graph file = ReadBack(exported);
      run_file = evaluator.Prepare(file, file.outputs);
    }
    fed.insert(exported.elements.begin(), exported.elements.end());
    std::vector<Tensor> got;
    return GuardedStatus([&] { got = run_file(fed); }).ok() && AreNear(got, wanted);
  };
  for (bool is_done = false; !is_done;) {
    try {
      trials.Run();
      write();
      if (trials.TestShortCuts(is_right)) write();
      is_done = true;
    } catch (const exporting::SizeIsBound& bound) {
      trials.Fix(bound);
    }
  }
  exported.model.set_producer_name("flatgrad");
  WriteProperties(graph, exported.model);
  exported.warnings = trials.Warnings();
  return exported;
}

}  // namespace

std::vector<std::string> ExportOnnx(const Graph& graph, const NamedTensors& example,
                                    const runtime::Evaluator& evaluator, const std::string& path,
                                    const WriteOptions& options) {
  Exported exported = Export(graph, example, evaluator);
  RawData elements;
  for (onnx::TensorProto& tensor : *exported.model.mutable_graph()->mutable_initializer()) {
    elements[&tensor] = {BytesOf(exported.elements.at(tensor.name()))};
  }
  SaveOnnxFile(exported.model, elements, path, options);
  return exported.warnings;
}

void RequireExportable(const Graph& graph, const runtime::Evaluator& evaluator) {
  Export(graph, {}, evaluator);
}

}  // namespace flatgrad

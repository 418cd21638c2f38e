// A checkpoint's bytes: a header, the model with a graph of constants as its last function, and a
// checksum. Version 1 has that graph in the place of the model.
#include <cmath>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"
#include "graph/stowage.h"
#include "io/files/paths.h"
#include "io/files/raw_tensor.h"
#include "io/models/fg/fg.h"
#include "io/runs/run_files.h"
#include "runtime/train/records/checksums.h"

namespace flatgrad::runtime {
namespace {

constexpr absl::string_view kMagic = "FGCK";
constexpr uint32_t kVersion = 2;
constexpr char kStateFunction[] = "flatgrad.checkpoint";
constexpr char kMetric[] = "metric/";
constexpr size_t kHeaderBytes = 8;
constexpr int64_t kProgressColumns = 10;
constexpr int64_t kGatheredNumbers = 4;

// One row for each finished epoch, and a last one for the epoch under way.
Tensor EncodeProgress(const RunPlace& place) {
  std::vector<TrainProgress> rows = place.epochs;
  rows.push_back(place.now);
  std::vector<double> cells;
  for (const TrainProgress& row : rows) {
    cells.insert(cells.end(), {static_cast<double>(row.epoch), static_cast<double>(row.step),
                               static_cast<double>(row.samples), row.loss, row.rate, row.seconds});
    for (const std::optional<double>& value : {row.validation_loss, row.accuracy}) {
      cells.insert(cells.end(), {value ? 1.0 : 0.0, value.value_or(0)});
    }
  }
  return Tensor::FromDoubles({kFloat64, {std::ssize(rows), kProgressColumns}}, cells);
}

// For each metric, its number in each of those rows, or NaN.
NamedTensors EncodeMetrics(const RunPlace& place) {
  const int64_t epochs = std::ssize(place.epochs);
  NamedTensors columns;
  for (int64_t row = 0; row <= epochs; ++row) {
    for (const auto& [name, number] : (row < epochs ? place.epochs[row] : place.now).metrics) {
      Tensor& column = columns[kMetric + name];
      if (!column)
        column =
            Tensor::FromDoubles({kFloat64, {epochs + 1}}, std::vector<double>(epochs + 1, NAN));
      column.Set(row, number);
    }
  }
  return columns;
}

void DecodeMetrics(const NamedTensors& tensors, std::vector<TrainProgress>& rows) {
  for (const auto& [key, column] : tensors) {
    absl::string_view name = key;
    if (!absl::ConsumePrefix(&name, kMetric)) continue;
    for (int64_t row = 0; row < std::min(column.size(), std::ssize(rows)); ++row) {
      if (!std::isnan(column.DoubleAt(row))) rows[row].metrics.emplace(name, column.DoubleAt(row));
    }
  }
}

void RequireWhole(bool condition) {
  if (!condition) RefuseDamaged("it is damaged: it does not say where the run was.");
}

RunPlace DecodePlace(const NamedTensors& tensors) {
  RequireWhole(tensors.contains("progress") && tensors.contains("losses") &&
               tensors.contains("stride"));
  const Tensor& table = tensors.at("progress");
  RequireWhole(table.rank() == 2 && table.shape()[0] > 0 && table.shape()[1] == kProgressColumns &&
               tensors.at("stride").size() == 1);
  RunPlace place{.curve = {tensors.at("losses").ToDoubles(), tensors.at("stride").IntAt(0)}};
  for (int64_t index = 0; index < table.shape()[0]; ++index) {
    const Tensor row = table.Rows(index, 1);
    TrainProgress progress{row.IntAt(0),    row.IntAt(1),    row.IntAt(2),
                           row.DoubleAt(3), row.DoubleAt(4), row.DoubleAt(5)};
    if (row.IntAt(6) != 0) progress.validation_loss = row.DoubleAt(7);
    if (row.IntAt(8) != 0) progress.accuracy = row.DoubleAt(9);
    if (index + 1 < table.shape()[0]) progress.part = 1;
    if (tensors.contains("last_losses") && index < tensors.at("last_losses").size()) {
      progress.step_loss = tensors.at("last_losses").DoubleAt(index);
    }
    RequireWhole(progress.epoch == index + 1 && progress.step >= 0 &&
                 progress.step <= kMaxElements && progress.samples >= 0);
    place.epochs.push_back(progress);
  }
  DecodeMetrics(tensors, place.epochs);
  RequireWhole(place.curve.stride > 0 && place.curve.stride <= kMaxElements);
  place.now = place.epochs.back();
  place.epochs.pop_back();
  return place;
}

Graph EncodeState(const Checkpoint& checkpoint) {
  Graph graph;
  graph.name = kStateFunction;
  graph.outputs = {graph.Append("options", {}, "options", checkpoint.options)};
  graph.metadata = checkpoint.facts;
  const auto add = [&](absl::string_view group, const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      graph.AppendLeaf(LeafKind::kConstant, absl::StrCat(group, "/", name), tensor);
    }
  };
  const LossCurve& curve = checkpoint.place.curve;
  add("run", {{"progress", EncodeProgress(checkpoint.place)},
              {"losses", Tensor::FromDoubles({kFloat64, {std::ssize(curve.sums)}}, curve.sums)},
              {"stride", Tensor::FromInts({kInt64, {}}, {curve.stride})}});
  add("run", EncodeMetrics(checkpoint.place));
  std::vector<double> last_losses;
  for (const TrainProgress& epoch : checkpoint.place.epochs) last_losses.push_back(epoch.step_loss);
  add("run",
      {{"last_losses", Tensor::FromDoubles({kFloat64, {std::ssize(last_losses)}}, last_losses)}});
  const Gathered& gathered = checkpoint.gathered;
  add("run", {{"gathered", Tensor::FromDoubles({kFloat64, {kGatheredNumbers}},
                                               {static_cast<double>(gathered.batches),
                                                static_cast<double>(gathered.samples),
                                                gathered.weight, gathered.loss})}});
  add("gathered", gathered.sums);
  for (const auto& [name, steps] : checkpoint.state.steps) {
    add("steps", {{name, Tensor::FromInts({kInt64, {}}, {steps})}});
  }
  add("weights", checkpoint.state.weights);
  add("best", checkpoint.best);
  for (const auto& [name, tensors] : checkpoint.state.optimizer) add(name, tensors);
  return graph;
}

Gathered DecodeGathered(const NamedTensors& run, NamedTensors sums) {
  if (sums.empty()) return {};
  RequireWhole(run.contains("gathered") && run.at("gathered").size() == kGatheredNumbers);
  const Tensor& numbers = run.at("gathered");
  const Gathered gathered{std::move(sums), numbers.IntAt(0), numbers.IntAt(1), numbers.DoubleAt(2),
                          numbers.DoubleAt(3)};
  RequireWhole(gathered.batches > 0 && gathered.batches <= kMaxElements && gathered.samples >= 0 &&
               gathered.samples <= kMaxElements);
  return gathered;
}

Checkpoint DecodeState(const Graph& graph) {
  std::map<std::string, NamedTensors, std::less<>> groups;
  for (const Leaf& leaf : graph.leaves) {
    const std::pair<std::string, std::string> names =
        absl::StrSplit(graph.NameOf(leaf.value), absl::MaxSplits('/', 1));
    if (leaf.data) groups[names.first][names.second] = leaf.data;
  }
  const auto take = [&](const char* group) {
    const auto found = groups.extract(group);
    return found ? found.mapped() : NamedTensors();
  };
  const NamedTensors run = take("run");
  Checkpoint checkpoint{graph.metadata,
                        DecodePlace(run),
                        {take("weights")},
                        take("best"),
                        DecodeGathered(run, take("gathered"))};
  for (const auto& [name, steps] : take("steps")) {
    RequireWhole(steps.size() == 1 && steps.IntAt(0) >= 0 && steps.IntAt(0) <= kMaxElements);
    checkpoint.state.steps[name] = steps.IntAt(0);
  }
  checkpoint.state.optimizer = std::move(groups);
  if (!graph.nodes.empty()) checkpoint.options = graph.nodes[0].attrs;
  return checkpoint;
}

}  // namespace

void WriteCheckpoint(const Checkpoint& checkpoint, ByteSink sink) {
  Graph graph = *checkpoint.model;
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kParameter &&
        checkpoint.state.weights.contains(graph.NameOf(leaf.value))) {
      leaf.data = {};
      leaf.initializer = "zeros";
    }
  }
  graph.functions.push_back(EncodeState(checkpoint));
  Checksum checksum;
  const auto checked = [&](absl::string_view bytes) {
    checksum.Add(bytes);
    sink(bytes);
  };
  checked(kMagic);
  checked(BytesOfScalar(kVersion));
  WriteFg(WithResidentWeights(graph), checked);
  sink(BytesOfScalar(checksum.Value()));
}

bool LooksLikeCheckpoint(absl::string_view bytes) { return absl::StartsWith(bytes, kMagic); }

bool IsCheckpointFile(const std::string& path) {
  // Looking into a pipe would empty it.
  std::string start(kMagic.size(), '\0');
  return IsFile(path) &&
         std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)) &&
         LooksLikeCheckpoint(start);
}

Checkpoint ReadCheckpoint(const SharedBytes& bytes) {
  const absl::string_view file = bytes.view;
  Require(LooksLikeCheckpoint(file), file.empty() ? "it is empty, and so" : "it is",
          " not a checkpoint, or a damaged one.");
  const size_t end = file.size() - sizeof(uint64_t);
  Checksum checksum;
  checksum.Add(file.substr(0, end));
  if (file.size() < kHeaderBytes + sizeof(uint64_t) ||
      checksum.Value() != ScalarAt<uint64_t>(file, end)) {
    RefuseDamaged("it is damaged or cut short: its checksum does not match.");
  }
  const auto version = ScalarAt<uint32_t>(file, kMagic.size());
  Require(version >= 1 && version <= kVersion, "it is a checkpoint of version ", version,
          ", and this flatgrad reads up to version ", kVersion, ". Use a newer flatgrad.");

  Graph graph = ReadFg(bytes.Part(kHeaderBytes, end - kHeaderBytes));
  if (version == 1) return DecodeState(graph);
  RequireWhole(!graph.functions.empty() && graph.functions.back().name == kStateFunction);
  Checkpoint checkpoint = DecodeState(graph.functions.back());
  graph.functions.pop_back();
  checkpoint.model = std::make_shared<Graph>(std::move(graph));
  return checkpoint;
}

}  // namespace flatgrad::runtime

// A checkpoint's bytes: a header, a graph of constants, and a checksum.
#include "absl/strings/str_split.h"
#include "base/refusal.h"
#include "io/files/output_file.h"
#include "io/files/raw_tensor.h"
#include "io/models/fg/fg.h"
#include "io/runs/run_files.h"
#include "runtime/train/records/checksums.h"

namespace flatgrad::runtime {
namespace {

constexpr absl::string_view kMagic = "FGCK";
constexpr uint32_t kVersion = 1;
constexpr size_t kHeaderBytes = 8;
constexpr int64_t kProgressColumns = 10;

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
    RequireWhole(progress.epoch == index + 1 && progress.step >= 0 &&
                 progress.step <= kMaxElements && progress.samples >= 0);
    place.epochs.push_back(progress);
  }
  RequireWhole(place.curve.stride > 0 && place.curve.stride <= kMaxElements);
  place.now = place.epochs.back();
  place.epochs.pop_back();
  return place;
}

}  // namespace

void SaveCheckpoint(const Checkpoint& checkpoint, const std::string& path) {
  Graph graph;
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
  add("weights", checkpoint.state.weights);
  add("best", checkpoint.best);
  for (const auto& [name, tensors] : checkpoint.state.optimizer) add(name, tensors);
  WriteFile(path, {}, [&](ByteSink sink) {
    Checksum checksum;
    const auto checked = [&](absl::string_view bytes) {
      checksum.Add(bytes);
      sink(bytes);
    };
    checked(kMagic);
    checked(BytesOfScalar(kVersion));
    WriteFg(graph, checked);
    sink(BytesOfScalar(checksum.Value()));
  });
}

Checkpoint ReadCheckpoint(const SharedBytes& bytes) {
  const absl::string_view file = bytes.view;
  Require(file.substr(0, kMagic.size()) == kMagic, file.empty() ? "it is empty, and so" : "it is",
          " not a checkpoint, or a damaged one.");
  const size_t end = file.size() - sizeof(uint64_t);
  Checksum checksum;
  checksum.Add(file.substr(0, end));
  if (file.size() < kHeaderBytes + sizeof(uint64_t) ||
      checksum.Value() != ScalarAt<uint64_t>(file, end)) {
    RefuseDamaged("it is damaged or cut short: its checksum does not match.");
  }
  const auto version = ScalarAt<uint32_t>(file, kMagic.size());
  Require(version == kVersion, "it is a checkpoint of version ", version,
          ", and this flatgrad reads version ", kVersion, ". Use a newer flatgrad.");

  const Graph graph = ReadFg(bytes.Part(kHeaderBytes, end - kHeaderBytes));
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
  Checkpoint checkpoint{graph.metadata, DecodePlace(take("run")), {take("weights")}, take("best")};
  checkpoint.state.optimizer = std::move(groups);
  return checkpoint;
}

}  // namespace flatgrad::runtime

// Checkpoints: the model in one, and the training run or the trainer that resumes from it.
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/refusal.h"
#include "flatgrad/training.h"
#include "io/files/input_file.h"
#include "io/models/fg/fg.h"
#include "io/models/fg/fg_layout.h"
#include "io/runs/run_files.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/train/data/dataset.h"
#include "runtime/train/records/checkpoint_model.h"
#include "runtime/train/train.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/seeds.h"

namespace flatgrad::testing {
namespace {

// A checkpoint is a .fg file between these (docs/file-format.md).
constexpr size_t kHeaderBytes = 8;
constexpr size_t kChecksumBytes = 8;

constexpr char kModel[] = R"({
  "inputs": [{"name": "x"}, {"name": "labels"}],
  "parameters": [{"name": "w", "dtype": "float32", "shape": [1, 2], "values": [0.5, -1]}],
  "nodes": [{"op": "matmul", "inputs": ["x", "w"], "outputs": ["logits"]},
            {"op": "softmax_cross_entropy", "inputs": ["logits", "labels"], "outputs": ["loss"]}],
  "losses": ["loss"]})";

const std::string& CheckpointPath() {
  static const std::string path =
      std::filesystem::temp_directory_path() / absl::StrCat("flatgrad-fuzz-", getpid());
  return path;
}

Arrays Batch() {
  return {{"x", Array(std::vector<float>{1, -1}, {2, 1})},
          {"labels", Array(std::vector<int64_t>{0, 1}, {2})}};
}

// Resumes from CheckpointPath(), if that exists, and stops after `last_step`.
absl::Status TrainUntil(int64_t last_step) {
  static const Graph model = ReadFgJson(kModel);
  const NamedTensors arrays = {{"x", Tensor::FromDoubles({kFloat32, {4, 1}}, {1, -1, 2, -2})},
                               {"labels", Tensor::FromInts({kInt64, {4}}, {0, 1, 0, 1})}};
  runtime::Warnings warnings;
  const runtime::Dataset data(model, model.losses, arrays, &warnings, runtime::SessionEvaluator());
  runtime::RunFiles records({"/dev/null", "/dev/null", CheckpointPath()}, /*peers=*/nullptr);
  return runtime::Train(model, data, /*validation=*/&data,
                        {.epochs = 3,
                         .batch = 2,
                         .optimizer = {.name = "adam", .schedule = {.kind = "cosine"}},
                         .patience = 2,
                         .keep_best = true,

                         .on_step = [&](const TrainProgress& now) { return now.step < last_step; }},
                        records)
      .status();
}

// The program's own loop, with the model and the options that the checkpoint holds.
void StepFrom(absl::string_view bytes) {
  const Model model = OrRefuse(Model::LoadFromMemory(bytes));
  Trainer trainer = OrRefuse(Trainer::CreateFromMemory(model, bytes));
  OrRefuse(trainer.Step(Batch()));
  OrRefuse(trainer.EndEpoch());
  OrRefuse(trainer.SaveToMemory());
  OrRefuse(trainer.model());
}

void KeepTrainersSeeds() {
  const Options options = {{"optimizer", "adam"}, {"accumulate", 2}, {"schedule", "plateau"},
                           {"warmup", 2},         {"lr", 0.1},       {"clip_norm", 1.0}};
  Trainer trainer = OrRefuse(Trainer::Create(OrRefuse(Model::LoadFromMemory(kModel)), options));
  for (int step = 1; step <= 3; ++step) {
    OrRefuse(trainer.Step(Batch()));
    KeepSeed("checkpoint", OrRefuse(trainer.SaveToMemory()), absl::StrCat("trainer ", step));
    if (step == 2) OrRefuse(trainer.EndEpoch(0.5));
  }
}

}  // namespace

// Only a checkpoint of this very run gets past the check of its facts.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  for (int64_t step = 1; step <= 6; ++step) {
    Attempt([&] { FLATGRAD_CHECK(TrainUntil(step).ok()); });
    KeepSeed("checkpoint", ReadFile(CheckpointPath()).view, absl::StrCat(step));
  }
  std::filesystem::remove(CheckpointPath());
  RequireOk(Guarded(KeepTrainersSeeds));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  constexpr size_t kAround = kHeaderBytes + kChecksumBytes;
  constexpr GraphFormat kFormat = {ReadFg, WriteFg, /*bytewise_percent=*/40};
  if (size <= kAround || seed % 64 == 0) return LLVMFuzzerMutate(data, size, max_size);
  size = MutateFile(kFormat, data + kHeaderBytes, size - kAround, max_size - kAround, seed);
  RepairFgChecksum({data + kHeaderBytes, size});
  size += kHeaderBytes;
  const uint64_t checksum = FgChecksum({reinterpret_cast<const char*>(data), size});
  std::memcpy(data + size, &checksum, kChecksumBytes);
  return size + kChecksumBytes;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] {
    const SharedBytes file = FileOf(data, size);
    runtime::Describe(runtime::ReadCheckpoint(file));
    Attempt([&] { StepFrom(file.view); });
    std::ofstream(CheckpointPath(), std::ios::binary) << file.view;
    const absl::Status status = TrainUntil(/*last_step=*/6);
    std::filesystem::remove(CheckpointPath());
    OrRefuse(status);
  });
  return 0;
}

}  // namespace flatgrad::testing

// One call's or verb's options, each in the typed member that its row (table.cc) names. Internal.
// Pointers lead into the Options that were read.
#pragma once

#include <atomic>
#include <optional>

#include "api/options/devices.h"
#include "api/options/table.h"
#include "flatgrad/options.h"
#include "io/data/samples/options.h"
#include "io/data/task/perceptron.h"
#include "io/runs/run_files.h"
#include "runtime/debug/check.h"
#include "runtime/explain/options.h"
#include "runtime/generate/options.h"
#include "runtime/train/options.h"
#include "runtime/transform/adapters/lora_options.h"
#include "runtime/transform/heads/loss_options.h"

namespace flatgrad::api {

using Names = std::vector<std::string>;

// Arrays or a table that the caller holds or else, if both are null, the files to read.
struct Supply {
  const Arrays* arrays = nullptr;
  Names paths;
  // In place of both, to train or validate on.
  const DataFrame* frame = nullptr;
  const Batches* batches = nullptr;

  bool is_given() const {
    return arrays != nullptr || frame != nullptr || batches != nullptr || !paths.empty();
  }
  // Takes a call's argument, unless files are named in its place. Refuses both.
  void OrElse(const Arrays& argument, absl::string_view noun);
};

// A number for all weights, and others for those that a glob finds. Each is "X" or "GLOB=X".
struct ByGlob {
  std::optional<double> usual;
  std::vector<GlobValue> others;
};

struct ModelOptions {
  Names weights;
  Names plugins;
  Names batch_axes;
  std::optional<int64_t> seed;
  int64_t classes = 0;  // Of a new head; 0 for none.
  bool borrow = false;
};

// What is computed. Calls that agree in these can share a session.
struct RequestOptions {
  Names outputs;
  Names losses;
  std::string attach;
  std::string head;  // The value that gets a new head or an attached loss.
  std::string labels = "labels";
  runtime::LossOptions loss;
  Names wrt;
  Names train;
  Names freeze;
  bool return_loss = false;
  bool per_sample = false;
  std::optional<bool> training_mode;
  int64_t memory_limit = 0;
  std::optional<DeviceChoice> device;
  runtime::Precision precision = runtime::Precision::kFull;

  const runtime::Backend& backend() const { return BackendFor(device, precision); }
  bool operator==(const RequestOptions&) const = default;
};

// What it is computed from, and how it is run.
struct CallOptions {
  Supply inputs;
  Supply upstreams;
  Supply tangents;
  Supply baselines;
  const Arrays* into = nullptr;
  const std::atomic<bool>* cancelled = nullptr;
  std::optional<int64_t> seed;
  int64_t max_iterations = 0;
  int64_t threads = 0;  // 0 for those of the caller's arena.
};

// The rest of training, checking and saving.
struct JobOptions {
  Supply data;
  Supply validation;
  std::optional<int64_t> batch;
  std::optional<int64_t> epochs;
  runtime::PerceptronShape perceptron;
  bool joins_mpi = false;
  const Arrays* example = nullptr;
  Supply against;
  std::string page;
  std::string extract;
  bool only_trained = false;
};

struct Settings {
  // Refuses (refusal.h) an option that none of `takers` takes, a bad value and a broken rule.
  Settings(const Options& options, Takers takers);

  uint64_t Seed() const { return model.seed.value_or(0); }

  ModelOptions model;
  runtime::LoraOptions lora;
  RequestOptions request;
  CallOptions call;
  JobOptions job;
  DataOptions data;
  TrainOptions train;  // With what it shares with the members above.
  runtime::RunPaths records;
  CheckOptions check;
  runtime::GenerateOptions generate;
  ExplainOptions explain;
  CommandOptions command;
};

}  // namespace flatgrad::api

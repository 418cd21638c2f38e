// The flags that name what `train` learns from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/data_flags.h"
#include "cli/tuning_flags.h"
#include "runtime/train/data/dataset.h"
#include "runtime/train/options.h"

namespace flatgrad::cli {

struct OpenedData {
  runtime::Dataset data;
  std::vector<ValueId> losses;
  std::optional<runtime::Dataset> validation;
  std::string summary;  // Lines that say what was made of the data.
};

struct TrainingDataFlags {
  std::vector<std::string> training;
  std::vector<std::string> validation;
  DataFlags reading;

  void Declare(Flags& flags);

  // Changes `graph` as runtime::OpenTrainingData does, --attach included, and adds the data to
  // the model's files. The trained model will be saved as `output`.
  OpenedData Open(const ModelFlags& model, const TuningFlags& tuning, const TrainOptions& train,
                  const std::string& output, Graph& graph) const;
};

}  // namespace flatgrad::cli

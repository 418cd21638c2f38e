// Users' files, as they lie on disk, for a graph's inputs: arrays, shards of arrays, CSV tables and
// pictures. Internal; bad data is refused (refusal.h). Link flatgrad_data.
//
// A source is PATH, NAME=PATH or NAME=FILE:ARRAY, where PATH is a file, a folder or a glob. How a
// table or picture becomes numbers is learnt from the training data and stored in the graph
// (preparation.h), and all later data is prepared in the same way.
#pragma once

#include <string>
#include <vector>

#include "io/data/inputs/opener.h"
#include "io/data/task/perceptron.h"
#include "runtime/transform/heads/loss_options.h"

namespace flatgrad::runtime {

// What is to be minimised. With nothing set, it is the graph's own loss or, for a model without one
// that is given a table or pictures, the loss that suits the labels.
struct LossRequest {
  std::vector<std::string> losses;  // Names or globs.
  std::string attach;               // A kind of loss to add; see attach_loss.h.
  std::string output;               // What it is added to, if not the only output.
  std::string labels = "labels";    // The input that it adds.
  uint64_t seed = 0;                // Of a new head.
  LossOptions options;
};

struct TrainingData {
  Dataset data;
  std::vector<ValueId> losses;
  std::string summary;  // Lines that say what was made of a table or of pictures.
};

// Opens the data, and changes `graph` to suit it: it stores the preparation, adds any loss, and
// gives a model that gets a loss a new head if it has another number of classes than the data.
// Several files for one input are joined. Every parameter must have values.
TrainingData OpenTrainingData(Graph& graph, const Sources& sources, const LossRequest& loss,
                              const DataContext& context);

// The same for tables and no model. `graph` is empty, and becomes a perceptron that fits them.
TrainingData OpenPerceptronData(Graph& graph, const Sources& sources, const LossRequest& loss,
                                const PerceptronShape& shape, const DataContext& context);

// The same for a model that is only scored. It learns no scaling, and keeps its weights.
TrainingData OpenEvaluationData(Graph& graph, const Sources& sources, LossRequest loss,
                                const DataContext& context);

// More data for the `losses` of a graph that went through OpenTrainingData.
Dataset OpenValidationData(const Graph& graph, absl::Span<const ValueId> losses,
                           const Sources& sources, const DataContext& context);

}  // namespace flatgrad::runtime

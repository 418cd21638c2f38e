// How a new perceptron trains. No one strength of regularisation suits both a noisy table and an
// exact one, so it is measured on the table. See docs/performance.md for the evidence. Internal.
#pragma once

#include "io/data/inputs/training_data.h"
#include "runtime/train/options.h"

namespace flatgrad::runtime {

// Gives the trained graph. Several threads call it at once.
using TrialTrainer = absl::FunctionRef<Graph(Graph, const Dataset&, const TrainOptions&)>;

// Fills in what the user has left open in `options`, sets the dropout of `graph`, and adds a line
// to the summary. The choice depends on the data and the seed, but not on the number of epochs.
void ChoosePerceptronTraining(Graph& graph, TrainingData& opened, bool has_epochs,
                              TrainOptions& options, TrialTrainer train,
                              const Evaluator& evaluator);

}  // namespace flatgrad::runtime

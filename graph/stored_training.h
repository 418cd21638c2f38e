// How weights follow their gradients, and a way for a graph to carry that in its metadata and its
// constants, so that it survives a conversion. docs/training.md has the formulas.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad {

// What multiplies the learning rate at i, which counts steps or epochs from 0, starting with the
// one that follows the warm-up's last step:
//   constant  1
//   step      factor^floor(i / period). By default, 0.1 after each epoch
//   cosine    half a wave from 1 down to `factor` at i = period. By default, to 0 at the run's end
//   linear    the same along a straight line
//   plateau   factor^n, where n counts the times that more than `period` epochs in a row have
//   brought
//             no new best loss. By default, 0.1 after 10 epochs
//   power     (1 + factor * i)^power, and 0 from `period` on if there is one
//   sigmoid   1 / (1 + exp(-factor * (i - period)))
//   table     the entry with the greatest key that is at most i, or else 1
struct RateSchedule {
  std::string kind;  // Empty for the stored schedule, or else a constant rate.
  bool counts_epochs = false;
  std::optional<double> period;
  std::optional<double> factor;
  std::optional<double> power;
  std::map<int64_t, double> table;
};

// Another value of a setting, for the weights that a name or a glob finds.
struct GlobValue {
  std::string glob;
  double value = 0;
};

// What is left unset comes from the graph's stored set-up, or else is PyTorch's default.
struct OptimizerSettings {
  // sgd, momentum, nesterov, adam (the default), adamw, rmsprop, adagrad, adadelta, adamax, amsgrad
  // or nadam.
  std::string name;
  std::optional<double> rate;
  std::optional<double> momentum;  // Of sgd (default 0), momentum and nesterov (0.9).
  std::optional<double> beta1;     // The decay of the gradient's average.
  std::optional<double> beta2;     // That of its square's: also rmsprop's alpha and adadelta's rho.
  std::optional<double> epsilon;

  std::optional<double> l1;  // Adds l1 * sign(w) to the gradient.
  std::optional<double> l2;  // Adds l2 * w to it.
  // As in PyTorch, it is one more l2, but adamw subtracts rate * weight_decay * w from w.
  std::optional<double> weight_decay;

  RateSchedule schedule;
  std::optional<int64_t>
      warmup_steps;  // Step t of these, from 1, has t / warmup_steps of the rate.

  // For the weights that do not have `rate` and `weight_decay`. A graph does not store them.
  std::vector<GlobValue> rates;
  std::vector<GlobValue> weight_decays;
};

struct StoredTraining {
  OptimizerSettings optimizer;

  // Where other frameworks depart from PyTorch.
  bool rate_in_velocity = false;     // momentum, nesterov: v = momentum * v - rate * g.
  bool uncorrected_epsilon = false;  // adam, amsgrad: epsilon is added to the plain sqrt(square).
  bool decoupled_decay = false;      // Any optimizer takes weight_decay as adamw does,
  bool decay_ignores_rate = false;   // and then perhaps without the factor `rate`.
  bool maximize = false;

  int64_t steps = 0;  // Done so far. The schedule and bias corrections go on from here.
  int64_t epochs = 0;
  // By the state's name and then the parameter's, in that one's shape. What is missing starts as
  // zeros. momentum and nesterov have "velocity"; adam, adamw and nadam "mean" and "square";
  // amsgrad those and "peak"; adamax "mean" and "peak"; rmsprop and adagrad "square"; adadelta
  // "square" and "update_square".
  std::map<std::string, NamedTensors, std::less<>> state;
  // The steps of the parameters that were frozen for some of `steps`, for their bias corrections.
  std::map<std::string, int64_t, std::less<>> steps_by_parameter;

  // What the file asks for and the above cannot say, such as "the updater AdaBelief". The graph
  // then trains only with an optimizer that the user names.
  std::string unsupported;
};

// Replaces any set-up that `graph` has. It uses the metadata keys "training.*" and constants named
// "training/STATE/PARAMETER".
void StoreTraining(const StoredTraining& training, Graph& graph);

// Refuses (refusal.h) metadata that it cannot read.
std::optional<StoredTraining> StoredTrainingOf(const Graph& graph);

}  // namespace flatgrad

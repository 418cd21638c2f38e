// The model for a table whose user brings none, and how it trains. Internal.
#pragma once

#include <optional>

#include "graph/graph.h"
#include "graph/preparation.h"
#include "io/data/task/task.h"

namespace flatgrad::runtime {

struct PerceptronShape {
  std::optional<int64_t> layers;  // Hidden ones.
  std::optional<int64_t> width;   // Of each.
};

// That of a perceptron before its table is read, with an input "x" of any width. `attach` is the
// kind of its loss, or empty.
Task TaskOfPerceptron(const std::string& attach, const std::string& labels);

// For the columns that `preparation` has for that task, with `outputs` numbers for each of
// `samples`. It has its first weights, and no loss yet. Its output is "probabilities" or, for a
// regression, "y".
Graph BuildPerceptron(const Preparation& preparation, int64_t outputs, int64_t samples,
                      const PerceptronShape& shape, uint64_t seed);

// A line that says what BuildPerceptron has built.
std::string DescribePerceptron(const Graph& graph);

// Of each hidden layer. It starts as 0.
void SetDropout(Graph& graph, double ratio);

}  // namespace flatgrad::runtime

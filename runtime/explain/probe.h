// The one graph behind an explanation. For an item, which is a sample at a point of its path from
// the baseline, it chooses a class and gives that score and what each element does for it. Many
// items run at once, even in a model that was exported for one sample. Internal; it may refuse
// (refusal.h).
#pragma once

#include <functional>

#include "runtime/explain/subjects.h"

namespace flatgrad::explaining {

// How the output holds the scores of one sample. A class's score is the sum over all other axes.
struct Scoring {
  ValueId output;
  std::optional<int> class_axis;  // None for a lone score.
  // A lone score may be that of class 1 of two. Class 0 then has `both` less that.
  std::optional<double> both;
  // A language model has scores at each position, of which only the last token's count.
  std::optional<int> position_axis;
};

struct Item {
  int64_t sample;       // Among those of a Batch.
  float share = 1;      // Of the way from the baseline to the sample.
  int64_t target = -1;  // A class, or -1 for the one with the highest score.
};

// Stacks of arrays, with a row for each sample that is what the model takes for it alone.
struct Batch {
  NamedTensors inputs;
  NamedTensors baselines;  // For some subjects' inputs. The others start from zeros.
  NamedTensors unmoved;    // For some inputs of tokens: 1 for each that is its own baseline.
  Tensor last_positions;   // For Scoring::position_axis.
  NamedTensors shared;     // Scalars, as they are.

  int64_t size() const { return inputs.begin()->second.shape()[0]; }
};

// With a row for each item, and perhaps some more.
struct Probed {
  Tensor scores;   // float64
  Tensor targets;  // int64
  // float32. For Grad-CAM the map, and otherwise an element for each of the subjects' inputs.
  Tensor weights;
};

class Probe {
 public:
  enum class Gives : uint8_t {
    kSlopes,  // The size of the gradient.
    kTerms,   // The gradient times the whole way from the baseline.
    kMap,     // Grad-CAM's.
  };
  struct Design {
    Gives gives;
    Scoring scoring;
    std::vector<Anatomy::Subject> subjects;  // Or else,
    Anatomy::Layer layer;                    // for a map.
  };

  // A new one, unless the evaluator recalls it. All batches must have the arrays that `example`
  // has.
  static std::shared_ptr<const Probe> Of(const Graph& graph, const Design& design,
                                         const Batch& example, int64_t memory_limit,
                                         const runtime::Evaluator& evaluator);
  Probe(Graph graph, const Design& design, const Batch& example, int64_t memory_limit,
        const runtime::Evaluator& evaluator);

  const std::vector<std::string>& warnings() const { return warnings_; }
  Probed Run(const Batch& batch, absl::Span<const Item> items) const;

 private:
  // One of the graph's own inputs, and where a batch has its rows.
  struct Stack {
    std::string name;
    std::function<Tensor(const Batch&)> in;
  };

  std::vector<Stack> stacks_;
  std::string shares_;
  std::string targets_;
  runtime::Evaluator::Trial trial_;
  std::vector<std::string> warnings_;
};

}  // namespace flatgrad::explaining

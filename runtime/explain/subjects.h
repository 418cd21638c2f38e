// Finds the values at which a model's score is explained. Internal; a bad choice is refused
// (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "runtime/transform/values/evaluator.h"

namespace flatgrad::explaining {

// The values that lie between a model's samples and its score, as they are for one sample.
class Anatomy {
 public:
  // `graph` takes `lone`, whose arrays are for `inputs`. It must outlive this.
  Anatomy(const Graph& graph, ValueId output, absl::Span<const ValueId> inputs,
          const NamedTensors& lone, const runtime::Evaluator& evaluator);

  // An input, and the floats that stand for it.
  struct Subject {
    ValueId input;
    ValueId value;            // The input itself, its cast, or the embeddings of its tokens.
    std::vector<Node> steps;  // From the one to the other.
    bool is_embedded = false;
  };
  // For the inputs that `patterns` name. Without any, for a text's tokens, or else for all inputs
  // that are floats or are looked up in a table.
  std::vector<Subject> Subjects(absl::Span<const std::string> patterns) const;

  // A value with channels at each place of a grid, for Grad-CAM.
  struct Layer {
    ValueId value;
    bool channels_last;
  };
  // `name` is a value's, or a module's. Without one, it is the last value that is still on the grid
  // of the last convolution.
  Layer LayerNamed(const std::string& name) const;
  // Whether its layers are convolutions, where a transformer for pictures has only one.
  bool IsConvolutional() const { return Convolutions().size() > 1; }

  const TensorType& TypeOf(ValueId value) const { return types_[value]; }
  int64_t bytes() const;  // Of them all.

 private:
  std::optional<Subject> FloatsFor(ValueId input, bool by_table) const;
  std::vector<ValueId> Convolutions() const;  // Their results, where those have several places.

  const Graph& graph_;
  const ValueId output_;
  const std::vector<ValueId> inputs_;
  std::vector<bool> is_between_;
  std::vector<TensorType> types_;  // By value.
};

}  // namespace flatgrad::explaining

// Primitives that refuse what a run is given, and else pass it on.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// A bool condition, x -> x
struct Assert {
  std::string message;

  const char* name() const { return "assert"; }
  Attrs Parameters() const { return {{"message", message}}; }
  Types Infer(TypeSpan inputs) const { return {inputs[1]}; }

  void Reference(const Arrays& arrays) const {
    const int64_t count = arrays.input_types[0].size();
    const bool* first = arrays.input<bool>(0);
    const int64_t failed = std::find(first, first + count, false) - first;
    if (failed < count) {
      Refuse("the assertion failed", count > 1 ? absl::StrCat(" at element ", failed) : "",
             message.empty() ? "" : ": " + Quoted(message));
    }
    std::copy_n(arrays.inputs[1], arrays.output_types[0].bytes(), arrays.outputs[0]);
  }
};

// int64 values -> the same, if each is from 0 to `most`
struct CheckRange {
  int64_t most;
  const char* noun;  // For one of them.
  const char* advice;

  const char* name() const { return "check_range"; }
  Attrs Parameters() const { return {{"most", most}, {"noun", noun}}; }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const {
    const IntSpan values(arrays.input<int64_t>(0), arrays.input_types[0].size());
    const auto* bad = std::ranges::find_if(
        values, [end = static_cast<uint64_t>(most + 1)](uint64_t value) { return value >= end; });
    if (bad != values.end()) Refuse(noun, " ", *bad, " is out of range, 0 to ", most, advice);
    std::ranges::copy(values, arrays.output<int64_t>(0));
  }
};

// int64 labels -> the same, if each is a class, with -1 for those that are ignored
struct CheckLabels {
  int64_t classes;
  std::optional<int64_t> ignored;

  const char* name() const { return "check_labels"; }
  Attrs Parameters() const {
    return {{"classes", classes}, {"ignored", ignored ? Ints{*ignored} : Ints()}};
  }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const {
    for (int64_t i = 0, count = arrays.input_types[0].size(); i < count; ++i) {
      const int64_t label = arrays.input<int64_t>(0)[i];
      if (label != ignored && (label < 0 || label >= classes)) {
        Refuse("label ", label, " at position ", i, " is out of range: there are ", classes,
               " classes, numbered from 0. To skip samples with this label, set ignore_index.");
      }
      arrays.output<int64_t>(0)[i] = label == ignored ? -1 : label;
    }
  }
};

// int64 lengths [batch] -> bool [steps, batch, 1], true where the step is within the length
struct ActiveSteps {
  int64_t steps;

  const char* name() const { return "active_steps"; }
  Attrs Parameters() const { return {{"steps", steps}}; }
  Types Infer(TypeSpan inputs) const { return {{kBool, {steps, inputs[0].size(), 1}}}; }

  void Reference(const Arrays& arrays) const {
    for (int64_t row = 0, batch = arrays.input_types[0].size(); row < batch; ++row) {
      const int64_t length = arrays.input<int64_t>(0)[row];
      if (length < 0 || length > steps) {
        Refuse("sequence_lens[", row, "] is ", length, ", but must be from 0 to the ", steps,
               " steps of x.");
      }
      for (int64_t step = 0; step < steps; ++step)
        arrays.output<bool>(0)[step * batch + row] = step < length;
    }
  }
};

}  // namespace flatgrad::primitives

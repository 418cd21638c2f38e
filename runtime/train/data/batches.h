// Data that comes as whole batches, which the caller has made. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include <optional>

#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// An epoch's batches are asked for in order, on the run's thread, but perhaps not from the first.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // How many an epoch has, as far as that is known.
  virtual std::optional<int64_t> count() const = 0;

  // The arrays by the inputs' names, which last until the next call. Nothing past the epoch's end.
  // Epochs count from 1, and indices from 0.
  virtual std::optional<NamedTensors> At(int64_t epoch, int64_t index) = 0;
};

// What a run trains or validates on: samples, batches or nothing.
struct RunData {
  RunData(const Dataset* given) : samples(given) {}
  RunData(const Dataset& given) : samples(&given) {}
  RunData(BatchSource& given) : batches(&given) {}

  explicit operator bool() const { return samples != nullptr || batches != nullptr; }

  const Dataset* samples = nullptr;
  BatchSource* batches = nullptr;
};

// One batch, as a pass takes it.
struct Batch {
  NamedTensors arrays;  // Of the needed inputs that are given, for SamplesFirst(graph).
  int64_t samples = 1;  // In the labels, or else in the first input whose batch axis is free.
  // Whether an array has another number of samples than the model's fixed one.
  bool needs_cutting = false;
  std::string disagreement;  // In words, if two arrays have different numbers of samples.
  bool broadcasts = false;   // One of those numbers is 1.
};

// Holds batches against the inputs that a loss needs. An array is shared, unless its dtype could
// lose values or its samples lie on another axis than the first.
class BatchChecker {
 public:
  // `graph` must outlive this.
  BatchChecker(const Graph& graph, absl::Span<const ValueId> losses);

  // Spare arrays are ignored. `warnings` are those of CheckDeclaredShape.
  Batch Check(const NamedTensors& arrays, Warnings* warnings) const;

 private:
  struct Input {
    Leaf leaf;  // With a free batch axis.
    std::string name;
    int64_t axis;
    int64_t fixed = kAnySize;  // Its declared size there.
    bool holds_labels = false;
  };

  const Graph& graph_;
  std::vector<const Leaf*> leaves_;
  std::vector<Input> inputs_;  // Those that best tell the number of samples come first.
};

}  // namespace flatgrad::runtime

// The settings for a pretrained model whose user names no optimizer and no rate. They are measured
// on the model and its data, since the best rates of common models lie a hundredfold apart. See
// docs/training.md for the evidence. Internal.
#pragma once

#include <string>

#include "runtime/train/data/dataset.h"
#include "runtime/train/options.h"

namespace flatgrad::runtime {

struct FineTuning {
  double rate = 0;  // 0 if the usual defaults suit the model, as when it has learnt nothing.
  int64_t batch = 0;
  NamedTensors head;  // The weights that the last layer starts from, unless it keeps its own.
};

// Whether the model is imported, and neither it nor the options name an optimizer or a rate.
bool MayFineTune(const Graph& model, const TrainOptions& options);

// It reads a few samples, or if it `may_fit_head` up to some thousands and all labels. It only
// warns of what is wrong with the model or the data, which the run then meets itself. Peers get
// rank 0's choice.
FineTuning ChooseFineTuning(const Graph& model, const Dataset& data, const TrainOptions& options,
                            bool may_fit_head, Warnings& warnings);

// FineTuning::rate alone, from one batch as the model takes it. A bad batch, which the step will
// refuse, gives 0.
double MeasureRate(const Graph& model, const NamedTensors& batch, const TrainOptions& options,
                   Warnings& warnings);

// Fills in what `options` leave open, for an epoch of so many samples, and says what that was.
// Nothing depends on the number of epochs, so that a finished run can be extended.
std::string Apply(const FineTuning& tuning, int64_t samples, TrainOptions& options);

// For a checkpoint, whose weights have the head, under this subject.
inline constexpr char kFineTuningFact[] = "fine-tuning";
std::string ToText(const FineTuning& tuning);
FineTuning FineTuningFromText(const std::string& text);

}  // namespace flatgrad::runtime

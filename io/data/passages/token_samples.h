// Passages as a model's inputs, each batch of which is padded on the right to one of a few lengths.
// Internal.
#pragma once

#include "io/data/passages/passages.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// The lengths to pad to, in rising order. Each costs a plan, so there are at most 8, and one is
// only kept if it saves enough padding. The last is that of the longest passage.
Ints PaddedLengths(absl::Span<const Passage> passages);

// For the model's tokens, mask and segments, all in int64. Unless `labels` is "", also for that
// input: the tokens to learn, and kNoToken for the others.
NamedSamples TokenSamples(std::vector<Passage> passages, Ints lengths, text::Token padding,
                          const TextInput& model, const std::string& labels);

}  // namespace flatgrad::runtime

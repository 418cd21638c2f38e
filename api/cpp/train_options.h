// The options of training and of data files, by name. Internal; a bad one is refused (refusal.h).
#pragma once

#include "api/cpp/option_reader.h"
#include "io/data/samples/options.h"
#include "runtime/train/options.h"

namespace flatgrad::api {

// What decides one step, and what only a whole run has.
void ReadStepOptions(OptionReader& reader, TrainOptions& options);
void ReadRunOptions(OptionReader& reader, TrainOptions& options);

DataOptions ReadDataOptions(OptionReader& reader);

}  // namespace flatgrad::api

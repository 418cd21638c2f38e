// The files that flags name: arrays coming in, and results going out.
#pragma once

#include <string>

#include "graph/graph.h"
#include "io/data/samples/arrays.h"

namespace flatgrad::cli {

using runtime::LoadedArrays;
using runtime::LoadSources;
using runtime::Receivers;

// Runs `work`, and puts `model` in front of a refusal that is about none of the `sources`.
void AboutModel(const std::string& model, const runtime::Sources& sources,
                absl::FunctionRef<void()> work);

// Saves the results, or prints them in the order of `names` if `path` is empty.
void Deliver(const NamedTensors& results, absl::Span<const std::string> names,
             const std::string& path);

}  // namespace flatgrad::cli

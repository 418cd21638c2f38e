// The flags that say what is trained, and on which loss.
#pragma once

#include <string>
#include <vector>

#include "cli/model_flags.h"

namespace flatgrad::cli {

struct TuningFlags {
  std::vector<std::string> losses;
  std::string attach;
  std::string labels = "labels";
  std::vector<std::string> train;
  std::vector<std::string> freeze;

  void Declare(Flags& flags);

  // The losses, or the output to attach one to.
  std::vector<ValueId> Ends(const ModelFlags& model, const Graph& graph) const;
  // The name of the input that the attached loss adds, or "".
  std::string Labels() const { return attach.empty() ? "" : labels; }
  // The losses at `ends`, with --attach applied.
  std::vector<ValueId> Losses(Graph& graph, std::vector<ValueId> ends,
                              const NamedTensors& arrays) const;
};

}  // namespace flatgrad::cli

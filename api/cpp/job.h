// The flags that say which model a verb works on, and what it is fed.
#pragma once

#include <string>
#include <vector>

#include "cli/command_line.h"
#include "cli/files.h"
#include "io/data/inputs/opener.h"
#include "io/files/job_files.h"

namespace flatgrad::cli {

struct ModelFlags {
  std::string path;
  std::vector<std::string> weights;
  std::vector<std::string> plugins;
  std::vector<std::string> batch_axes;
  int64_t seed = -1;                  // -1 if it is not given.
  int64_t classes = 0;                // Of a new head; 0 for none.
  std::string head;                   // The output that gets it, or an attached loss.
  mutable JobFiles files;             // All that the command reads and writes.
  mutable bool is_from_onnx = false;  // Set by Load.

  void Declare(Flags& flags, const char* positional = "MODEL");

  uint64_t Seed() const { return seed < 0 ? 0 : seed; }
  // With --new-head and --weights applied. Parameters that name an initializer wait for it, unless
  // --seed is given.
  Graph Load() const;
  // The same with a value in every parameter.
  Graph LoadInitialized() const;
  // Writes `graph`, which came from Load, in the format that the extension of `output` names.
  void Save(Graph graph, const std::string& output) const;
  // Refuses now what Save would refuse for its path alone.
  void CheckSavable(const std::string& output) const;
};

// Refuses unknown ops and attributes among the nodes that `values` need.
void CheckOps(const Graph& graph, absl::Span<const ValueId> values);

// The arrays, as the files hold them, for all the inputs that `values` need, and one more named
// `extra` unless that is empty. Refuses if any without a default is missing.
LoadedArrays LoadInputs(const std::string& model_path, const Graph& graph,
                        absl::Span<const ValueId> values, const runtime::Sources& sources,
                        const DataOptions& options, const std::string& extra = "");

// Those arrays, held against the graph's declarations and converted to them. Prints any warning.
NamedTensors ConformInputs(const Graph& graph, const LoadedArrays& loaded);

}  // namespace flatgrad::cli

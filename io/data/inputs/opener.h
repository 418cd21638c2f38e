// Turns sources of every kind into samples for a graph's inputs. Internal; bad data is refused
// (refusal.h).
#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/data/columns/ids.h"
#include "io/data/samples/arrays.h"
#include "io/data/task/task.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// Training learns the scaling and the classes. Both it and validation join the arrays that are
// given for one input, where running takes the last. Evaluation is a validation on its own, whose
// user may name other columns for the labels.
enum class Use : uint8_t { kTraining, kValidation, kEvaluation, kRunning };

struct Need {
  Use use;
  std::vector<ValueId> values;  // To compute. With none, a perceptron will be built for the data.
  std::string new_labels;       // The input that a loss on the first value will add, or "".
  std::string attach;           // That loss's kind, if it is settled.
  bool keeps_ids = false;
  bool gets_head = false;  // The first value has a text's features, and a head will fit the labels.
};

struct Opened {
  NamedTensors arrays;                       // When running, those from files of arrays.
  NamedSamples samples;                      // All others.
  std::map<std::string, std::string> paths;  // The first source of each of both.
  std::vector<std::string> pictures;         // Each sample's file.
  std::map<int64_t, int64_t> empty_rows;     // By sample, how many its table has just above it.
  RowIds ids;
  Task task;  // Not for arrays alone.
  Preparation preparation;
  bool has_class_places = false;  // The labels are from a table or folders, one number each.
};

// `texts` (sources.h), whose names are those of the graph's inputs or else `new_labels`.
Sources FindInputSources(const Graph& graph, absl::Span<const std::string> texts,
                         const std::string& new_labels = "");

// Refuses if any input without a default is missing.
Opened OpenInputs(const Graph& graph, const Sources& sources, const Need& need,
                  const DataContext& context);

// For a model that will not train. A word's number would otherwise depend on which other words this
// table happens to hold.
void RequireKnownWords(const Graph& graph, const Sources& sources, const Opened& opened);

// Where the graph's loss knows classes by numbers of the model's own, as 1, 2 and 3 may be, puts
// those in place of the classes' places. OpenInputs does so for a loss that is attached already.
void NumberClasses(const Graph& graph, Opened& opened);

// Tries an imported model that stores no preparation on some of the rows in `opened`. If it
// predicts their labels well, and best when features or labels are not scaled, stores that
// preparation in `graph` and returns true. The data must then be opened again.
bool KeepOwnUnits(const Opened& opened, Graph& graph, const Evaluator& evaluator);

// The same as OpenInputs for running, as whole tensors.
LoadedArrays ReadInputs(const Graph& graph, const Sources& sources,
                        absl::Span<const ValueId> values, const std::string& new_labels,
                        const DataContext& context);

}  // namespace flatgrad::runtime

// Decides which columns of a file hold its text and its labels. Internal; a doubt is refused
// (refusal.h).
#pragma once

#include "graph/text_input.h"
#include "io/data/passages/records.h"
#include "io/data/samples/options.h"

namespace flatgrad::runtime {

// A row is the first of these that it has. Any may be null.
struct TextColumns {
  const RecordColumn* messages = nullptr;
  const RecordColumn* first = nullptr;   // Of a pair, or a prompt.
  const RecordColumn* second = nullptr;  // Of a pair, or a completion.
  const RecordColumn* text = nullptr;

  std::vector<const RecordColumn*> All() const;
};

// The names that a column of text is likely to have.
std::vector<std::string> LikelyTextNames(const TextInput& model, const DataOptions& options);

// Those that the user names, or else those of training, or else the likeliest.
TextColumns FindTextColumns(const TextRecords& records, const TextInput& model,
                            const DataOptions& options, Warnings& warnings);

// The same for the labels, of which `known` are those of training.
std::pair<std::vector<std::string>, Basis> FindLabelColumns(const TextRecords& records,
                                                            const TextColumns& texts,
                                                            absl::Span<const Feature> known,
                                                            const DataOptions& options);

}  // namespace flatgrad::runtime

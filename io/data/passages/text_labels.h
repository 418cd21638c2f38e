// The classes or numbers beside texts, which are learnt and read just as a table's are. Internal;
// bad labels are refused (refusal.h), under their file's name.
#pragma once

#include "io/data/passages/text_columns.h"
#include "io/data/task/task.h"

namespace flatgrad::runtime {

struct TextFile {
  TextRecords records;
  TextColumns texts;
  std::vector<bool> is_kept;  // For each row.
};

// For the task's labels, from the rows that are kept. Those without a label no longer are. Unless
// it `learns`, what `preparation` has for the labels stays.
std::shared_ptr<const Samples> ReadLabels(absl::Span<TextFile> files, Task task, bool learns,
                                          Preparation& preparation, const DataContext& context);

}  // namespace flatgrad::runtime

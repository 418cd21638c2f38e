// What the texts that name data stand for. Internal; a bad one is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "absl/types/span.h"
#include "base/about.h"
#include "io/data/tables/table.h"
#include "io/files/input_file.h"
#include "io/files/job_files.h"

namespace flatgrad::runtime {

struct Source {
  // What a table's name or first bytes show. A .txt file has kLines, unless it is a table.
  enum Form : uint8_t { kCells, kLines, kJson };

  std::string path;
  std::string name;                   // The input that it is for; empty if the contents say.
  std::string array;                  // Empty unless it picks one from an archive.
  InputFile bytes;                    // Empty for a folder.
  std::vector<MemoryColumn> columns;  // Of a table that is no file. Its `path` is for messages.
  Form form = kCells;
};

struct Sources {
  std::vector<Source> arrays;
  std::vector<Source> tables;
  std::vector<Source> pictures;  // Files and folders.

  bool only_arrays() const { return tables.empty() && pictures.empty(); }
  std::vector<std::string> Paths() const;
};

// Each of `texts` is PATH, NAME=PATH or NAME=FILE:ARRAY, where the name and the path may hold "="
// and ":" themselves. A glob, or a folder of arrays, stands for its files. Files are told apart by
// content. NAME is one of `names`, each of which is a `noun` such as "input". For a model that
// `takes_text`, any JSON is a table.
Sources FindSources(absl::Span<const std::string> texts, absl::Span<const std::string> names,
                    absl::string_view noun, bool takes_text = false);

// Keeps a job's outputs off the sources, and off the pictures in those that are folders.
void ReadsSources(const Sources& sources, JobFiles& files);

// Of a file's or folder's own name.
bool IsHidden(absl::string_view name);
// Whether the extension is that of a picture, in any format.
bool IsNamedLikeAPicture(absl::string_view path);

// The files in and under a folder that are not hidden, in natural order.
std::vector<std::string> FilesUnder(const std::string& folder);

}  // namespace flatgrad::runtime

#include "io/data/samples/sources.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "io/arrays/array_file.h"
#include "io/data/pictures/picture.h"
#include "io/data/tables/csv.h"
#include "io/files/paths.h"
#include "io/files/text.h"

namespace flatgrad::runtime {
namespace {

namespace fs = std::filesystem;

bool IsNamedLikeArrays(absl::string_view path) {
  return HasExtension(path, {".npy", ".npz", ".safetensors"});
}

bool IsNamedLikeOurPicture(absl::string_view path) {
  return HasExtension(path, {".jpg", ".jpeg", ".png"});
}

bool IsNamedLikeAForeignPicture(absl::string_view path) {
  return HasExtension(path, {".heic", ".heif", ".avif", ".webp", ".gif", ".bmp", ".tif", ".tiff"});
}

// The path itself or, if there is none, those that its last part matches as a glob.
std::vector<std::string> Matches(const std::string& path) {
  if (Exists(path)) return {path};
  const fs::path folder = fs::path(path).parent_path();
  const fs::path pattern = fs::path(path).filename();
  std::vector<std::string> matches;
  if (pattern.native().find_first_of("*?[") == std::string::npos) return matches;
  for (const std::string& name : NamesInside(folder.empty() ? "." : folder)) {
    if (fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) == 0) matches.push_back(folder / name);
  }
  SortNaturally(matches);
  return matches;
}

Source NamedSource(std::string name, const std::string& rest) {
  if (Matches(rest).empty()) {
    for (size_t at = rest.find(':'); at != std::string::npos; at = rest.find(':', at + 1)) {
      std::string path = rest.substr(0, at);
      if (!Matches(path).empty()) return {std::move(path), std::move(name), rest.substr(at + 1)};
    }
  }
  return {rest, std::move(name)};
}

// Of the ways to read the text, takes the first whose name is known and whose file exists.
Source Parse(const std::string& text, absl::Span<const std::string> names, absl::string_view noun) {
  if (Exists(text)) return {text};
  std::optional<Source> without_file;
  std::optional<std::string> unknown_name;
  for (size_t at = text.find('='); at != std::string::npos; at = text.find('=', at + 1)) {
    Source source = NamedSource(text.substr(0, at), text.substr(at + 1));
    const bool known = std::ranges::count(names, source.name) > 0;
    const bool exists = !Matches(source.path).empty();
    if (known && exists) return source;
    if (known) without_file = source;
    if (exists) unknown_name = source.name;
  }
  if (unknown_name) {
    Refuse(text, ": no ", noun, " is named ", Quoted(*unknown_name), ".",
           DidYouMean(*unknown_name, names), names.empty() ? "" : " The model has ",
           QuotedList(names), names.empty() ? "" : ".");
  }
  return without_file.value_or(Source{text});
}

Source::Form FormOf(absl::string_view path, absl::string_view head, bool takes_text) {
  absl::ConsumeSuffix(&path, ".gz");
  if (HasExtension(path, {".jsonl", ".ndjson"})) return Source::kJson;
  if (!takes_text || HasExtension(path, {".csv", ".tsv"})) return Source::kCells;
  if (HasExtension(path, {".txt"})) return Source::kLines;
  const bool is_json = HasExtension(path, {".json"}) || (LooksLikeJson(head) && !IsUtf16(head));
  return is_json ? Source::kJson : Source::kCells;
}

void AddFile(Source source, bool takes_text, Sources& sources) {
  Require(!HasExtension(source.path, {".xlsx", ".xls", ".ods", ".numbers"}),
          "it is a spreadsheet's own file. Save the sheet as \"CSV UTF-8\".");
  source.bytes = Unpacked(InputFile::Open(source.path));
  const SharedBytes head = source.bytes.Head();
  Require(!IsNamedLikeAForeignPicture(source.path) || LooksLikePicture(head.view),
          "flatgrad reads only JPEG and PNG pictures. Export it as one of those.");
  if (ArrayFormatOf(head.view).empty()) source.form = FormOf(source.path, head.view, takes_text);
  const bool may_be_table =
      ArrayFormatOf(head.view).empty() &&
      (LooksLikeText(head.view) || HasExtension(source.path, {".csv", ".tsv"})) &&
      (IsUtf16(head.view) || !LooksLikeJson(head.view)) && !IsNamedLikeArrays(source.path);
  if (LooksLikePicture(head.view) || IsNamedLikeAPicture(source.path)) {
    sources.pictures.push_back(std::move(source));
  } else {
    (may_be_table || source.form != Source::kCells ? sources.tables : sources.arrays)
        .push_back(std::move(source));
  }
}

// A folder holds what most of its files are; the others are strays.
void AddFolder(const Source& folder, Sources& sources) {
  std::vector<std::string> arrays;
  size_t pictures = 0;
  for (std::string& path : FilesUnder(folder.path)) {
    pictures += IsNamedLikeAPicture(path);
    if (IsNamedLikeArrays(path)) arrays.push_back(std::move(path));
  }
  if (pictures >= arrays.size()) return sources.pictures.push_back(folder);
  for (const std::string& path : arrays) {
    About(path, [&] { AddFile({path, folder.name, folder.array}, /*takes_text=*/false, sources); });
  }
}

void AddFilesUnder(const fs::path& folder, std::vector<fs::path>& above,
                   std::vector<std::string>& files) {
  const fs::path real = fs::canonical(folder);
  if (std::ranges::count(above, real) > 0) return;  // A link that leads back up.
  above.push_back(real);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (IsHidden(name)) continue;
    std::error_code ignored;
    if (entry.is_directory(ignored)) AddFilesUnder(entry.path(), above, files);
    // A link that leads nowhere is listed, so that a missing sample is named and not left out.
    const bool is_lost = entry.is_symlink(ignored) && !entry.exists(ignored) &&
                         (IsNamedLikeAPicture(name) || IsNamedLikeArrays(name));
    if (entry.is_regular_file(ignored) || is_lost) files.push_back(entry.path());
  }
  above.pop_back();
}

}  // namespace

std::vector<std::string> Sources::Paths() const {
  std::vector<std::string> paths;
  for (const auto* kind : {&arrays, &tables, &pictures}) {
    for (const Source& source : *kind) paths.push_back(source.path);
  }
  return paths;
}

Sources FindSources(absl::Span<const std::string> texts, absl::Span<const std::string> names,
                    absl::string_view noun, bool takes_text) {
  Sources sources;
  for (const std::string& text : texts) {
    Source source = Parse(text, names, noun);
    std::vector<std::string> paths = Matches(source.path);
    if (paths.empty()) paths = {source.path};  // Opening it says what is wrong.
    for (const std::string& path : paths) {
      source.path = path;
      if (IsFolder(path)) {
        AddFolder(source, sources);
      } else {
        About(path, [&] { AddFile(source, takes_text, sources); });
      }
    }
  }
  return sources;
}

void ReadsSources(const Sources& sources, JobFiles& files) {
  for (const std::string& path : sources.Paths()) {
    files.Reads(path);
    if (!IsFolder(path)) continue;
    // The folder's other files are not read, and one may be an earlier result.
    for (const std::string& file : FilesUnder(path)) {
      if (IsNamedLikeOurPicture(file)) files.Reads(file);
    }
  }
}

bool IsHidden(absl::string_view name) {
  // macOS's archives and Synology's disks keep thumbnails under the last two.
  return absl::StartsWith(name, ".") || name == "__MACOSX" || name == "@eaDir";
}

bool IsNamedLikeAPicture(absl::string_view path) {
  return IsNamedLikeOurPicture(path) || IsNamedLikeAForeignPicture(path);
}

std::vector<std::string> FilesUnder(const std::string& folder) {
  std::vector<fs::path> above;
  std::vector<std::string> files;
  try {
    AddFilesUnder(folder, above, files);
  } catch (const fs::filesystem_error& error) {
    Refuse(error.path1().native(), ": cannot list it: ", error.code().message());
  }
  SortNaturally(files);
  return files;
}

}  // namespace flatgrad::runtime

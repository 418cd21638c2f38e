#include "io/data/samples/source_files.h"

#include <filesystem>

#include "absl/strings/ascii.h"

namespace flatgrad::runtime {

void ReadsSources(const Sources& sources, JobFiles& files) {
  for (const std::string& path : sources.Paths()) {
    files.Reads(path);
    std::error_code error;
    if (!std::filesystem::is_directory(path, error)) continue;
    // The folder's other files are not read, and one may be an earlier result.
    for (const std::string& file : FilesUnder(path)) {
      const std::string kind =
          absl::AsciiStrToLower(std::filesystem::path(file).extension().native());
      if (kind == ".jpg" || kind == ".jpeg" || kind == ".png") files.Reads(file);
    }
  }
}

}  // namespace flatgrad::runtime

#include "io/files/external_data.h"

#include <algorithm>
#include <filesystem>

#include "base/refusal.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

// Both paths are canonical.
bool IsInside(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

// Whether the file that `link` names is one of the blobs of the repository that `folder` is a
// snapshot of. A blob is the file at `path`, or a link to it in the store that the cache shares.
bool IsBlobOfSnapshot(const fs::path& link, const fs::path& path, const fs::path& folder) {
  const auto is_own = [&](const fs::path& blob) {
    const fs::path blobs = blob.parent_path();
    return blobs.filename() == "blobs" && IsInside(folder, blobs.parent_path() / "snapshots");
  };
  if (is_own(path)) return true;
  std::error_code error;
  const fs::path target = link.parent_path() / fs::read_symlink(link, error);
  const fs::path blob = fs::canonical(target.parent_path(), error) / target.filename();
  const fs::path store = blob.parent_path().parent_path().parent_path() / "blobs";
  return is_own(blob) && path.parent_path().parent_path() == store &&
         fs::exists(store / ".huggingface-shared-blobs", error);
}

fs::path Resolve(const std::string& folder, const std::string& location) {
  constexpr absl::string_view kOutside =
      " outside the model's folder. Keep the data beside the model, under a relative name.";
  Require(!folder.empty(), "a model read from memory has no folder. Load it from its path.");
  Require(!location.empty() && location.find('\0') == std::string::npos, "that is no file name");
  const fs::path relative(location);
  Require(!relative.has_root_path(), "the path is absolute, and may lead", kOutside);
  Require(*relative.lexically_normal().begin() != "..", "the path leads", kOutside);

  std::error_code error;
  const fs::path root = fs::canonical(folder, error);
  fs::path path = error ? root : fs::canonical(root / relative, error);
  Require(!error, "cannot open it: ", error.message(), ". It belongs beside the model.");
  Require(IsInside(path, root) || IsBlobOfSnapshot(root / relative, path, root), "a link leads",
          kOutside);
  Require(fs::is_regular_file(path, error), "it is not a regular file");
  return path;
}

}  // namespace

const InputFile& ExternalData::File(const std::string& location) {
  const InputFile*& known = by_location_[location];
  if (known != nullptr) return *known;
  const std::string path = Resolve(folder_, location);
  if (!files_.contains(path)) opened_bytes_ += (files_[path] = InputFile::Open(path)).size();
  known = &files_[path];
  return *known;
}

}  // namespace flatgrad

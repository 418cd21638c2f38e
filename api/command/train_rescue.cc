#include "api/command/train_rescue.h"

#include <cstdlib>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "api/cpp/saving.h"
#include "io/arrays/array_file.h"
#include "io/files/output_file.h"
#include "io/models/model_file.h"

namespace flatgrad::api {
namespace {

namespace fs = std::filesystem;

std::string ShellWord(const std::string& word) {
  const bool plain = std::ranges::all_of(word, [](char letter) {
    return absl::ascii_isalnum(letter) ||
           absl::string_view("/._-").find(letter) != absl::string_view::npos;
  });
  return plain ? word : absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

// The output without its extension.
fs::path StemOf(const std::string& output) {
  const fs::path stem = fs::path(IsStream(output) ? "train" : output).replace_extension();
  return stem.native().starts_with('-') ? "." / stem : stem;
}

// Calls `save` with the first of STEM.EXT, STEM-2.EXT and so on that is free, and returns that.
absl::StatusOr<std::string> SaveUnderFreeName(const std::string& stem, const std::string& extension,
                                              absl::FunctionRef<void(const std::string&)> save) {
  for (int attempt = 1;; ++attempt) {
    std::string path = absl::StrCat(stem, attempt > 1 ? absl::StrCat("-", attempt) : "", extension);
    // The empty file holds the name, and hands its permissions on.
    const absl::Status taken = Guarded([&] {
      WriteFile(path, {.privacy = Privacy::kOwnerOnly, .only_if_free = true}, [](ByteSink) {});
    });
    if (absl::IsAlreadyExists(taken)) continue;
    if (!taken.ok()) return Within(path, taken);
    absl::Status saved = Guarded([&] { save(path); });
    if (saved.ok()) return path;
    std::error_code error;
    fs::remove(path, error);
    return saved;
  }
}

}  // namespace

std::string SaveFailedStep(const Graph& graph, const NamedTensors& batch,
                           const std::string& output) {
  const std::string stem = StemOf(output).native() + ".failed";
  const absl::StatusOr<std::string> replay = Guarded([&] {
    const std::string graph_path = OrRefuse(SaveUnderFreeName(
        stem, ".fg", [&](const std::string& path) { OrRefuse(SaveGraph(graph, path)); }));
    const std::string batch_path = OrRefuse(SaveUnderFreeName(
        stem, ".npz", [&](const std::string& path) { OrRefuse(SaveArrayFile(batch, path)); }));
    return absl::StrCat("flatgrad check ", ShellWord(graph_path), " -i ", ShellWord(batch_path));
  });
  if (!replay.ok())
    return absl::StrCat("\nThe step could not be saved: ", replay.status().message());
  return absl::StrCat("\nThat step's weights and batch are saved. This replays it:\n  ", *replay);
}

std::string SaveAside(const Graph& graph, const std::string& output, const JobFiles& files,
                      const char* tag) {
  const fs::path stem = absl::StrCat(StemOf(output).native(), ".", tag);
  const char* home = std::getenv("HOME");
  std::error_code error;
  const std::string extension = IsStream(output) ? ".fg" : fs::path(output).extension();
  for (const fs::path& folder : {stem.parent_path(), fs::path("."), fs::path(home ? home : "."),
                                 fs::temp_directory_path(error)}) {
    for (const std::string& format : {extension, std::string(".fg")}) {
      const absl::StatusOr<std::string> path =
          SaveUnderFreeName(folder / stem.filename(), format,
                            [&](const std::string& free) { SaveModel(graph, free, files); });
      if (path.ok()) return absl::StrCat("\nThe model is saved as ", *path);
    }
  }
  return "\nThe model could not be saved in the working, home or temporary folder either.";
}

}  // namespace flatgrad::api

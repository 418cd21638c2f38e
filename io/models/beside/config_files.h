// Reads the JSON files that a publisher puts beside a model. Internal.
#pragma once

#include <filesystem>

#include "io/files/bounded_json.h"
#include "io/files/json.h"
#include "io/files/paths.h"

namespace flatgrad {

// An empty object if there is no such file. Refuses (refusal.h) a damaged one.
inline Json ObjectIn(const std::filesystem::path& path) {
  if (!IsFile(path)) return Json::object();
  Json json = ParseBoundedJson(ReadJsonText(path).view);
  Require(json.is_object(), "it is not a JSON object");
  return json;
}

// The same for a name that any program may use for a file of its own.
inline Json AnyObjectIn(const std::filesystem::path& path) {
  return Guarded([&] { return ObjectIn(path); }).value_or(Json::object());
}

// The model's own folder or else, if that is named "onnx" and lacks the file, the one above it.
inline std::filesystem::path PathBeside(const std::string& folder, const char* name) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(folder, error);
  const bool is_above = real.filename() == "onnx" && !Exists(real / name);
  return (is_above ? real.parent_path() : real) / name;
}

}  // namespace flatgrad

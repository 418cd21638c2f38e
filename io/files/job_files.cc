#include "io/files/job_files.h"

#include <filesystem>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/about.h"
#include "io/files/output_file.h"
#include "io/files/paths.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

thread_local std::vector<std::string>* opened = nullptr;

void RequireSpared(const std::string& output, const std::string& input) {
  std::error_code error;
  Require(!fs::equivalent(output, input, error), output,
          ": this is also an input, which the output would destroy. Name another file.");
}

}  // namespace

void JobFiles::Reads(const std::string& path) {
  if (path.empty()) return;
  for (const std::string& output : replaced_) RequireSpared(output, path);
  inputs_.push_back(Absolute(path));
}

void JobFiles::ReadsAllOpenedBy(absl::FunctionRef<void()> work) {
  std::vector<std::string> paths;
  {
    const absl::Cleanup restore = [outer = std::exchange(opened, &paths)] { opened = outer; };
    work();
  }
  for (const std::string& path : paths) {
    Reads(path);
    NoteOpened(path);
  }
}

void JobFiles::Writes(const std::string& path) { WritesOver(path, ""); }

void JobFiles::WritesOver(const std::string& path, const std::string& origin) {
  if (path.empty()) return;
  std::error_code error;
  if (IsFile(path) && !fs::equivalent(path, origin, error)) {
    for (const std::string& input : inputs_) RequireSpared(path, input);
    replaced_.push_back(path);
  }
  About(path, [&] { RequireWritable(path); });
  for (const std::string& output : outputs_) {
    Require(!IsSameFile(path, output) || (IsStream(path) && IsStream(output)), path,
            ": it is named for two of the run's files. Give each its own.");
  }
  outputs_.push_back(path);
}

void JobFiles::NoteOpened(const std::string& path) {
  if (opened != nullptr) opened->push_back(path);
}

}  // namespace flatgrad

#include "flatgrad/cli/files.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "flatgrad/cli/console.h"
#include "flatgrad/graph/formats/array_file.h"
#include "flatgrad/graph/job_files.h"
#include "flatgrad/runtime/listing.h"

namespace flatgrad::cli {

namespace fs = std::filesystem;

void AboutModel(const std::string& model, const runtime::Sources& sources,
                absl::FunctionRef<void()> work) {
  const absl::Status status = GuardedStatus(work);
  const auto starts_it = [&](const std::string& path) {
    return absl::StartsWith(status.message(), path);
  };
  if (!status.ok())
    OrRefuse(std::ranges::any_of(sources.Paths(), starts_it) ? status : Within(model, status));
}

void CheckWritable(const std::string& path) { JobFiles().Writes(path); }

void CheckSparesFile(const std::string& output, const std::string& input) {
  std::error_code error;
  Require(!fs::is_regular_file(output, error) || !fs::equivalent(output, input, error), output,
          ": this is also an input, which the output would destroy. Name another file.");
}

void CheckSparesSources(const std::string& output, const runtime::Sources& sources) {
  for (const std::string& path : sources.Paths()) CheckSparesFile(output, path);
}

void Deliver(const NamedTensors& results, absl::Span<const std::string> names,
             const std::string& path) {
  if (!path.empty()) return OrRefuse(SaveArrayFile(results, path));
  for (const std::string& name : names) {
    const Tensor& result = results.at(name);
    Print(absl::StrCat(runtime::Printable(name), ": ", ToString(result.type()),
                       result.rank() == 0 ? " " : "\n", runtime::ListElements(result), "\n"));
  }
}

}  // namespace flatgrad::cli

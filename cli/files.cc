#include "cli/files.h"

#include "absl/strings/match.h"
#include "api/cpp/listing.h"
#include "cli/console.h"
#include "io/arrays/array_file.h"

namespace flatgrad::cli {

void AboutModel(const std::string& model, const runtime::Sources& sources,
                absl::FunctionRef<void()> work) {
  const absl::Status status = GuardedStatus(work);
  const auto starts_it = [&](const std::string& path) {
    return absl::StartsWith(status.message(), path);
  };
  if (!status.ok())
    OrRefuse(std::ranges::any_of(sources.Paths(), starts_it) ? status : Within(model, status));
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

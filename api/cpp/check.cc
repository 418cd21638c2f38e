#include "flatgrad/check.h"

#include "api/cpp/model_state.h"
#include "api/cpp/option_reader.h"
#include "graph/trimming.h"
#include "io/files/text.h"
#include "runtime/debug/check.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad {
namespace {

std::vector<CheckReport::Finding> Public(absl::Span<const Finding> findings) {
  std::vector<CheckReport::Finding> shown;
  for (const Finding& found : findings) {
    shown.push_back({found.kind, found.node, found.op, found.input, found.pattern, found.message});
  }
  return shown;
}

runtime::Warnings WarningsOfShapes(const Graph& graph, const NamedTensors& fed) {
  runtime::Warnings warnings;
  for (const Leaf& leaf : graph.leaves) {
    const auto found = fed.find(graph.NameOf(leaf.value));
    if (found != fed.end())
      runtime::CheckDeclaredShape(graph, leaf, found->second.type(), &warnings);
  }
  return warnings;
}

}  // namespace

absl::StatusOr<CheckReport> Check(const Model& model, const Arrays& inputs,
                                  const Options& options) {
  return api::Entry([&] {
    if constexpr (!Keeps("check")) RefuseLeftOut("the gradient debugger", "check");
    CheckOptions settings;
    std::string page;
    const Arrays* arrays = nullptr;
    api::OptionReader reader(options);
    reader.Read("loss", settings.losses);
    reader.Read("wrt", settings.wrt);
    if (reader.Read("upstream", arrays)) settings.upstreams = api::Borrowed(*arrays, "upstream");
    if (reader.Read("against", arrays)) settings.against = api::Borrowed(*arrays, "array");
    reader.Read("tolerance", settings.tolerance);
    reader.Read("ieee", settings.ieee);
    reader.Read("report", page);
    reader.Finish();
    const api::ModelState& state = api::ModelState::Of(model);
    JobFiles(state.heritage.files).Writes(page);
    const NamedTensors fed = api::Borrowed(inputs, "input");
    state.warnings.Add(WarningsOfShapes(state.graph, fed));
    const CheckResult result = OrRefuse(Check(state.graph, fed, settings));
    if (!page.empty()) SaveText(result.Html(), page);
    return CheckReport{Public(result.faults), Public(result.warnings), result.Text(),
                       result.Json()};
  });
}

}  // namespace flatgrad

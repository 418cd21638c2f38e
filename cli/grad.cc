#include <memory>

#include "api/cpp/saving.h"
#include "cli/console.h"
#include "cli/request_flags.h"
#include "cli/verbs.h"

namespace flatgrad::cli {
namespace {

ExitStatus Grad(const RequestFlags& options) {
  api::RequireGraphFormat(options.emit);
  FedRequest fed = options.Gradients();
  const std::shared_ptr<const Graph> graph = fed.request.graph;
  if (options.runs()) {
    const runtime::BoundRequest bound = options.Run(std::move(fed));
    const std::optional<double> loss = bound.Loss();
    if (loss && options.written.empty()) {
      Print(absl::StrCat("The loss is ", *loss, ". ",
                         options.hvp.empty() ? "Gradients" : "Hessian-vector products", ":\n"));
    }
    Deliver(bound.Results(), bound.request().names, options.written);
  }
  if (!options.emit.empty()) api::SaveModel(*graph, options.emit, options.model.files);
  return kDone;
}

}  // namespace

Action DefineGrad(Flags& flags) {
  const auto options = std::make_shared<RequestFlags>();
  options->Declare(flags);
  flags.Text("-o", "FILE", options->written, "Save one array for each --wrt name (default: print)");
  flags.Text("--emit", "GRAPH", options->emit,
             "Save the graph with its gradients, NAME.grad, as outputs; needs no inputs");
  options->DeclareGradients(flags);
  options->DeclareProducts(flags);
  flags.Examples(R"(
  flatgrad grad model.fg -i batch.npz -o gradients.npz
  flatgrad grad model.onnx -i x.npy --upstream dy.npy --wrt x --wrt '*.bias'
  flatgrad grad model.fg --loss energy --wrt x --emit forces.fg
  flatgrad grad model.fg -i batch.npz --hvp directions.npz -o products.npz)");
  return [options] { return Grad(*options); };
}

}  // namespace flatgrad::cli

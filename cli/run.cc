#include <memory>

#include "flatgrad/cli/request_flags.h"
#include "flatgrad/cli/verbs.h"

namespace flatgrad::cli {
namespace {

struct Options {
  RequestFlags request;
  std::string path;
};

ExitStatus Run(const Options& options) {
  CheckWritable(options.path);
  const runtime::BoundRequest bound = options.request.Run(options.request.Values());
  Deliver(bound.Results(), bound.request().names, options.path);
  return kDone;
}

}  // namespace

Action DefineRun(Flags& flags) {
  const auto options = std::make_shared<Options>();
  options->request.Declare(flags);
  flags.Text("-o", "FILE", options->path, "Save as .npz, .npy or .safetensors (default: print)");
  flags.Examples(R"(
  flatgrad run model.onnx -i inputs.npz -o outputs.npz
  flatgrad run model.fg -i pixels=picture.npy --output 'dense*/relu')");
  return [options] { return Run(*options); };
}

}  // namespace flatgrad::cli

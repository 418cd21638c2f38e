#include <memory>

#include "cli/model_flags.h"
#include "cli/verbs.h"
#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::cli {
namespace {

struct Options {
  ModelFlags model;
  std::string path;
};

ExitStatus Convert(const Options& options) {
  Graph graph = options.model.Load();
  options.model.CheckSavable(options.path);
  About(options.model.path,
        [&] { runtime::Vocabulary(graph).Check(std::vector<bool>(graph.value_count(), true)); });
  options.model.Save(std::move(graph), options.path);
  return kDone;
}

}  // namespace

Action DefineConvert(Flags& flags) {
  const auto options = std::make_shared<Options>();
  options->model.Declare(flags, "IN");
  flags.Text("OUT", "FILE", options->path,
             "A .fg, .json or .onnx file, or .safetensors or .npz for the parameters alone");
  flags.Required("OUT");
  flags.Examples(R"(
  flatgrad convert model.onnx model.fg
  flatgrad convert model.fg model.json
  flatgrad convert model.onnx tuned.onnx --weights tuned.safetensors)");
  return [options] { return Convert(*options); };
}

}  // namespace flatgrad::cli

// Run by tests/packages.sh, on a library that is trimmed to the demo's graph, its one argument.
#include <iostream>

#include "flatgrad/flatgrad.h"

namespace flatgrad {
namespace {

bool Fails(const absl::Status& status, const std::string& word) {
  const std::string message(status.message());
  const bool tells = message.find('"' + word + '"') != std::string::npos &&
                     message.find("FLATGRAD_KEEP") != std::string::npos;
  if (!tells) std::cerr << "it does not tell how to get " << word << " back: " << status << "\n";
  return tells;
}

absl::Status Apply(const std::string& op, const Array& x) {
  Builder net;
  net.Output(net.Apply(op, {net.Input("x"), "x"}));
  return net.Build()->Run({{"x", x}}).status();
}

// Each class has one bright row.
Arrays Pictures() {
  constexpr int64_t kCount = 200;
  std::vector<uint8_t> pixels(kCount * 28 * 28);
  std::vector<uint8_t> labels;
  for (int64_t sample = 0; sample < kCount; ++sample) {
    std::fill_n(&pixels[(sample * 28 + labels.emplace_back(sample % 10)) * 28], 28, 255);
  }
  return {{"pictures", {std::move(pixels), {kCount, 28, 28}}},
          {"labels", {std::move(labels), {kCount}}}};
}

bool Trains(const Model& model, const Options& options) {
  const absl::StatusOr<TrainResult> trained = Train(model, Pictures(), options);
  absl::Status status = trained.ok() ? trained->model.Save("trimmed.fg") : trained.status();
  if (status.ok()) status = Model::Load("trimmed.fg")->Run(Pictures()).status();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() && trained->epochs.back().accuracy == 1.0;
}

bool Passes(const Model& model) {
  const Array floats = {std::vector<float>{1}, {1, 1}};
  Options options = {{"epochs", 8}, {"validation_split", 0.2}};
  const bool trains = Trains(model, options);
  options.insert({{"optimizer", "nesterov"},
                  {"clip_norm", 1},
                  {"accumulate", 2},
                  {"lr", 0.1},
                  {"batch", 8},
                  {"checkpoint", "trimmed.checkpoint"}});
  return trains && Trains(model, options) && Fails(Apply("conv", floats), "conv") &&
         Fails(Apply("floordiv", floats), "floordiv") &&
         Fails(Apply("subtract", {std::vector<int16_t>{1}, {1}}), "int16") &&
         Fails(model.Run(Pictures(), {{"precision", "bfloat16"}}).status(), "bfloat16") &&
         Fails(Model::LoadFromMemory("\x08\x08\x12").status(), "onnx") &&
         Fails(Check(model, {}).status(), "check");
}

}  // namespace
}  // namespace flatgrad

int main(int, char** argv) {
  const absl::StatusOr<flatgrad::Model> model = flatgrad::Model::Load(argv[1]);
  if (!model.ok()) std::cerr << model.status() << "\n";
  return model.ok() && flatgrad::Passes(*model) ? 0 : 1;
}

#include "cli/verbs.h"

#include <algorithm>

namespace flatgrad::cli {
namespace {

template <std::string (*kWork)(const api::Invocation&)>
ExitStatus Prints(const api::Invocation& invocation) {
  Print(kWork(invocation));
  return kDone;
}

ExitStatus Check(const api::Invocation& invocation) {
  const CheckReport report = api::CheckModel(invocation);
  Print(invocation.own().json ? report.json : report.text);
  return report.faults.empty() ? kDone : kFoundFault;
}

ExitStatus Generate(const api::Invocation& invocation) {
  api::GenerateText(invocation, PrintAsText);
  return kDone;
}

ExitStatus Inspect(const api::Invocation& invocation) {
  ReportBusErrors();
  return Prints<api::InspectModel>(invocation);
}

constexpr Verb kVerbs[] = {
    {"run", "Compute a model's outputs, or any value in it", Prints<api::RunModel>, R"(
  flatgrad run model.onnx -i inputs.npz -o outputs.npz
  flatgrad run model.fg -i pixels=picture.npy --output 'dense*/relu'
  flatgrad run trained.fg -i photo.jpg
  flatgrad run trained.fg -i new.csv -o answers.csv)"},
    {"grad", "Compute gradients, or save the graph that computes them",
     Prints<api::DifferentiateModel>, R"(
  flatgrad grad model.fg -i batch.npz -o gradients.npz
  flatgrad grad model.onnx -i x.npy --upstream dy.npy --wrt x --wrt '*.bias'
  flatgrad grad model.fg --loss energy --wrt x --emit forces.fg
  flatgrad grad model.fg -i batch.npz --hvp directions.npz -o products.npz
  flatgrad grad model.onnx -i x.npy --jacobian --wrt x
  flatgrad grad model.onnx -i batch.npz --attach cross-entropy --per-sample -o each.npz)"},
    {"check", "Find the node whose gradient is wrong or not finite", Check, R"(
  flatgrad check model.fg -i batch.npz --report report.html
  flatgrad check model.onnx -i batch.npz --loss loss --ieee --extract faults
  flatgrad check model.onnx -i batch.npz --loss loss --against torch.npz)"},
    {"train", "Train or fine-tune a model's parameters", Train, R"(
  flatgrad train model.json --data train.npz --validate test.npz --epochs 5 -o trained.fg
  flatgrad train --data iris.csv -o trained.fg
  flatgrad train resnet.onnx --data photos/ --train 'fc.*' -o tuned.onnx
  mpirun -n 4 flatgrad train model.fg --data train.npz --checkpoint run.ckpt -o trained.fg)"},
    {"eval", "Score a model on labelled data", Prints<api::EvaluateModel>, R"(
  flatgrad eval trained.fg --data test.csv
  flatgrad eval tuned.onnx --data photos/ --json
  flatgrad eval model.onnx --data test.npz --attach cross-entropy)"},
    {"generate", "Continue a text, or answer it, with a language model", Generate, R"(
  flatgrad generate model.onnx --prompt 'Once upon a time' --max-tokens 100
  flatgrad generate model.onnx --chat --prompt 'Name three birds.' --temperature 0.7 --top-p 0.9
  flatgrad generate model.onnx --weights adapter/adapter_model.safetensors --prompt-file -)"},
    {"explain", "Show what a prediction depends on", Prints<api::ExplainModel>, R"(
  flatgrad explain trained.fg -i new.csv
  flatgrad explain resnet.onnx -i photo.jpg -o map.png
  flatgrad explain model.onnx -i x.npy --method integrated-gradients --class 3 -o weights.npy)"},
    {"bench", "Time a model's outputs or gradients", Prints<api::BenchModel>, R"(
  flatgrad bench model.onnx -i inputs.npz
  flatgrad bench model.onnx -i inputs.npz --grad --loss loss --threads 1 --json
  flatgrad bench model.onnx -i inputs.npz --profile --trace trace.json)"},
    {"convert", "Check a model and save it in another format", Prints<api::ConvertModel>, R"(
  flatgrad convert model.onnx model.fg
  flatgrad convert model.fg model.json
  flatgrad convert model.onnx tuned.onnx --weights tuned.safetensors)"},
    {"inspect", "Show a model's inputs, outputs, parameters and ops", Inspect, R"(
  flatgrad inspect model.onnx
  flatgrad inspect model.onnx --nodes | grep attention)"},
    {"ops", "List the ops, or describe one", Prints<api::DescribeOps>, R"(
  flatgrad ops
  flatgrad ops floormod)"},
};
static_assert(std::ranges::equal(kVerbs, api::kVerbs, {}, &Verb::name, &api::Verb::name));

}  // namespace

const Verb& VerbNamed(std::string_view name) {
  return *std::ranges::find(kVerbs, name, &Verb::name);
}

}  // namespace flatgrad::cli

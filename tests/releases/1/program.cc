// A program of version 1 of the C++ API. Its argument is the plugin.
#include <flatgrad/flatgrad.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <source_location>

namespace {

void Expect(bool condition, std::source_location place = std::source_location::current()) {
  if (condition) return;
  std::cerr << "line " << place.line() << " does not hold\n";
  std::exit(1);
}

float First(const absl::StatusOr<flatgrad::Arrays>& arrays, const char* name) {
  return arrays.value().at(name).values<float>()[0];
}

// loss = (w x)^2, with w = 3.
flatgrad::Model Square(const std::string& op) {
  flatgrad::Builder net;
  net.Input("x", flatgrad::ElementType::kFloat32, {-1});
  net.Parameter("w", {std::vector<float>{3}, {1}});
  net.NewParameter("b", flatgrad::ElementType::kFloat32, {1}, "zeros");
  net.Node("add", {net.Apply("multiply", {"w", "x"}), "b"}, {"y"});
  net.Output("y");
  net.Loss(net.Apply("reduce_sum", {net.Apply(op, {"y"})}, {{"keep_dims", true}}, "loss"));
  return net.Build().value();
}

absl::Status Squares(const flatgrad::OpCall& call) {
  const float y = call.inputs[0].values<float>()[0];
  call.outputs[0].mutable_values<float>()[0] = y * y;
  return absl::OkStatus();
}

absl::Status WrongSlope(const flatgrad::OpCall& call) {
  call.outputs[0].mutable_values<float>()[0] =
      -2 * call.inputs[0].values<float>()[0] * call.inputs[1].values<float>()[0];
  return absl::OkStatus();
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const flatgrad::Model model = Square("square");
  const float x[] = {2};
  const flatgrad::Arrays inputs = {{"x", {x, {1}}}};
  Expect(model.inputs()[0].dtype == flatgrad::ElementType::kFloat32 && model.outputs()[0] == "y");
  Expect(First(model.Run(inputs, {{"output", "loss"}}), "loss") == 36);
  Expect(First(model.Grad(inputs, {{"wrt", {"w", "x"}}}), "w") == 24);
  Expect(First(model.Jvp(inputs, inputs), "y") == 6);
  Expect(First(model.Hvp(inputs, inputs), "x") == 36);
  Expect(First(model.WithGradients()->Run(inputs), "w.grad") == 24);
  Expect(First(model.WithWeights({{"w", {x, {1}}}})->Run(inputs), "y") == 4);
  float y[1];
  Expect(model.Run(inputs, {{"into", flatgrad::Arrays{{"y", {y, {1}}}}}}).ok() && y[0] == 6);

  const flatgrad::Cancellation stop;
  stop.Cancel();
  Expect(absl::IsCancelled(model.Run(inputs, {{"cancel", stop}}).status()));
  Expect(absl::IsInvalidArgument(model.Run({}).status()));
  Expect(absl::IsNotFound(flatgrad::LoadArrays("absent.npz").status()));

  const flatgrad::Options sgd = {{"optimizer", "sgd"}, {"lr", 0.0625}, {"freeze", "b"}};
  flatgrad::Trainer trainer = flatgrad::Trainer::Create(model, sgd).value();
  Expect(trainer.Step(inputs).value() == 36 && First(trainer.model()->parameters(), "w") == 1.5);
  const flatgrad::TrainResult trained =
      flatgrad::Train(model, inputs, sgd, [](const flatgrad::Progress& now) {
        return now.lr == 0.0625;
      }).value();
  Expect(!trained.stopped && trained.epochs[0].loss == 36);
  Expect(First(trained.model.parameters(), "w") == 1.5);

  const flatgrad::CustomOp op = {.name = "kept::op", .forward = Squares, .backward = WrongSlope};
  const flatgrad::CheckReport report =
      flatgrad::Check(Square(op.name).WithOp(op).value(), inputs).value();
  Expect(report.faults.size() == 1 && report.faults[0].pattern == "flipped_sign");
  Expect(First(Square("kept::power").WithPlugin(argv[1])->Grad(inputs), "w") == 24);

  const flatgrad::Predictions found =
      flatgrad::Predict(flatgrad::Model::Load("trained.fg").value(), {"table.csv"}).value();
  Expect(found.answers[0].label == "low" && found.answers[1].label == "high");
}

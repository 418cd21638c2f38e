// Loads a model, runs it into the program's own buffer, and takes a gradient.
#include <flatgrad/flatgrad.h>

#include <iostream>
#include <vector>

absl::Status Run() {
  const absl::StatusOr<flatgrad::Model> model = flatgrad::Model::Load("line.json");
  if (!model.ok()) return model.status();

  const std::vector<float> x = {1, 2, 3, 4};
  std::vector<float> y(2);
  const absl::StatusOr<flatgrad::Arrays> results =
      model->Run({{"x", {x, {2, 2}}}}, {{"into", flatgrad::Arrays{{"y", {y, {2}}}}}});
  if (!results.ok()) return results.status();
  std::cout << "y = " << y[0] << ", " << y[1] << "\n";

  const std::vector<float> target = {0, 0};
  const absl::StatusOr<flatgrad::Arrays> gradients =
      model->Grad({{"x", {x, {2, 2}}}, {"target", {target, {2}}}});
  if (!gradients.ok()) return gradients.status();
  const absl::Span<const float> dw = gradients->at("w").values<float>();
  std::cout << "the gradient of w = " << dw[0] << ", " << dw[1] << "\n";

  const bool right = y[0] == -1.5 && y[1] == -2.5 && dw[0] == -9 && dw[1] == -13;
  return right ? absl::OkStatus() : absl::InternalError("the numbers are wrong");
}

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}

// Adds the op y = x^3 with a fault in its partner, lets the debugger find it, and mends it.
#include <flatgrad/flatgrad.h>

#include <iostream>

// The right slope is 3 x^2.
flatgrad::CustomOp Cube(float factor) {
  return {.name = "sample::cube",
          .forward =
              [](const flatgrad::OpCall& call) {
                const absl::Span<const float> x = call.inputs[0].values<float>();
                const absl::Span<float> y = call.outputs[0].mutable_values<float>();
                for (size_t i = 0; i < x.size(); ++i) y[i] = x[i] * x[i] * x[i];
                return absl::OkStatus();
              },
          .backward =
              [factor](const flatgrad::OpCall& call) {
                const absl::Span<const float> x = call.inputs[0].values<float>();
                const absl::Span<const float> upstream = call.inputs[1].values<float>();
                const absl::Span<float> dx = call.outputs[0].mutable_values<float>();
                for (size_t i = 0; i < x.size(); ++i) dx[i] = upstream[i] * factor * x[i] * x[i];
                return absl::OkStatus();
              }};
}

absl::StatusOr<flatgrad::CheckReport> Check(const flatgrad::CustomOp& cube) {
  flatgrad::Builder net;
  net.Input("x", flatgrad::ElementType::kFloat32, {2, 3});
  net.NewParameter("w", flatgrad::ElementType::kFloat32, {3, 4}, "normal");
  net.Apply("sample::cube", {net.Apply("matmul", {"x", "w"})}, {}, "cubed");
  net.Loss(net.Apply("reduce_mean", {net.Apply("softplus", {"cubed"})}));
  absl::StatusOr<flatgrad::Model> model = net.Build();
  if (model.ok()) model = model->WithOp(cube);
  if (!model.ok()) return model.status();
  const float x[] = {0.5, -1, 0.25, 0.75, 0.5, -0.5};
  return flatgrad::Check(*model, {{"x", {x, {2, 3}}}});
}

int main() {
  const absl::StatusOr<flatgrad::CheckReport> faulty = Check(Cube(2));
  const absl::StatusOr<flatgrad::CheckReport> mended = Check(Cube(3));
  if (!faulty.ok() || !mended.ok()) {
    std::cerr << faulty.status() << "\n" << mended.status() << "\n";
    return 1;
  }
  std::cout << "With a slope of 2 x^2:\n" << faulty->text << "\nWith 3 x^2:\n" << mended->text;
  const bool found = faulty->faults.size() == 1 && faulty->faults[0].node == "cubed" &&
                     faulty->faults[0].pattern == "constant_factor";
  return found && mended->faults.empty() ? 0 : 1;
}

// Builds a classifier, trains it on the program's own data, fine-tunes its last layer step by step,
// and saves the results in the folder that its argument names.
#include <flatgrad/flatgrad.h>

#include <cstdlib>
#include <iostream>
#include <random>

template <typename T>
T OrExit(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  std::cerr << result.status() << "\n";
  std::exit(1);
}

flatgrad::Model BuildNetwork() {
  constexpr auto kFloat = flatgrad::ElementType::kFloat32;
  flatgrad::Builder net;
  net.Input("points", kFloat, {-1, 2});
  net.Apply("gemm",
            {"points", net.NewParameter("body/w", kFloat, {2, 32}, "he_uniform"),
             net.NewParameter("body/b", kFloat, {32}, "uniform")},
            {}, "sums");
  net.Output(net.Apply(
      "gemm",
      {net.Apply("relu", {"sums"}), net.NewParameter("head/w", kFloat, {32, 2}, "glorot_uniform"),
       net.NewParameter("head/b", kFloat, {2}, "zeros")},
      {}, "logits"));
  return OrExit(OrExit(net.Build()).WithLoss("cross-entropy"));
}

// Points in a square, labelled by whether they lie within `radius` of its centre.
flatgrad::Arrays MakeData(int64_t count, float radius) {
  std::mt19937 random(count);
  std::uniform_real_distribution<float> place(-1, 1);
  std::vector<float> points;
  std::vector<int64_t> labels;
  for (int64_t sample = 0; sample < count; ++sample) {
    const float x = points.emplace_back(place(random));
    const float y = points.emplace_back(place(random));
    labels.push_back(x * x + y * y < radius * radius ? 1 : 0);
  }
  return {{"points", {std::move(points), {count, 2}}}, {"labels", {std::move(labels), {count}}}};
}

int main(int argc, char** argv) {
  const std::string folder = argc > 1 ? argv[1] : ".";

  const flatgrad::TrainResult trained = OrExit(flatgrad::Train(
      BuildNetwork(), MakeData(2000, 0.8),
      {{"epochs", 10}, {"lr", 0.01}, {"validation_split", 0.2}}, [](const flatgrad::Progress& now) {
        if (now.epoch_done) std::cout << "epoch " << now.epoch << ": " << *now.accuracy << "\n";
        return true;
      }));
  absl::Status saved = trained.model.Save(folder + "/circle.fg");

  // The circle shrinks, and only the last layer follows it.
  const flatgrad::Model shipped = OrExit(flatgrad::Model::Load(folder + "/circle.fg"));
  flatgrad::Trainer trainer =
      OrExit(flatgrad::Trainer::Create(shipped, {{"freeze", "body/*"}, {"lr", 0.02}}));
  const flatgrad::Arrays batch = MakeData(256, 0.5);
  const double first_loss = OrExit(trainer.Step(batch));
  double loss = first_loss;
  for (int step = 0; step < 200; ++step) loss = OrExit(trainer.Step(batch));
  std::cout << "fine-tuning took the loss from " << first_loss << " to " << loss << "\n";
  saved.Update(
      OrExit(trainer.model()).Save(folder + "/head.safetensors", {{"only_trained", true}}));

  if (!saved.ok()) std::cerr << saved << "\n";
  return saved.ok() && trained.epochs.back().accuracy > 0.95 && loss < first_loss / 4 ? 0 : 1;
}

// The time of one call through the C++ API, on a model so small that the call is all there is.
// costs/embedding.py holds Python's against it. It runs in the root of the checkout.
#include <benchmark/benchmark.h>

#include "flatgrad/flatgrad.h"

namespace {

void RunLine(benchmark::State& state) {
  const flatgrad::Model model = flatgrad::Model::Load("samples/line.json").value();
  const flatgrad::Arrays inputs = {{"x", {std::vector<float>{1, 2, 3, 4}, {2, 2}}}};
  while (state.KeepRunning()) benchmark::DoNotOptimize(model.Run(inputs).value());
}
BENCHMARK(RunLine);

}  // namespace

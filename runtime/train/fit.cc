#include "flatgrad/runtime/train/fit.h"

#include <cmath>
#include <numeric>

#include "flatgrad/graph/refusal.h"

namespace flatgrad::runtime {

absl::Status Fit(Trainer& trainer, const Dataset& data, const FitOptions& options,
                 absl::FunctionRef<absl::Status(const Progress&)> report) {
  return Guarded([&] {
    Require(options.batch > 0, "the batch is ", options.batch, ", but must be at least 1.");
    Require(std::isfinite(options.rate) && options.rate >= 0, "the rate is ", options.rate,
            ", but must be finite and not negative.");
    std::vector<int64_t> order(data.size());
    std::iota(order.begin(), order.end(), 0);
    for (int64_t epoch = 1; epoch <= options.epochs; ++epoch) {
      if (options.shuffle) Shuffle(options.seed, epoch, absl::MakeSpan(order));
      double weighted = 0;
      for (int64_t done = 0; done < data.size();) {
        const IntSpan samples = IntSpan(order).subspan(done, options.batch);
        weighted += OrRefuse(trainer.Step(data, samples, options.rate)) * samples.size();
        done += std::ssize(samples);
        OrRefuse(report({epoch, done, weighted / static_cast<double>(done)}));
      }
    }
  });
}

}  // namespace flatgrad::runtime

// What `train` prints: one line on stdout for each epoch and, on a terminal, a bar while it runs.
#pragma once

#include <chrono>

#include "flatgrad/runtime/train/options.h"

namespace flatgrad::cli {

class TrainProgressView {
 public:
  explicit TrainProgressView(TrainOptions& options);  // Sets their callbacks to itself.
  TrainProgressView(const TrainProgressView&) = delete;
  TrainProgressView& operator=(const TrainProgressView&) = delete;
  ~TrainProgressView() { ClearBar(); }

  void ShowEnd(const TrainOutcome& result) const;

 private:
  void ShowStart(const TrainStart& start);
  void ShowStep(const TrainProgress& progress);
  void ShowEpoch(const TrainProgress& progress) const;
  void ClearBar() const;

  const TrainOptions& options_;
  const bool has_bar_;
  int64_t samples_ = 0;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace flatgrad::cli

// What `train` prints: one line on stdout for each epoch and, on a terminal, a bar while it runs.
#pragma once

#include <chrono>

#include "runtime/train/options.h"

namespace flatgrad::cli {

class TrainProgressView {
 public:
  // Sets the callbacks of `options` to itself. Unless it `prints`, it leaves stdout alone.
  TrainProgressView(TrainOptions& options, bool prints);
  TrainProgressView(const TrainProgressView&) = delete;
  TrainProgressView& operator=(const TrainProgressView&) = delete;
  ~TrainProgressView() { ClearBar(); }

  // If stdout takes no more, it warns once, and the run goes on unseen.
  void Show(absl::string_view lines);
  void ShowEnd(const TrainOutcome& result);

 private:
  void ShowStart(const TrainStart& start);
  void ShowStep(const TrainProgress& progress);
  void ShowEpoch(const TrainProgress& progress);
  void ClearBar() const;

  const TrainOptions& options_;
  const bool has_bar_;
  bool can_print_;
  int64_t samples_ = 0;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace flatgrad::cli

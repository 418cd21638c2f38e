// The flags that say how a model is trained.
#pragma once

#include "cli/command_line.h"
#include "runtime/train/options.h"

namespace flatgrad::cli {

class TrainFlags {
 public:
  void Declare(Flags& flags);
  TrainOptions Options() const;

 private:
  void DeclareOptimizer(Flags& flags);
  void DeclareRecords(Flags& flags);

  TrainOptions options_;
  // Those whose form differs from their option's.
  bool keep_order_ = false;
  bool training_mode_ = false;
  bool inference_mode_ = false;
  int64_t batch_ = 0;
  int64_t warmup_steps_ = -1;
  int64_t decay_steps_ = 0;
  int64_t decay_epochs_ = 0;
  std::optional<double> clip_value_;
  std::optional<double> clip_norm_;
  std::optional<double> validation_split_;
  std::optional<double> checkpoint_seconds_;
  std::string best_by_;
};

}  // namespace flatgrad::cli

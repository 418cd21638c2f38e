// The files that a run keeps as it goes: its metrics, its report and its checkpoint. Internal.
//
// None of them is worth the model, so once they are open, a write that fails only warns.
#pragma once

#include <chrono>
#include <optional>

#include "io/files/output_file.h"
#include "io/runs/checkpoint_file.h"

namespace flatgrad::runtime {

class Records {
 public:
  // Refuses (refusal.h) a checkpoint that another run is using. `options` and `warnings` must
  // outlive this. Peers other than rank 0 write nothing.
  Records(const TrainOptions& options, Warnings& warnings);

  // Replaces what an earlier run left in the metrics, or refuses.
  void Open();

  // Adds the epochs that are new. The page is renewed once a second at most, unless `at_end`.
  void Show(const RunPlace& place, int64_t best_epoch, bool at_end);

  bool CheckpointIsDue(int64_t step) const;
  // `make` is called only if there is a checkpoint to write.
  absl::Status Save(absl::FunctionRef<Checkpoint()> make);
  void WarnOfCheckpoint(const absl::Status& saved);

 private:
  using Clock = std::chrono::steady_clock;

  // Warns, unless the last write of that file failed too.
  void Note(const absl::Status& status, bool& is_failing, const char* consequence);

  const TrainOptions& options_;
  Warnings& warnings_;
  const bool writes_;
  // Absolute, since the host may change its working folder meanwhile.
  const std::string report_;
  const std::string checkpoint_;
  std::optional<PathLock> lock_;
  std::optional<LogFile> metrics_;
  size_t lines_written_ = 0;
  bool metrics_failed_ = false;
  bool report_fails_ = false;
  bool checkpoint_fails_ = false;
  Clock::time_point last_report_;
  Clock::time_point last_save_;
};

}  // namespace flatgrad::runtime

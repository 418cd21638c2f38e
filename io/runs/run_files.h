// A run's records (records.h) as files: its metrics, its report and its checkpoint. Internal.
#pragma once

#include <chrono>

#include "io/files/output_file.h"
#include "runtime/peers/peers.h"
#include "runtime/train/records/records.h"

namespace flatgrad::runtime {

// An empty one writes nothing.
struct RunPaths {
  std::string metrics;     // JSON Lines, one for each epoch.
  std::string report;      // An HTML page that plots the losses.
  std::string checkpoint;  // Resumed from if it exists. Another run that uses it is refused.
};

class RunFiles : public Records {
 public:
  // Opens nothing yet. Only rank 0 of `peers`, which may be null, reads and writes.
  RunFiles(RunPaths paths, Peers* peers, Privacy of_checkpoint = Privacy::kUsual);

  bool keeps_checkpoint() const override { return !paths_.checkpoint.empty(); }
  std::optional<Checkpoint> FindCheckpoint() override;
  void AboutCheckpoint(absl::FunctionRef<void()> work) const override;
  void Open() override;
  // The page is renewed once a second at most, unless `at_end`.
  void Show(const RunPlace& place, int64_t best_epoch, bool at_end, Warnings& warnings) override;
  void Save(const Checkpoint& checkpoint, bool at_stop, Warnings& warnings) override;

 private:
  using Clock = std::chrono::steady_clock;

  const RunPaths paths_;
  Peers& peers_;
  const Privacy privacy_;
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
};

// checkpoint_file.cc: a run on disk (see docs/file-format.md). A failure is refused (refusal.h).
void WriteCheckpoint(const Checkpoint& checkpoint, ByteSink sink);  // It must have a model.
bool LooksLikeCheckpoint(absl::string_view bytes);
bool IsCheckpointFile(const std::string& path);
Checkpoint ReadCheckpoint(const SharedBytes& bytes);  // Its tensors share `bytes`.

// history_page.cc: one self-contained HTML page.
std::string HistoryPage(const RunPlace& place, int64_t best_epoch);

}  // namespace flatgrad::runtime

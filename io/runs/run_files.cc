#include "io/runs/run_files.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "base/about.h"
#include "runtime/peers/peers.h"

namespace flatgrad::runtime {
namespace {

constexpr std::chrono::seconds kBetweenReports{1};

std::string Absolute(const std::string& path) {
  std::error_code error;
  return std::filesystem::absolute(path, error);
}

}  // namespace

Records::Records(const TrainOptions& options, Warnings& warnings)
    : options_(options),
      warnings_(warnings),
      writes_(options.peers == nullptr || options.peers->rank() == 0),
      report_(Absolute(options.report)),
      checkpoint_(Absolute(options.checkpoint)) {
  if (!writes_ || options.checkpoint.empty()) return;
  About("checkpoint " + options.checkpoint, [&] { lock_.emplace(options.checkpoint); });
}

void Records::Open() {
  if (writes_ && !options_.metrics.empty()) {
    About(options_.metrics, [&] { metrics_.emplace(options_.metrics); });
  }
  last_save_ = Clock::now();
}

void Records::Show(const RunPlace& place, int64_t best_epoch, bool at_end) {
  for (; metrics_ && !metrics_failed_ && lines_written_ < place.epochs.size(); ++lines_written_) {
    const std::string line = MetricsLine(place.epochs[lines_written_]);
    Note(Within(options_.metrics, Guarded([&] { metrics_->Write(line); })), metrics_failed_,
         "The run goes on without its metrics.");
  }
  if (!writes_ || report_.empty()) return;
  // A stream takes one page only, since it cannot be replaced.
  if (!at_end && (Clock::now() - last_report_ < kBetweenReports || IsStream(report_))) {
    return;
  }
  Note(
      Guarded([&] { WriteReport(report_, place.epochs, place.curve, place.now.step, best_epoch); }),
      report_fails_, "The report lacks the latest epochs.");
  last_report_ = Clock::now();
}

bool Records::CheckpointIsDue(int64_t step) const {
  return (options_.checkpoint_steps > 0 && step % options_.checkpoint_steps == 0) ||
         (options_.checkpoint_seconds > 0 &&
          Clock::now() - last_save_ >= std::chrono::duration<double>(options_.checkpoint_seconds));
}

absl::Status Records::Save(absl::FunctionRef<Checkpoint()> make) {
  if (!lock_) return absl::OkStatus();
  absl::Status status = Within("checkpoint " + options_.checkpoint,
                               Guarded([&] { SaveCheckpoint(make(), checkpoint_); }));
  last_save_ = Clock::now();
  return status;
}

void Records::WarnOfCheckpoint(const absl::Status& saved) {
  Note(saved, checkpoint_fails_, "Any earlier one is intact, and the run goes on.");
}

void Records::Note(const absl::Status& status, bool& is_failing, const char* consequence) {
  if (!status.ok() && !is_failing) {
    absl::string_view message = status.message();
    if (absl::EndsWith(message, ".")) message.remove_suffix(1);
    warnings_.push_back(absl::StrCat(message, ". ", consequence));
  }
  is_failing = !status.ok();
}

}  // namespace flatgrad::runtime

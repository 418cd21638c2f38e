#include "io/runs/run_files.h"

#include <cmath>
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/about.h"
#include "io/files/input_file.h"
#include "io/files/json.h"
#include "io/files/paths.h"
#include "io/files/text.h"

namespace flatgrad::runtime {
namespace {

constexpr std::chrono::seconds kBetweenReports{1};

// JSON has no NaN.
std::string Field(const std::string& name, std::optional<double> value) {
  if (!value) return "";
  return absl::StrCat(", ", JsonText(Json(name)), ": ",
                      std::isfinite(*value) ? absl::StrFormat("%.12g", *value) : "null");
}

std::string MetricsLine(const TrainProgress& epoch) {
  std::string own;
  for (const auto& [name, number] : epoch.metrics) own += Field(name, number);
  if (!own.empty()) own = absl::StrCat(", \"metrics\": {", own.substr(2), "}");
  return absl::StrCat("{\"epoch\": ", epoch.epoch, ", \"step\": ", epoch.step,
                      Field("loss", epoch.loss), Field("validation_loss", epoch.validation_loss),
                      Field("accuracy", epoch.accuracy), Field("lr", epoch.rate),
                      Field("seconds", epoch.seconds), own, "}\n");
}

// Warns, unless the last write of that file failed too.
void Note(const absl::Status& status, bool& is_failing, const char* consequence,
          Warnings& warnings) {
  if (!status.ok() && !is_failing) {
    warnings.push_back(absl::StrCat(absl::StripSuffix(status.message(), "."), ". ", consequence));
  }
  is_failing = !status.ok();
}

}  // namespace

RunFiles::RunFiles(RunPaths paths, Peers* peers, Privacy of_checkpoint)
    : paths_(std::move(paths)),
      peers_(OrAlone(peers)),
      privacy_(of_checkpoint),
      report_(Absolute(paths_.report)),
      checkpoint_(Absolute(paths_.checkpoint)) {}

std::optional<Checkpoint> RunFiles::FindCheckpoint() {
  const std::string& path = paths_.checkpoint;
  if (peers_.rank() == 0 && !path.empty())
    About("checkpoint " + path, [&] { lock_.emplace(path); });
  std::optional<Checkpoint> found;
  AboutCheckpoint([&] {
    std::optional<SharedBytes> bytes;
    if (lock_ && Exists(path)) {
      Require(IsFile(path), "it is not a file.");
      bytes = ReadFile(path);
    }
    bytes = FromRankZero(peers_, std::move(bytes));
    if (bytes) found = ReadCheckpoint(*bytes);
  });
  return found;
}

void RunFiles::AboutCheckpoint(absl::FunctionRef<void()> work) const {
  const absl::Status status = GuardedStatus(work);
  if (status.ok() || !keeps_checkpoint()) return OrRefuse(status);
  RefuseWith(status.code(),
             absl::StrCat("checkpoint ", paths_.checkpoint, ": ", status.message(),
                          " It is left as it is. To start anew, name another path."));
}

void RunFiles::Open() {
  if (peers_.rank() != 0 || paths_.metrics.empty()) return;
  About(paths_.metrics, [&] { metrics_.emplace(paths_.metrics); });
}

void RunFiles::Show(const RunPlace& place, int64_t best_epoch, bool at_end, Warnings& warnings) {
  for (; metrics_ && !metrics_failed_ && lines_written_ < place.epochs.size(); ++lines_written_) {
    const std::string line = MetricsLine(place.epochs[lines_written_]);
    Note(Within(paths_.metrics, Guarded([&] { metrics_->Write(line); })), metrics_failed_,
         "The run goes on without its metrics.", warnings);
  }
  if (peers_.rank() != 0 || report_.empty()) return;
  // A stream takes one page only, since it cannot be replaced.
  if (!at_end && (Clock::now() - last_report_ < kBetweenReports || IsStream(report_))) return;
  Note(Guarded([&] { SaveText(HistoryPage(place, best_epoch), report_); }), report_fails_,
       "The report lacks the latest epochs.", warnings);
  last_report_ = Clock::now();
}

void RunFiles::Save(const Checkpoint& checkpoint, bool at_stop, Warnings& warnings) {
  if (!lock_) return;
  const auto write = [&](ByteSink sink) { WriteCheckpoint(checkpoint, sink); };
  const absl::Status saved = Within("checkpoint " + paths_.checkpoint,
                                    Guarded([&] { WriteFile(checkpoint_, {privacy_}, write); }));
  if (at_stop && !saved.ok()) RefuseWith(absl::StatusCode::kDataLoss, saved.message());
  Note(saved, checkpoint_fails_, "Any earlier one is intact, and the run goes on.", warnings);
}

}  // namespace flatgrad::runtime

#include "cli/train_progress.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/refusal.h"
#include "cli/console.h"
#include "runtime/peers/peers.h"

namespace flatgrad::cli {

TrainProgressView::TrainProgressView(TrainOptions& options, bool prints)
    : options_(options), has_bar_(CanShowStatus()), can_print_(prints) {
  options.on_warning = [this](const std::string& warning) {
    ClearBar();
    Warn({warning});
  };
  options.on_start = [this](const TrainStart& start) { ShowStart(start); };
  options.on_step = [this](const TrainProgress& progress) {
    ShowStep(progress);
    return true;
  };
  options.on_epoch = [this](const TrainProgress& progress) {
    ShowEpoch(progress);
    return true;
  };
}

void TrainProgressView::Show(absl::string_view lines) {
  if (!can_print_) return;
  const absl::Status status = Guarded([&] { Print(lines); });
  can_print_ = status.ok();
  if (!can_print_) Warn({absl::StrCat(status.message(), ". The run goes on without its log.")});
}

void TrainProgressView::ShowStart(const TrainStart& start) {
  samples_ = start.samples;
  std::string text = absl::StrCat("training ", WithCommas(start.weights), " weights on ",
                                  WithCommas(start.samples), " samples");
  if (options_.validation_split > 0)
    absl::StrAppend(&text, ", with ", WithCommas(start.validation_samples), " held out");
  if (start.slice_size > 0)
    absl::StrAppend(&text, ", in slices of the model's fixed batch of ", start.slice_size);
  if (options_.peers != nullptr) absl::StrAppend(&text, ", on ", options_.peers->size(), " ranks");
  absl::StrAppend(&text, " (", start.optimizer, ")\n");
  if (!start.fine_tuning.empty()) {
    absl::StrAppend(&text, "chosen for a pretrained model: ", start.fine_tuning, "\n");
  }
  if (start.resumed_steps > 0) {
    absl::StrAppend(&text, "resuming from ", options_.checkpoint, " after step ",
                    WithCommas(start.resumed_steps), "\n");
  }
  Show(text);
}

void TrainProgressView::ShowStep(const TrainProgress& progress) {
  constexpr int64_t kBarWidth = 24;
  constexpr std::chrono::milliseconds kBetweenDraws{100};
  if (!has_bar_ || std::chrono::steady_clock::now() < next_draw_) return;
  next_draw_ = std::chrono::steady_clock::now() + kBetweenDraws;
  const double part = static_cast<double>(progress.samples) / static_cast<double>(samples_);
  const std::string bar(kBarWidth * progress.samples / samples_, '#');
  ShowStatus(absl::StrFormat("epoch %d/%d  [%-*s] %3.0f%%  loss %.4g  %.0f s left", progress.epoch,
                             options_.epochs, static_cast<int>(kBarWidth), bar, 100 * part,
                             progress.loss, progress.seconds * (1 - part) / part));
}

void TrainProgressView::ShowEpoch(const TrainProgress& progress) {
  std::string line =
      absl::StrFormat("epoch %d/%d  loss %#.4g", progress.epoch, options_.epochs, progress.loss);
  if (progress.validation_loss)
    absl::StrAppendFormat(&line, "  validation loss %#.4g", *progress.validation_loss);
  if (progress.accuracy)
    absl::StrAppendFormat(&line, "  accuracy %.2f%%", 100 * *progress.accuracy);
  ClearBar();
  Show(absl::StrFormat("%s  %.2f s\n", line, progress.seconds));
}

void TrainProgressView::ShowEnd(const TrainOutcome& result) {
  ClearBar();
  if (result.end == TrainEnd::kStopped) {
    const std::string& checkpoint = options_.checkpoint;
    return Show(absl::StrCat("stopped after step ", WithCommas(result.steps),
                             checkpoint.empty() ? "" : "; the same command resumes from ",
                             checkpoint, "\n"));
  }
  if (!result.failure.ok()) Show(absl::StrCat("ended after step ", WithCommas(result.steps), "\n"));
  if (result.end == TrainEnd::kOutOfPatience) {
    Show(absl::StrCat("stopping early: no epoch has been better than epoch ", result.best_epoch,
                      "\n"));
  }
  if (options_.keep_best && result.best_epoch > 0)
    Show(absl::StrCat("keeping the weights of epoch ", result.best_epoch, "\n"));
}

void TrainProgressView::ClearBar() const {
  if (has_bar_) ShowStatus("");
}

}  // namespace flatgrad::cli

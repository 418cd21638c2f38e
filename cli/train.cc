// `train` on the terminal: a line on stdout for each epoch, a bar while it runs, and signals that
// stop it between two steps.
#include <chrono>

#include "absl/strings/str_cat.h"
#include "api/cpp/progress_text.h"
#include "cli/stop_signals.h"
#include "cli/verbs.h"

namespace flatgrad::cli {
namespace {

class Terminal : public api::TrainingWatcher {
 public:
  explicit Terminal(bool has_checkpoint) : has_checkpoint_(has_checkpoint) {}

  void OnOtherRank() override { Mute(); }

  void OnDataOpen(bool saves_to_stdout) override {
    has_bar_ = CanShowStatus();
    can_print_ = !saves_to_stdout;  // Its lines would spoil the model.
    if (has_checkpoint_) CatchStopSignals(/*insists=*/true);
  }

  // If stdout takes no more, it warns once, and the run goes on unseen.
  void OnLines(absl::string_view lines) override {
    if (has_bar_) ShowStatus("");
    if (!can_print_) return;
    const absl::Status status = api::Attempt([&] { Print(lines); });
    can_print_ = status.ok();
    if (!can_print_) Warn({absl::StrCat(status.message(), ". The run goes on without its log.")});
  }

  void OnProgress(const Progress& now) override {
    if (now.epoch_done) return OnLines(api::EpochLineOf(now) + "\n");
    // With no checkpoint there is nothing to save before this, so a signal ended the process at
    // once.
    if (now.step == 1 && !has_checkpoint_) CatchStopSignals(/*insists=*/false);
    if (has_bar_) ShowBar(now);
  }

  void OnError(const absl::Status& error) override { ReportError(error); }

 private:
  void ShowBar(const Progress& now) {
    constexpr std::chrono::milliseconds kBetweenDraws{100};
    if (std::chrono::steady_clock::now() < next_draw_) return;
    next_draw_ = std::chrono::steady_clock::now() + kBetweenDraws;
    ShowStatus(api::BarOf(now));
  }

  const bool has_checkpoint_;
  bool has_bar_ = false;
  bool can_print_ = true;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace

ExitStatus Train(const api::Invocation& given) {
  api::Invocation invocation = given;
  invocation.options.emplace("cancel", StopOfSignals());
  Terminal terminal(invocation.options.contains("checkpoint"));
  const api::TrainingEnd end = api::TrainModel(invocation, terminal);
  if (end == api::TrainingEnd::kStopped) EndByStopSignal();
  return end == api::TrainingEnd::kSaved ? kDone : kBadInput;
}

}  // namespace flatgrad::cli

// A run's report: plots as inline SVG, and a table. It holds numbers only, and no script.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "io/runs/run_files.h"

namespace flatgrad::runtime {
namespace {

constexpr char kHead[] = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>flatgrad training</title>
<style>
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { max-width: 760px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.1em; margin: 1.5em 0 .3em } h2 span { font-weight: 400; margin-left: 1em }
text { fill: currentColor; font-size: 12px } line { stroke: #8884 }
polyline { fill: none; stroke-width: 1.8 }
table { border-collapse: collapse; width: 100%; margin-top: 2em; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .2em .6em; border-bottom: 1px solid #8884 }
.best { font-weight: 700 }
</style>
<h1>Training</h1>
)";

constexpr double kLeft = 64;  // The plot's area, in an SVG of 760 by 280.
constexpr double kRight = 740;
constexpr double kTop = 10;
constexpr double kBottom = 240;
constexpr size_t kMostDots = 100;

struct Series {
  const char* name;
  const char* colour;
  std::vector<std::pair<double, double>> points;  // Step and value.

  void Add(double step, std::optional<double> value) {
    if (value && std::isfinite(*value)) points.emplace_back(step, *value);
  }
};

// A range widened to round numbers.
struct Axis {
  Axis(double least, double most) {
    const double span = std::max({most - least, std::abs(most) * 1e-3, 1e-30});
    const double power = std::pow(10, std::floor(std::log10(span / 4)));
    const double digit = span / 4 / power;
    tick = power * (digit > 5 ? 10 : digit > 2 ? 5 : digit > 1 ? 2 : 1);
    low = std::floor(least / tick) * tick;
    ticks = static_cast<int>(std::fmin(std::fmax(std::ceil((most - low) / tick), 1), 10));
  }
  double Place(double value, double from, double to) const {
    return from + (to - from) * (value - low) / (tick * ticks);
  }

  double low;
  double tick;
  int ticks;
};

std::string Grid(const Axis& across, const Axis& up) {
  std::string svg;
  for (int index = 0; index <= up.ticks; ++index) {
    const double value = up.low + index * up.tick;
    const double y = up.Place(value, kBottom, kTop);
    absl::StrAppendFormat(&svg,
                          R"(<line x1="%g" x2="%g" y1="%.1f" y2="%.1f"/>)"
                          R"(<text x="%g" y="%.1f" text-anchor="end">%.5g</text>)",
                          kLeft, kRight, y, y, kLeft - 8, y + 4, value);
  }
  for (int index = 0; index <= across.ticks; ++index) {
    const double step = index * across.tick;
    absl::StrAppendFormat(&svg, R"(<text x="%.1f" y="%g" text-anchor="middle">%.0f</text>)",
                          across.Place(step, kLeft, kRight), kBottom + 18, step);
  }
  return svg +
         absl::StrFormat(R"(<text x="%g" y="%g">step</text>)", (kLeft + kRight) / 2, kBottom + 36);
}

std::string Plot(const char* title, absl::Span<const Series> lines, int64_t steps) {
  std::string html = absl::StrCat("<h2>", title);
  std::vector<double> values;
  for (const Series& line : lines) {
    for (const auto& [step, value] : line.points) values.push_back(value);
    if (line.points.empty() || lines.size() == 1) continue;
    absl::StrAppendFormat(&html, R"(<span><b style="color:%s">&#9679;</b> %s</span>)", line.colour,
                          line.name);
  }
  if (values.empty()) return "";
  const Axis across(0, static_cast<double>(std::max<int64_t>(steps, 4)));
  const Axis up(std::ranges::min(values), std::ranges::max(values));
  absl::StrAppend(&html, "</h2>\n<svg viewBox=\"0 0 760 280\" role=\"img\" aria-label=\"", title,
                  "\">", Grid(across, up));
  for (const Series& line : lines) {
    std::string points;
    std::string dots;
    for (const auto& [step, value] : line.points) {
      const double x = across.Place(step, kLeft, kRight);
      const double y = up.Place(value, kBottom, kTop);
      absl::StrAppendFormat(&points, "%.1f,%.1f ", x, y);
      if (line.points.size() > kMostDots) continue;
      absl::StrAppendFormat(
          &dots,
          R"(<circle cx="%.1f" cy="%.1f" r="3" fill="%s"><title>%s, step %.0f: %.5g</title></circle>)",
          x, y, line.colour, line.name, step, value);
    }
    absl::StrAppendFormat(&html, "\n<polyline stroke=\"%s\" points=\"%s\"/>%s", line.colour, points,
                          dots);
  }
  return html + "</svg>\n";
}

std::string Table(absl::Span<const TrainProgress> epochs, int64_t best_epoch) {
  std::string html =
      "<table><tr><th>Epoch<th>Step<th>Loss<th>Validation loss<th>Accuracy<th>Rate<th>Seconds\n";
  for (const TrainProgress& epoch : epochs) {
    absl::StrAppendFormat(
        &html, "<tr%s><td>%d<td>%d<td>%#.4g<td>%s<td>%s<td>%.3g<td>%.2f\n",
        epoch.epoch == best_epoch ? R"( class="best" title="the best epoch")" : "", epoch.epoch,
        epoch.step, epoch.loss,
        epoch.validation_loss ? absl::StrFormat("%#.4g", *epoch.validation_loss) : "",
        epoch.accuracy ? absl::StrFormat("%.2f%%", 100 * *epoch.accuracy) : "", epoch.rate,
        epoch.seconds);
  }
  return html + "</table>\n";
}

}  // namespace

std::string HistoryPage(const RunPlace& place, int64_t best_epoch) {
  const auto& [now, epochs, curve] = place;
  const int64_t steps = now.step;
  Series losses[] = {
      {"steps", "#9bbbd9"}, {"mean of an epoch", "#1f6fb2"}, {"validation", "#d9711a"}};
  Series accuracy{"accuracy", "#d9711a"};
  Series rate{"rate", "#1f6fb2"};
  for (int64_t index = 0; index < std::ssize(curve.sums); ++index) {
    const auto count = static_cast<double>(std::min(curve.stride, steps - index * curve.stride));
    losses[0].Add(static_cast<double>(index * curve.stride) + count, curve.sums[index] / count);
  }
  for (const TrainProgress& epoch : epochs) {
    const auto step = static_cast<double>(epoch.step);
    losses[1].Add(step, epoch.loss);
    losses[2].Add(step, epoch.validation_loss);
    if (epoch.accuracy) accuracy.Add(step, 100 * *epoch.accuracy);
    rate.Add(step, epoch.rate);
  }
  return absl::StrCat(kHead, Plot("Loss", losses, steps),
                      Plot("Validation accuracy, %", {accuracy}, steps),
                      Plot("Learning rate at each epoch's end", {rate}, steps),
                      Table(epochs, best_epoch), "</html>\n");
}

}  // namespace flatgrad::runtime

#include "graph/preparation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "base/wording.h"
#include "graph/elements.h"
#include "graph/text_input.h"

namespace flatgrad {
namespace {

struct NamedScaling {
  const char* name;
  const char* phrase;
  double mean[3];  // As parts of the full range, as is the deviation.
  double deviation[3];
};

constexpr NamedScaling kScalings[] = {
    {"imagenet", "ImageNet's scaling", {0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}},
    {"unit", "levels from 0 to 1", {0, 0, 0}, {1, 1, 1}},
    {"signed", "levels from -1 to 1", {0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}},
    {"none", "levels as they are", {0, 0, 0}, {1.0 / 255, 1.0 / 255, 1.0 / 255}},
};

const NamedScaling* Recognised(const LevelScaling& scaling) {
  const auto is_near = [](double a, double b) { return std::abs(a - b) < 1e-4; };
  for (const NamedScaling& named : kScalings) {
    const auto known = LevelScaling::Named(named.name, scaling.channels());
    if (known && std::ranges::equal(known->mean, scaling.mean, is_near) &&
        std::ranges::equal(known->deviation, scaling.deviation, is_near)) {
      return &named;
    }
  }
  return nullptr;
}

std::string Describe(const Framing& framing) {
  if (framing.resizing == Resizing::kNone) return "cut from the middle";
  const std::string filter =
      absl::StrCat(" (", kFilterNames[static_cast<int>(framing.filter)], ")");
  if (framing.height == 0) return "stretched" + filter;
  return absl::StrCat(
      "cut from the middle after ",
      framing.resizing == Resizing::kCover ? "resizing to cover " : "stretching to ", framing.width,
      " by ", framing.height, filter);
}

std::string Describe(const LevelScaling& scaling, bool blue_first) {
  const NamedScaling* named = Recognised(scaling);
  return absl::StrCat(blue_first ? "blue first, with " : "with ",
                      named != nullptr
                          ? named->phrase
                          : absl::StrCat("mean ", absl::StrJoin(scaling.mean, "/"),
                                         " and deviation ", absl::StrJoin(scaling.deviation, "/")));
}

std::string Describe(const PublishedPictures& published) {
  if (!published.obstacle.empty()) return "cannot be prepared as published: " + published.obstacle;
  return absl::StrCat(published.height == 0
                          ? "in proportion"
                          : absl::StrCat(published.width, " by ", published.height, ", ",
                                         Describe(published.framing)),
                      ", ", Describe(published.scaling, published.blue_first));
}

std::string Describe(const ColumnInput& input, bool takes_labels, bool from_folders) {
  const std::vector<std::string>& classes = input.features[0].words;
  const bool has_classes = takes_labels && !classes.empty();
  std::vector<std::string> names;
  for (const Feature& feature : input.features) names.push_back(feature.column);
  names.erase(std::unique(names.begin(), names.end()), names.end());  // The parts of one column.
  std::string columns = (names.size() == 1 ? "column " : "columns ") + QuotedList(names);
  if (has_classes) {
    return absl::StrCat(classes.size(), " classes (", QuotedList(classes), ") from ",
                        from_folders ? "the folders" : columns);
  }
  const auto is_number = [](const Feature& feature) { return feature.words.empty(); };
  if (std::ranges::none_of(input.features, is_number)) return columns;
  const bool is_scaled = std::ranges::any_of(input.features, &Feature::is_scaled);
  return columns + (is_scaled ? ", scaled to mean 0 and deviation 1" : ", unscaled");
}

}  // namespace

TensorType ColumnInput::Batch(int64_t samples) const { return Stacked(sample, samples); }

std::optional<LevelScaling> LevelScaling::Named(absl::string_view name, int64_t channels) {
  const auto* named = std::ranges::find(kScalings, name, &NamedScaling::name);
  if (named == std::end(kScalings) || (channels == 1 && named->mean[0] != named->mean[1])) {
    return std::nullopt;
  }
  LevelScaling scaling;
  for (int64_t channel = 0; channel < channels; ++channel) {
    scaling.mean.push_back(named->mean[channel] * 255);
    scaling.deviation.push_back(named->deviation[channel] * 255);
  }
  return scaling;
}

std::string LevelScaling::Name() const {
  const NamedScaling* named = Recognised(*this);
  return named != nullptr ? named->name : "standard";
}

absl::Span<const Feature> Preparation::targets() const {
  const auto found = columns.find(labels);
  return found == columns.end() ? absl::Span<const Feature>() : found->second.features;
}

void Preparation::ForgetLabels() {
  columns.erase(labels);
  labels.clear();
}

std::string Describe(const PictureInput& picture) {
  return absl::StrCat(picture.scaling.channels() == 1 ? "grey" : "colour", " pictures of ",
                      picture.width, " by ", picture.height, ", ", Describe(picture.framing), ", ",
                      Describe(picture.scaling, picture.blue_first));
}

std::vector<SignatureLine> Lines(const Preparation& preparation) {
  std::vector<SignatureLine> lines;
  if (preparation.text) lines = Lines(*preparation.text);
  if (const auto& picture = preparation.picture) {
    lines.push_back({picture->name, Describe(*picture), picture->basis});
  }
  if (const auto& published = preparation.published) {
    lines.push_back({"pictures", Describe(*published), published->basis});
  }
  for (const auto& [name, input] : preparation.columns) {
    lines.push_back({name,
                     Describe(input, name == preparation.labels, preparation.picture.has_value()),
                     input.basis});
  }
  std::ranges::stable_partition(
      lines, [&](const SignatureLine& line) { return line.subject != preparation.labels; });
  return lines;
}

}  // namespace flatgrad

#include "io/models/beside/processors.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/refusal.h"

namespace flatgrad {
namespace {

constexpr double kMaxSide = 1 << 13;

// A configuration leaves out what is its processor's default. These are ViT's, as of transformers
// 5.27. Fields that transformers does not have start with "our".
constexpr char kCommonDefaults[] = R"({
    "do_resize": true, "size": 224, "default_to_square": true, "resample": 2, "crop_size": 224,
    "do_rescale": true, "rescale_factor": 0.00392156862745098,
    "do_normalize": true, "image_mean": 0.5, "image_std": 0.5})";
constexpr char kImageNetLevels[] =
    R"({"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]})";
constexpr char kClipLevels[] = R"({"image_mean": [0.48145466, 0.4578275, 0.40821073],
                                   "image_std": [0.26862954, 0.26130258, 0.27577711]})";
constexpr char kCropsShortestEdge[] = R"({"default_to_square": false, "do_center_crop": true})";
constexpr char kBicubic[] = R"({"resample": 3})";

constexpr char kTimmDefaults[] = R"({
    "input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.875,
    "crop_mode": "center", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]})";

struct Processor {
  const char* names;  // The starts of processors' names, and of the types of models that use them.
  std::array<const char*, 4> defaults;
};

constexpr Processor kProcessors[] = {
    {"vit swin", {}},
    {"convnext resnet regnet cvt",
     {kBicubic, R"({"size": 384, "default_to_square": false, "crop_pct": 0.875,
                    "our_crops_below": 384})"}},
    {"clip chineseclip bit dinov2 focalnet hiera", {kBicubic, kCropsShortestEdge, kClipLevels}},
    {"mobilenet", {kCropsShortestEdge, R"({"size": 256})"}},
    {"mobilevit",
     {kBicubic, kCropsShortestEdge,
      R"({"crop_size": 256, "do_normalize": false, "do_flip_channel_order": true})"}},
    {"levit", {kBicubic, kCropsShortestEdge, kImageNetLevels, R"({"our_enlargement": 256})"}},
    {"poolformer",
     {kBicubic, kCropsShortestEdge, kImageNetLevels, R"({"crop_pct": 0.9, "our_crops": true})"}},
    {"deit", {kBicubic, R"({"size": 256, "do_center_crop": true})"}},
    {"beit data2vec siglip", {kBicubic}},
    {"efficientnet", {kBicubic, R"({"size": 346, "crop_size": 289, "include_top": true})"}},
    {"dpt", {kBicubic, R"({"size": 384})"}},
    {"blip", {kBicubic, kClipLevels, R"({"size": 384})"}},
    {"owlvit", {kBicubic, kClipLevels, R"({"size": 768})"}},
    {"pvt", {kBicubic, kImageNetLevels}},
    {"dinov3", {kImageNetLevels}},
    {"segformer", {kImageNetLevels, R"({"size": 512})"}},
    // These pad only to make the pictures of a batch equal in size.
    {"detr conditionaldetr deformabledetr tabletransformer yolos",
     {kImageNetLevels, R"({"size": 800, "max_size": 1333, "default_to_square": false,
                           "our_pads_batches": true})"}},
    {"perceiver", {R"({"our_unknown": true})"}},  // It crops in proportion, before it resizes.
};

// Steps that we take, or that leave the pixels as they are.
constexpr absl::string_view kKnownSteps[] = {"do_resize",
                                             "do_center_crop",
                                             "do_rescale",
                                             "do_normalize",
                                             "do_convert_rgb",
                                             "do_reduce_labels",
                                             "do_flip_channel_order",
                                             "do_convert_annotations"};

// A null stands for the default.
Json Overlaid(Json defaults, const Json& config) {
  for (const auto& [field, value] : config.items()) {
    if (!value.is_null()) defaults[field] = value;
  }
  return defaults;
}

Json WithDefaults(const Json& config, std::string name) {
  std::erase_if(name, [](char letter) { return !absl::ascii_isalnum(letter); });
  Json all = Json::parse(kCommonDefaults);
  const auto* processor = std::ranges::find_if(kProcessors, [&](const Processor& known) {
    const std::vector<absl::string_view> starts = absl::StrSplit(known.names, ' ');
    return std::ranges::any_of(starts,
                               [&](auto start) { return absl::StartsWithIgnoreCase(name, start); });
  });
  if (processor == std::end(kProcessors)) {
    all["our_unknown"] = !name.empty() && !config.contains("size");
    return Overlaid(all, config);
  }
  for (const char* defaults : processor->defaults) {
    if (defaults != nullptr) all.update(Json::parse(defaults));
  }
  return Overlaid(all, config);
}

int64_t Side(double pixels) {
  Require(pixels >= 1 && pixels <= kMaxSide, "it has a size of ", pixels, " pixels");
  return static_cast<int64_t>(pixels);
}

// Of one number, a list of both, or an object.
std::pair<int64_t, int64_t> HeightAndWidth(const Json& size) {
  if (size.is_number()) return {Side(size), Side(size)};
  if (size.is_array()) return {Side(size.at(0)), Side(size.at(1))};
  Require(size.contains("height"), "it gives its size in a form that flatgrad does not follow");
  return {Side(size.at("height")), Side(size.at("width"))};
}

void Enlarge(double part_kept, Framing& framing) {
  framing.height = Side(static_cast<double>(framing.height) / part_kept);
  framing.width = Side(static_cast<double>(framing.width) / part_kept);
}

std::vector<double> ForEachChannel(const Json& numbers, size_t channels) {
  std::vector<double> each = numbers.is_array() ? numbers : Json::array({numbers});
  if (each.size() == 1) each.assign(channels, double{each[0]});
  Require(each.size() == channels && (channels == 1 || channels == 3),
          "its means and deviations are not for 1 or 3 channels");
  return each;
}

// For (level * factor - mean) / deviation.
LevelScaling ScalingOf(double factor, const Json& mean, const Json& deviation) {
  const size_t channels = std::max(mean.size(), deviation.size());
  LevelScaling scaling{ForEachChannel(mean, channels), ForEachChannel(deviation, channels)};
  for (size_t channel = 0; channel < channels; ++channel) {
    scaling.mean[channel] /= factor;
    scaling.deviation[channel] /= factor;
    Require(std::isfinite(scaling.mean[channel]) && std::isnormal(scaling.deviation[channel]),
            "it divides by 0");
  }
  return scaling;
}

LevelScaling ScalingIn(const Json& config) {
  const bool rescales = config.at("do_rescale");
  const bool normalizes = config.at("do_normalize");
  const double factor = rescales ? config.at("rescale_factor").get<double>() : 1;
  LevelScaling scaling = ScalingOf(factor, normalizes ? config.at("image_mean") : Json(0),
                                   normalizes ? config.at("image_std") : Json(1));
  // EfficientNet's processor may also subtract 1, and divide by the deviation once more.
  if (rescales && config.value("rescale_offset", false)) {
    for (double& mean : scaling.mean) mean += 1 / factor;
  }
  if (!config.value("include_top", false)) return scaling;
  const Json& again = config.at("image_std");
  const size_t channels = std::max(again.size(), scaling.mean.size());
  std::vector<double> deviation = ForEachChannel(scaling.deviation, channels);
  std::ranges::transform(deviation, ForEachChannel(again, channels), deviation.begin(),
                         std::multiplies());
  return ScalingOf(1, scaling.mean, deviation);
}

void RequireKnownSteps(const Json& config) {
  Require(!config.value("our_unknown", false), "flatgrad does not know its processor");
  for (const auto& [field, value] : config.items()) {
    const bool is_step = absl::StartsWith(field, "do_") || field == "keep_aspect_ratio";
    Require(!is_step || value != true || std::ranges::count(kKnownSteps, field) > 0 ||
                (field == "do_pad" && config.value("our_pads_batches", false)),
            "flatgrad does not follow its ", Quoted(field));
  }
}

void ReadResizing(const Json& config, PublishedPictures& published) {
  Framing& framing = published.framing;
  const Json& size = config.at("size");
  const bool keeps_proportions =
      size.contains("shortest_edge") || (size.is_number() && !config.at("default_to_square"));
  std::tie(framing.height, framing.width) =
      HeightAndWidth(size.contains("shortest_edge") ? size["shortest_edge"] : size);
  const int64_t crops_below =
      config.contains("our_crops_below") ? Side(config["our_crops_below"]) : 0;
  const bool is_stretched =
      !keeps_proportions || (crops_below > 0 && framing.height >= crops_below);
  if (is_stretched || crops_below > 0) {
    std::tie(published.height, published.width) = std::pair(framing.height, framing.width);
  }
  if (config.value("our_crops", false) || (crops_below > 0 && !is_stretched)) {
    Enlarge(config.at("crop_pct"), framing);
    if (framing.height == framing.width) framing.resizing = Resizing::kCover;
  }
  if (is_stretched) return;
  framing.resizing = Resizing::kCover;
  framing.height = framing.width =
      Side(config.value("our_enlargement", 224.0) / 224 * static_cast<double>(framing.height));
  const Json longest =
      size.is_object() ? size.value("longest_edge", Json()) : config.value("max_size", Json());
  if (!longest.is_null()) published.longest_side = Side(longest);
}

}  // namespace

PublishedPictures FromTransformers(Json config, const std::string& model_type) {
  const std::string fallback =
      model_type.empty() && config.contains("crop_pct") ? "convnext" : model_type;
  config = WithDefaults(config, config.value("image_processor_type",
                                             config.value("feature_extractor_type", fallback)));
  RequireKnownSteps(config);
  const double filter = config.at("resample");
  Require(filter >= 0 && filter < std::ssize(kFilterNames), "its filter is none of Pillow's");
  PublishedPictures published{.framing = {.filter = static_cast<Filter>(static_cast<int>(filter))},
                              .scaling = ScalingIn(config),
                              .blue_first = config.value("do_flip_channel_order", false)};
  if (published.blue_first) {
    std::ranges::reverse(published.scaling.mean);
    std::ranges::reverse(published.scaling.deviation);
  }
  if (config.at("do_resize")) {
    ReadResizing(config, published);
  } else {
    published.framing.resizing = Resizing::kNone;
  }
  if (config.value("do_center_crop", false)) {
    std::tie(published.height, published.width) = HeightAndWidth(config.at("crop_size"));
  }
  Framing& framing = published.framing;
  if (framing.resizing == Resizing::kStretch && framing.height == published.height &&
      framing.width == published.width) {
    framing.height = framing.width = 0;
  }
  return published;
}

PublishedPictures FromTimm(const Json& pretrained_cfg) {
  const Json config = Overlaid(Json::parse(kTimmDefaults), pretrained_cfg);
  const std::string filter = config.at("interpolation");
  const auto* named = std::ranges::find(kFilterNames, filter);
  Require(named != std::end(kFilterNames), "its filter is none of Pillow's");
  const std::string mode = config.at("crop_mode");
  Require(mode == "center" || mode == "squash", "flatgrad does not follow its crop_mode, ",
          Quoted(mode));
  const int64_t height = Side(config.at("input_size").at(1));
  const int64_t width = Side(config.at("input_size").at(2));
  Framing framing{static_cast<Filter>(named - std::begin(kFilterNames)),
                  mode == "center" ? Resizing::kCover : Resizing::kStretch, height, width,
                  /*margin_to_even=*/true};
  Enlarge(config.at("crop_pct"), framing);
  return {.framing = framing,
          .height = height,
          .width = width,
          .scaling = ScalingOf(1.0 / 255, config.at("mean"), config.at("std"))};
}

}  // namespace flatgrad

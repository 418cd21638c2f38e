#include "io/models/beside/adapter_files.h"

#include <cmath>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/about.h"
#include "base/one_of.h"
#include "io/arrays/array_file.h"
#include "io/files/bounded_json.h"
#include "io/files/json.h"
#include "io/files/paths.h"
#include "io/files/text.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

constexpr char kStem[] = "adapter_model";
constexpr char kConfig[] = "adapter_config.json";
constexpr double kPeftsAlpha = 8;
constexpr size_t kMostNameBytes = 4096;

// Of a field that is one word or number.
Json PlainField(const Json& config, const char* name, const Json& absent) {
  const auto found = config.find(name);
  if (found == config.end()) return absent;
  Require(found->is_primitive(), "its ", name, " is a list or an object.");
  return *found;
}

// Which modules have updates, of what rank and in which layout, shows in the arrays themselves.
// Other fields steer only training, or peft's own running.
bool IsUnderstood(const std::string& field) {
  return IsOneOf(field, {"alpha_pattern", "auto_mapping", "ensure_weight_tying", "eva_config",
                         "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights",
                         "layers_pattern", "layers_to_transform", "modules_to_save", "rank_pattern",
                         "runtime_config", "target_modules", "use_rslora"});
}

// peft adds fields with every release, and each is off while it is false, null or empty.
void RequirePlainLora(const Json& config) {
  const Json type = PlainField(config, "peft_type", "LORA");
  Require(type == "LORA", "its peft_type is ", type.dump(), ", and only \"LORA\" is supported.");
  for (const auto& [field, value] : config.items()) {
    const bool is_on = value == true || (value.is_structured() && !value.empty());
    Require(!is_on || IsUnderstood(field), "it sets ", Quoted(field), ", which is not supported.");
  }
  const Json start = PlainField(config, "init_lora_weights", true);
  Require(
      !start.is_string() || IsOneOf(start.get<std::string>(), {"gaussian", "eva", "orthogonal"}),
      "its init_lora_weights is ", start.dump(), ", which changes the model's own weights, and ",
      "is not supported. Have peft convert it to a plain adapter.");
}

double AlphaIn(const Json& value) {
  Require(value.is_number(), "it has an alpha that is no number.");
  return value.get<double>();
}

// By the end of a module's name, which starts with "^" for a whole name and else with ".".
using Alphas = std::map<std::string, double>;

// A key is a regular expression, of which only plain names are taken.
Alphas AlphasIn(const Json& config) {
  Alphas alphas;
  const Json& patterns = FieldOf(config, "alpha_pattern");
  if (!patterns.is_object()) return alphas;
  for (const auto& [key, value] : patterns.items()) {
    absl::string_view rest = absl::StripSuffix(key, "$");
    const bool is_whole = absl::ConsumePrefix(&rest, "^");
    const std::string name = absl::StrReplaceAll(rest, {{"\\.", "."}});
    Require(name.find_first_of("\\^$*+?()[]{}|") == std::string::npos, "its alpha_pattern has ",
            Quoted(key), ", but only plain names are supported there.");
    alphas["^" + name] = AlphaIn(value);
    if (!is_whole) alphas["." + name] = AlphaIn(value);
  }
  return alphas;
}

std::optional<double> AlphaOf(const Alphas& alphas, const std::string& module) {
  std::optional<double> alpha;
  const std::string name = "^" + module;
  for (size_t at = 0; at != std::string::npos && !alphas.empty(); at = name.find('.', at + 1)) {
    const auto found = alphas.find(name.substr(at));
    if (found == alphas.end()) continue;
    Require(alpha.value_or(found->second) == found->second,
            "its alpha_pattern has several values for ", Quoted(module), ".");
    alpha = found->second;
  }
  return alpha;
}

Json NumberOf(double number) {
  return number == std::trunc(number) && std::abs(number) < INT32_MAX
             ? Json(static_cast<int>(number))
             : Json(number);
}

}  // namespace

std::string AdapterArraysIn(const std::string& path) {
  if (!IsFile(fs::path(path) / kConfig)) return path;
  const fs::path arrays = fs::path(path) / absl::StrCat(kStem, ".safetensors");
  Require(Exists(arrays), path, ": it has no ", arrays.filename().native(),
          ". Save the adapter with safe_serialization=True.");
  return arrays;
}

std::string AdapterConfigOf(const std::string& path) {
  const std::string stem = fs::path(path).stem();
  return fs::path(path).replace_filename(stem == kStem ? kConfig : stem + "_config.json");
}

bool IsPeftAdapter(const NamedTensors& arrays, const std::string& path) {
  return (fs::path(path).stem() == kStem && Exists(AdapterConfigOf(path))) ||
         std::ranges::any_of(arrays, [](const auto& named) {
           return absl::StartsWith(named.first, PeftAdapter::kPrefix) &&
                  absl::StrContains(named.first, ".lora_");
         });
}

PeftAdapter ReadPeftAdapter(NamedTensors arrays, const std::string& path) {
  const std::string own = AdapterConfigOf(path);
  const std::string usual = fs::path(path).replace_filename(kConfig);
  const std::string file = IsFile(own) ? own : usual;
  Require(IsFile(file), path, ": it is an adapter, whose scale is in the ", kConfig,
          " that was saved with it. Put that file beside it.");
  return About(file, [&] { return ParsePeftAdapter(std::move(arrays), ReadJsonText(file).view); });
}

PeftAdapter ParsePeftAdapter(NamedTensors arrays, absl::string_view text) {
  const Json config = ParseBoundedJson(text);
  Require(config.is_object(), "it is not a JSON object.");
  RequirePlainLora(config);
  const double usual = AlphaIn(PlainField(config, "lora_alpha", kPeftsAlpha));
  const bool is_stabilised = PlainField(config, "use_rslora", false) == true;
  const Alphas alphas = AlphasIn(config);
  PeftAdapter adapter{.arrays = std::move(arrays)};
  for (const auto& [key, array] : adapter.arrays) {
    absl::string_view rest = absl::StripPrefix(key, PeftAdapter::kPrefix);
    if (!absl::ConsumeSuffix(&rest, PeftAdapter::kA)) continue;
    Require(rest.size() <= kMostNameBytes, "a module's name is over the limit of ", kMostNameBytes,
            " bytes.");
    const std::string name(rest);
    const int64_t rank = array.rank() > 0 ? array.shape()[0] : 0;
    // A stabilised scale is alpha over the root of the rank.
    adapter.modules[name] = {
        rank, AlphaOf(alphas, name).value_or(usual) * (is_stabilised ? std::sqrt(rank) : 1)};
  }
  return adapter;
}

void SavePeftAdapter(const PeftAdapter& adapter, const std::string& path) {
  const PeftAdapter::Module usual = adapter.modules.begin()->second;
  Json config = {
      {"peft_type", "LORA"},   {"task_type", adapter.predicts_tokens ? Json("CAUSAL_LM") : Json()},
      {"r", usual.rank},       {"lora_alpha", NumberOf(usual.alpha)},
      {"lora_dropout", 0.0},   {"bias", "none"},
      {"inference_mode", true}};
  for (const auto& [name, module] : adapter.modules) {
    config["target_modules"].push_back(name);
    if (module.rank != usual.rank) config["rank_pattern"]["^" + name] = module.rank;
    if (module.alpha != usual.alpha) config["alpha_pattern"]["^" + name] = NumberOf(module.alpha);
  }
  if (!adapter.whole_modules.empty()) config["modules_to_save"] = adapter.whole_modules;
  const std::string file = AdapterConfigOf(path);
  About(file, [&] { RequireWritable(file); });
  OrRefuse(SaveArrayFile(adapter.arrays, path));
  SaveText(JsonText(config, 2) + "\n", file);
}

}  // namespace flatgrad

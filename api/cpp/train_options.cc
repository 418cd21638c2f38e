#include "api/cpp/train_options.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace flatgrad::api {
namespace {

constexpr int64_t kMostCount = std::numeric_limits<int32_t>::max();

// "" if the option is absent.
std::string ReadChoice(OptionReader& reader, const char* name,
                       std::initializer_list<absl::string_view> choices) {
  std::string word;
  if (reader.Read(name, word) && std::ranges::count(choices, word) == 0) {
    Refuse("option ", Quoted(name), " is ", Quoted(word), ", but must be one of ",
           absl::StrJoin(choices, ", "), ".");
  }
  return word;
}

void ReadSchedule(OptionReader& reader, OptimizerSettings& settings) {
  RateSchedule& schedule = settings.schedule;
  reader.Read("warmup", settings.warmup_steps, 0, kMostCount);
  schedule.kind = ReadChoice(reader, "schedule", {"constant", "step", "cosine"});
  const bool counts_steps = reader.Read("decay_steps", schedule.period, 1);
  schedule.counts_epochs = reader.Read("decay_epochs", schedule.period, 1);
  reader.Read("decay_factor", schedule.factor);
  Require(!counts_steps || !schedule.counts_epochs, "give either decay_steps or decay_epochs.");
  Require(!schedule.kind.empty() || (!schedule.period && !schedule.factor),
          "the decay options need the option \"schedule\".");
}

}  // namespace

void ReadStepOptions(OptionReader& reader, TrainOptions& options) {
  reader.Read("loss", options.losses);
  reader.Read("train", options.train);
  reader.Read("freeze", options.freeze);
  reader.Read("seed", options.seed);
  reader.Read("training_mode", options.training_mode);
  reader.Read("max_iterations", options.max_iterations);
  reader.Read("memory_limit", options.memory_limit);
  reader.Read("clip_value", options.clip_value);
  reader.Read("clip_norm", options.clip_norm);
  OptimizerSettings& settings = options.optimizer;
  reader.Read("optimizer", settings.name);
  reader.Read("lr", settings.rate);
  reader.Read("momentum", settings.momentum, 0, 1);
  reader.Read("beta1", settings.beta1, 0, 1);
  reader.Read("beta2", settings.beta2, 0, 1);
  reader.Read("epsilon", settings.epsilon);
  reader.Read("weight_decay", settings.weight_decay);
  reader.Read("l1", settings.l1);
  reader.Read("l2", settings.l2);
  ReadSchedule(reader, settings);
}

void ReadRunOptions(OptionReader& reader, TrainOptions& options) {
  reader.Read("epochs", options.epochs, 1, kMostCount);
  options.batch_is_default = !reader.Read("batch", options.batch, 1, kMostCount);
  reader.Read("accumulate", options.accumulate, 1, kMostCount);
  reader.Read("shuffle", options.shuffle);
  reader.Read("validation_split", options.validation_split, 0, 1);
  reader.Read("patience", options.patience);
  reader.Read("keep_best", options.keep_best);
  options.best_by_accuracy = ReadChoice(reader, "best_by", {"loss", "accuracy"}) == "accuracy";
  reader.Read("metrics", options.metrics);
  reader.Read("report", options.report);
  reader.Read("checkpoint", options.checkpoint);
  reader.Read("checkpoint_steps", options.checkpoint_steps);
  reader.Read("checkpoint_seconds", options.checkpoint_seconds);
  reader.Read("cancel", options.cancelled);
}

DataOptions ReadDataOptions(OptionReader& reader) {
  DataOptions options;
  reader.Read("target", options.targets);
  reader.Read("ignore", options.ignored);
  options.scaling =
      ReadChoice(reader, "scaling", {"standard", "none", "unit", "signed", "imagenet"});
  reader.Read("picture_size", options.picture_size, 1, kMaxPictureSize);
  if (std::string separator; reader.Read("separator", separator)) {
    if (separator == "tab") separator = "\t";
    if (separator == "space") separator = " ";
    Require(separator.size() == 1 && separator != "\"", "option \"separator\" is ",
            Quoted(separator), ", but must be one character, tab or space.");
    options.separator = separator[0];
  }
  const std::string decimal = ReadChoice(reader, "decimal", {"point", "comma"});
  if (!decimal.empty()) options.decimal = decimal == "comma" ? ',' : '.';
  reader.Read("header_row", options.header_row, 0, kMostCount);
  reader.Read("encoding", options.encoding);
  return options;
}

}  // namespace flatgrad::api

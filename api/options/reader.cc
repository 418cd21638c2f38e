#include "api/options/reader.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/one_of.h"
#include "base/refusal.h"
#include "base/spelling.h"

namespace flatgrad::api {
namespace {

[[noreturn]] void RefuseUnknown(const std::string& name, Takers takers) {
  std::vector<absl::string_view> known;
  for (const OptionGroup& group : OptionGroups()) {
    for (const OptionRow& row : group.rows) {
      if (FindOption(row.name, takers) == &row) known.push_back(row.name);
    }
  }
  Refuse(kUnknownOption, Quoted(name), ".", DidYouMean(name, known), " This call takes ",
         absl::StrJoin(known, ", "), ".");
}

// An empty word or list says nothing, nor does a switch that is off.
bool IsGiven(const Options& options, absl::string_view name) {
  const auto says_something = [](const auto& value) {
    if constexpr (requires { value.empty(); }) return !value.empty();
    if constexpr (std::is_same_v<decltype(value), const bool&>) return value;
    return true;
  };
  const auto found = options.find(name);
  return found != options.end() && std::visit(says_something, found->second.value());
}

void ApplyRules(const Options& options, Takers takers) {
  for (const OptionRule& rule : OptionRules()) {
    if (!rule.Binds(takers)) continue;
    for (const absl::string_view name : absl::StrSplit(rule.names, ' ')) {
      if (!IsGiven(options, name)) continue;
      const bool has_other = IsGiven(options, rule.other);
      Require(rule.kind != OptionRule::kExcludes || !has_other, "give either ", Quoted(name),
              " or ", Quoted(rule.other), ".");
      Require(rule.kind != OptionRule::kNeeds || has_other, "option ", Quoted(name),
              " needs the option ", Quoted(rule.other), ".");
    }
  }
}

// A checkpoint keeps all of a trainer's options, but for those that suit only one machine.
Attrs OptionsToKeep(const Options& options) {
  Attrs kept;
  for (const auto& [name, option] : options) {
    const bool is_local =
        IsOneOf(name, {"checkpoint", "device", "max_iterations", "memory_limit", "threads"});
    if (is_local || FindOption(name, kTrainer) == nullptr) continue;
    if (std::optional<Attr> attr = ToAttr(option)) kept.Set(name, *std::move(attr));
  }
  return kept;
}

}  // namespace

bool ReadOptions(const Options& options, Takers takers, std::initializer_list<Owner> owners) {
  size_t stored = 0;
  for (const auto& [name, option] : options) {
    const OptionRow* row = FindOption(name, takers);
    if (row == nullptr) RefuseUnknown(name, takers);
    for (const Owner& owner : owners) {
      if (*owner.type != *row->field.owner) continue;
      row->field.store({*row, option}, owner.place);
      ++stored;
      break;
    }
  }
  return stored == options.size();
}

Settings::Settings(const Options& options, Takers takers) {
  const bool has_every_owner =
      ReadOptions(options, takers,
                  {&model, &lora, &request, &request.loss, &call, &job, &job.perceptron, &data,
                   &data.csv, &data.text, &train, &train.optimizer, &train.optimizer.schedule,
                   &records, &check, &explain, &generate, &command});
  FLATGRAD_CHECK(has_every_owner);
  ApplyRules(options, takers);
  train.losses = request.losses;
  train.train = request.train;
  train.freeze = request.freeze;
  train.training_mode = request.training_mode;
  train.seed = Seed();
  train.memory_limit = request.memory_limit;
  train.backend = check.backend = &request.backend();
  train.max_iterations = call.max_iterations;
  train.cancelled = call.cancelled;
  if ((takers & (kTrain | kTrainer)) != 0) train.kept = OptionsToKeep(options);
}

void Supply::OrElse(const Arrays& argument, absl::string_view noun) {
  if (is_given() && !argument.empty()) Refuse("give the ", noun, " as arrays or as files.");
  if (!is_given()) arrays = &argument;
}

std::optional<Attr> ToAttr(const Option& option) {
  return std::visit(
      []<typename T>(const T& value) -> std::optional<Attr> {
        if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
          return Attr(Ints(value.begin(), value.end()));
        } else if constexpr (std::is_constructible_v<Attr, T>) {
          return Attr(value);
        } else {
          return std::nullopt;
        }
      },
      option.value());
}

template <typename... Pieces>
void OptionReader::RefuseValue(const Pieces&... pieces) const {
  Refuse("option ", Quoted(row_.name), pieces..., ".");
}

Attr OptionReader::As(AttrType type) const {
  std::optional<Attr> attr = ToAttr(option_);
  if (attr && attr->ConvertsTo(type)) return *std::move(attr);
  RefuseValue(" must be ", NameOf(type), attr ? ", but is " + attr->ToString() : "");
}

void OptionReader::Read(bool& target) const { target = As(AttrType::kBool).AsBool(); }

void OptionReader::Read(int64_t& target) const {
  target = As(AttrType::kInt).AsInt();
  const auto least = row_.values.or_zero ? 0 : static_cast<int64_t>(row_.values.least);
  const int64_t most = row_.values.MostWhole();
  if (target < least) RefuseValue(" is ", target, ", but must be at least ", least);
  if (target > most) RefuseValue(" is ", target, ", but must be at most ", most);
}

void OptionReader::RequireInRange(double number) const {
  const Values& values = row_.values;
  if (number >= values.least && number <= values.most) return;
  RefuseValue(row_.field.kind == Field::kNumbers ? " holds " : " is ", number,
              ", but must be from ", values.least, " to ", values.most);
}

void OptionReader::Read(double& target) const {
  RequireInRange(target = As(AttrType::kFloat).AsFloat());
}

void OptionReader::Read(std::vector<double>& target) const {
  target = As(AttrType::kFloats).AsFloats();
  for (const double number : target) RequireInRange(number);
}

void OptionReader::Read(ByGlob& target) const {
  const std::optional<Attr> attr = ToAttr(option_);
  if (!attr || !attr->ConvertsTo(AttrType::kStrings)) return Read(target.usual);
  for (const std::string& text : attr->AsStrings()) {
    const size_t sign = text.rfind('=');
    const std::string glob = sign == std::string::npos ? "*" : text.substr(0, sign);
    double number = 0;
    if (!absl::SimpleAtod(text.substr(sign + 1), &number)) {
      RefuseValue(" must be a number, or GLOB=NUMBER, but is ", Quoted(text));
    }
    RequireInRange(number);
    if (glob == "*") {
      target.usual = number;
    } else {
      target.others.push_back({glob, number});
    }
  }
}

void OptionReader::Read(std::string& target) const {
  const auto* number = option_.get<int64_t>();
  if (number != nullptr && row_.values.shown == absl::string_view(kNameOrNumber)) {
    target = absl::StrCat(*number);
    return;
  }
  target = As(AttrType::kString).AsString();
  const Names choices = row_.values.Choices();
  if (target.empty() || choices.empty() || std::ranges::count(choices, target) > 0) return;
  RefuseValue(" is ", Quoted(target), ", but must be one of ", absl::StrJoin(choices, ", "));
}

void OptionReader::Read(Names& target) const { target = As(AttrType::kStrings).AsStrings(); }

void OptionReader::Read(const Arrays*& target) const {
  target = option_.get<Arrays>();
  if (target == nullptr) RefuseValue(" must be arrays by name");
}

void OptionReader::Read(Supply& target) const {
  target.arrays = option_.get<Arrays>();
  if (row_.values.or_frame) target.frame = option_.get<DataFrame>();
  if (row_.values.or_batches) target.batches = option_.get<Batches>();
  if (target.batches != nullptr && !target.batches->at)
    RefuseValue(" has no function for its batches");
  if (target.is_given()) return;
  const std::optional<Attr> attr = ToAttr(option_);
  if (!attr || !attr->ConvertsTo(AttrType::kStrings))
    RefuseValue(" must be arrays by name, or paths");
  target.paths = attr->AsStrings();
}

void OptionReader::Read(const std::atomic<bool>*& target) const {
  const auto* cancellation = option_.get<Cancellation>();
  if (cancellation == nullptr) RefuseValue(" must be a cancellation");
  target = cancellation->flag_.get();
}

}  // namespace flatgrad::api

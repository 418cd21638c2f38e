#include "graph/stored_training.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"

namespace flatgrad {
namespace {

constexpr absl::string_view kKeyPrefix = "training.";
constexpr absl::string_view kOwnStepsPrefix = "training.steps.";
constexpr absl::string_view kStatePrefix = "training/";

using Table = std::map<int64_t, double>;

template <typename Training, typename Visit>
void ForEachField(Training& training, Visit visit) {
  auto& optimizer = training.optimizer;
  visit("optimizer", optimizer.name);
  visit("lr", optimizer.rate);
  visit("momentum", optimizer.momentum);
  visit("beta1", optimizer.beta1);
  visit("beta2", optimizer.beta2);
  visit("epsilon", optimizer.epsilon);
  visit("l1", optimizer.l1);
  visit("l2", optimizer.l2);
  visit("weight_decay", optimizer.weight_decay);
  visit("schedule", optimizer.schedule.kind);
  visit("schedule.counts_epochs", optimizer.schedule.counts_epochs);
  visit("schedule.period", optimizer.schedule.period);
  visit("schedule.factor", optimizer.schedule.factor);
  visit("schedule.power", optimizer.schedule.power);
  visit("schedule.table", optimizer.schedule.table);
  visit("warmup", optimizer.warmup_steps);
  visit("rate_in_velocity", training.rate_in_velocity);
  visit("uncorrected_epsilon", training.uncorrected_epsilon);
  visit("decoupled_decay", training.decoupled_decay);
  visit("decay_ignores_rate", training.decay_ignores_rate);
  visit("maximize", training.maximize);
  visit("steps", training.steps);
  visit("epochs", training.epochs);
  visit("unsupported", training.unsupported);
}

// A field whose text is empty is left out.
std::string ToText(const std::string& text) { return text; }
std::string ToText(bool flag) { return flag ? "true" : ""; }
std::string ToText(int64_t count) { return absl::StrCat(count); }
std::string ToText(double number) { return Attr(number).ToString(); }
std::string ToText(const Table& table) {
  std::string text;
  for (const auto& [key, value] : table) {
    absl::StrAppend(&text, text.empty() ? "" : " ", key, ":", ToText(value));
  }
  return text;
}
template <typename T>
std::string ToText(const std::optional<T>& value) {
  return value ? ToText(*value) : "";
}

bool Parse(absl::string_view text, std::string& field) {
  field = std::string(text);
  return true;
}
bool Parse(absl::string_view text, bool& field) { return absl::SimpleAtob(text, &field); }
bool Parse(absl::string_view text, double& field) { return absl::SimpleAtod(text, &field); }
bool Parse(absl::string_view text, int64_t& field) {
  return absl::SimpleAtoi(text, &field) && field >= 0 && field <= kMaxElements;
}
bool Parse(absl::string_view text, Table& field) {
  for (const absl::string_view entry : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    const std::pair<absl::string_view, absl::string_view> halves = absl::StrSplit(entry, ':');
    int64_t key = 0;
    if (!Parse(halves.first, key) || !Parse(halves.second, field[key])) return false;
  }
  return true;
}
template <typename T>
bool Parse(absl::string_view text, std::optional<T>& field) {
  return Parse(text, field.emplace());
}

// The names of the state and of its parameter, if `leaf` holds one.
std::optional<std::pair<std::string, std::string>> StateIn(const Graph& graph, const Leaf& leaf) {
  absl::string_view name = graph.NameOf(leaf.value);
  if (leaf.kind != LeafKind::kConstant || !absl::ConsumePrefix(&name, kStatePrefix)) return {};
  std::pair<std::string, std::string> names = absl::StrSplit(name, absl::MaxSplits('/', 1));
  if (graph.Find(names.second) == kNoValue) return {};
  return names;
}

}  // namespace

void StoreTraining(const StoredTraining& training, Graph& graph) {
  ForEachField(training, [&](const char* name, const auto& field) {
    const std::string key = absl::StrCat(kKeyPrefix, name);
    graph.metadata[key] = ToText(field);
    if (graph.metadata[key].empty()) graph.metadata.erase(key);
  });
  std::erase_if(graph.metadata,
                [](const auto& entry) { return absl::StartsWith(entry.first, kOwnStepsPrefix); });
  for (const auto& [parameter, steps] : training.steps_by_parameter) {
    graph.metadata[absl::StrCat(kOwnStepsPrefix, parameter)] = ToText(steps);
  }
  std::map<std::string, NamedTensors, std::less<>> fresh = training.state;
  // A value cannot leave a graph, so a state that is no longer given goes back to zeros.
  for (Leaf& leaf : graph.leaves) {
    const auto names = StateIn(graph, leaf);
    if (!names) continue;
    const auto given = fresh[names->first].extract(names->second);
    leaf.data = given ? given.mapped() : Tensor::Zeros(leaf.data.type());
    leaf.dtype = leaf.data.dtype();
    leaf.shape = leaf.data.shape();
  }
  for (const auto& [state, tensors] : fresh) {
    for (const auto& [parameter, tensor] : tensors) {
      graph.AppendLeaf(LeafKind::kConstant, absl::StrCat(kStatePrefix, state, "/", parameter),
                       tensor);
    }
  }
}

std::optional<StoredTraining> StoredTrainingOf(const Graph& graph) {
  StoredTraining training;
  bool any = false;
  const auto read = [&](const Graph::Metadata::value_type& entry, auto& field) {
    any = true;
    Require(Parse(entry.second, field), "cannot read the stored training set-up: ", entry.first,
            " is ", Quoted(entry.second), ".");
  };
  ForEachField(training, [&](const char* name, auto& field) {
    const auto found = graph.metadata.find(absl::StrCat(kKeyPrefix, name));
    if (found != graph.metadata.end()) read(*found, field);
  });
  if (!any) return std::nullopt;
  for (const auto& entry : graph.metadata) {
    if (!absl::StartsWith(entry.first, kOwnStepsPrefix)) continue;
    read(entry, training.steps_by_parameter[entry.first.substr(kOwnStepsPrefix.size())]);
  }
  for (const Leaf& leaf : graph.leaves) {
    if (const auto names = StateIn(graph, leaf)) {
      training.state[names->first][names->second] = leaf.data;
    }
  }
  return training;
}

}  // namespace flatgrad

// The training configuration and the updater's state in a SameDiff file.
#include <algorithm>

#include "absl/strings/numbers.h"
#include "graph/stored_training.h"
#include "io/files/bounded_json.h"
#include "io/files/json.h"
#include "io/files/raw_tensor.h"
#include "io/models/kit/unsupported.h"
#include "io/models/samediff/file/container.h"

namespace flatgrad::importers::samediff {
namespace {

struct Updater {
  absl::string_view java_name;
  const char* optimizer;
  // SameDiff's names for its states, and ours.
  std::pair<absl::string_view, const char*> states[3];
};

constexpr Updater kUpdaters[] = {
    {"Sgd", "sgd", {}},
    {"NoOp", "sgd", {}},
    {"Nesterovs", "nesterov", {{"V", "velocity"}}},
    {"Adam", "adam", {{"M", "mean"}, {"V", "square"}}},
    {"AMSGrad", "amsgrad", {{"M", "mean"}, {"V", "square"}, {"V_HAT", "peak"}}},
    {"AdaMax", "adamax", {{"M", "mean"}, {"V", "peak"}}},
    {"Nadam", "nadam", {{"M", "mean"}, {"V", "square"}}},
    {"RmsProp", "rmsprop", {{"G", "square"}}},
    {"AdaGrad", "adagrad", {{"grad", "square"}}},
    {"AdaDelta", "adadelta", {{"msg", "square"}, {"msdx", "update_square"}}},
};

double Number(const Json& object, const char* key) {
  if (!FieldOf(object, key).is_number()) Unsupported("a configuration without a number as ", key);
  return FieldOf(object, key).get<double>();
}

bool Flag(const Json& object, const char* key, bool fallback) {
  return FieldOf(object, key).is_boolean() ? FieldOf(object, key).get<bool>() : fallback;
}

int64_t Count(const Json& object, const char* key) {
  const Json& count = FieldOf(object, key);
  return count.is_number_unsigned()
             ? static_cast<int64_t>(std::min<uint64_t>(count.get<uint64_t>(), kMaxElements))
             : 0;
}

std::string ClassOf(const Json& object) {
  const Json& name = FieldOf(object, "@class");
  if (!name.is_string()) return "without a class";
  const auto& text = name.get_ref<const std::string&>();
  return text.substr(text.rfind('.') + 1);
}

double Fixed(const Json& object, const char* key) {
  const Json& schedule = FieldOf(object, key);
  if (ClassOf(schedule) != "FixedSchedule") Unsupported("a schedule for ", key);
  return Number(schedule, "value");
}

// Relative to its highest rate, so that another rate scales the whole table.
void ReadTable(const Json& values, OptimizerSettings& optimizer) {
  double highest = 0;
  for (const auto& entry : values.items()) {
    int64_t from = 0;
    if (!values.is_object() || !absl::SimpleAtoi(entry.key(), &from) || from < 0 ||
        from > kMaxElements) {
      Unsupported("a MapSchedule with the key ", Quoted(entry.key()));
    }
    optimizer.schedule.table[from] = Number(values, entry.key().c_str());
    highest = std::max(highest, optimizer.schedule.table[from]);
  }
  if (highest == 0) Unsupported("a MapSchedule without a positive rate");
  for (auto& [from, rate] : optimizer.schedule.table) rate /= highest;
  optimizer.schedule.kind = "table";
  optimizer.rate = highest;
}

void ReadSchedule(const Json& json, OptimizerSettings& optimizer) {
  const std::string kind = ClassOf(json);
  RateSchedule& schedule = optimizer.schedule;
  if (kind == "FixedSchedule") {
    optimizer.rate = Number(json, "value");
  } else if (kind == "MapSchedule") {
    ReadTable(FieldOf(json, "values"), optimizer);
  } else if (kind == "ExponentialSchedule") {
    schedule = {.kind = "step", .period = 1, .factor = Number(json, "gamma")};
  } else if (kind == "StepSchedule") {
    schedule = {
        .kind = "step", .period = Number(json, "step"), .factor = Number(json, "decayRate")};
  } else if (kind == "InverseSchedule") {
    schedule = {.kind = "power", .factor = Number(json, "gamma"), .power = -Number(json, "power")};
  } else if (kind == "PolySchedule") {
    const double end = Number(json, "maxIter");
    schedule = {.kind = "power", .period = end, .factor = 1 / end, .power = Number(json, "power")};
  } else if (kind == "SigmoidSchedule") {
    schedule = {
        .kind = "sigmoid", .period = Number(json, "stepSize"), .factor = Number(json, "gamma")};
  } else {
    Unsupported("the schedule ", kind);
  }
  if (!optimizer.rate) optimizer.rate = Number(json, "initialValue");
  schedule.counts_epochs = FieldOf(json, "scheduleType") == "EPOCH";
}

const Updater& ReadUpdater(const Json& json, StoredTraining& training) {
  const std::string kind = ClassOf(json);
  const auto* updater = std::ranges::find(kUpdaters, kind, &Updater::java_name);
  if (updater == std::end(kUpdaters)) Unsupported("the updater ", kind);
  OptimizerSettings optimizer = {.name = updater->optimizer};
  if (kind == "NoOp" || kind == "AdaDelta") {
    optimizer.rate = 1;
  } else if (const Json& schedule = FieldOf(json, "learningRateSchedule"); !schedule.is_null()) {
    ReadSchedule(schedule, optimizer);
  } else {
    optimizer.rate = Number(json, "learningRate");
  }
  if (kind == "Nesterovs") {
    const bool scheduled = !FieldOf(json, "momentumISchedule").is_null();
    optimizer.momentum = scheduled ? Fixed(json, "momentumISchedule") : Number(json, "momentum");
  }
  if (json.contains("beta1")) optimizer.beta1 = Number(json, "beta1");
  for (const char* key : {"beta2", "rmsDecay", "rho"}) {
    if (json.contains(key)) optimizer.beta2 = Number(json, key);
  }
  if (json.contains("epsilon")) optimizer.epsilon = Number(json, "epsilon");
  if (kind == "AdaMax") optimizer.epsilon = 1e-32;  // Whatever it is configured with.
  training.optimizer = std::move(optimizer);
  training.rate_in_velocity = true;
  training.uncorrected_epsilon = true;
  return *updater;
}

void ReadRegularization(const Json& json, StoredTraining& training) {
  const std::string kind = ClassOf(json);
  OptimizerSettings& optimizer = training.optimizer;
  if (kind == "L1Regularization") {
    optimizer.l1 = optimizer.l1.value_or(0) + Fixed(json, "l1");
  } else if (kind == "L2Regularization") {
    optimizer.l2 = optimizer.l2.value_or(0) + Fixed(json, "l2");
  } else if (kind == "WeightDecay" && !optimizer.weight_decay) {
    optimizer.weight_decay = Fixed(json, "coeff");
    training.decoupled_decay = true;
    training.decay_ignores_rate = !Flag(json, "applyLR", true);
  } else {
    Unsupported("the regularisation ", kind);
  }
}

// RmsProp and AdaGrad do not start from zero.
void StartState(const Updater& updater, const Graph& graph, StoredTraining& training) {
  constexpr double kAdaGradStart = 1e-6;
  if (updater.java_name != "RmsProp" && updater.java_name != "AdaGrad") return;
  const double start =
      updater.java_name == "AdaGrad" ? kAdaGradStart : training.optimizer.epsilon.value_or(0);
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kParameter) continue;
    Tensor state = Tensor::Uninitialized(leaf.data.type());
    for (int64_t index = 0; index < state.size(); ++index) state.Set(index, start);
    training.state[updater.states[0].second][graph.NameOf(leaf.value)] = state;
  }
}

// To maximise, SameDiff adds its update where we subtract that of the negated gradient. So the
// states that have a sign have the other one.
bool IsSigned(absl::string_view state) { return state == "mean" || state == "velocity"; }

Tensor Negated(const Tensor& values) {
  Tensor negated = Tensor::Uninitialized(values.type());
  for (int64_t index = 0; index < values.size(); ++index)
    negated.Set(index, -values.DoubleAt(index));
  return negated;
}

void ReadState(Container& file, const Updater& updater, const Graph& graph,
               StoredTraining& training) {
  absl::flat_hash_map<absl::string_view, const Tensor*> parameters;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kParameter) parameters[graph.NameOf(leaf.value)] = &leaf.data;
  }
  file.ForEachUpdaterState([&](const schema::UpdaterState& saved, Container::Decoder decode) {
    const absl::string_view name = file.Counted(saved.parameter());
    const auto parameter = parameters.find(name);
    if (parameter == parameters.end()) return;  // It was made a constant after training.
    const auto where = [&] { return "the updater's state for " + Quoted(name); };
    const auto keys = ListOf(saved.keys());
    const auto arrays = ListOf(saved.arrays());
    if (keys.size() != arrays.size()) {
      RefuseDamaged(where(), " has ", keys.size(), " keys and ", arrays.size(), " arrays");
    }
    for (size_t index = 0; index < keys.size(); ++index) {
      const absl::string_view key = file.Counted(keys[index]);
      const auto* state =
          std::ranges::find(updater.states, key, [](auto pair) { return pair.first; });
      if (key.empty() || state == std::end(updater.states)) {
        Unsupported("the state ", Quoted(key), " of the updater ", updater.java_name);
      }
      const Tensor values = Locating(where, [&] { return decode(*arrays[index]); });
      const Tensor& weights = *parameter->second;
      if (values.size() != weights.size()) {
        RefuseDamaged(where(), " is ", ToString(values.type()), ", but the variable is ",
                      ToString(weights.type()));
      }
      const Tensor fitted = values.Cast(weights.dtype()).Reshaped(weights.shape());
      training.state[state->second][std::string(name)] =
          training.maximize && IsSigned(state->second) ? Negated(fitted) : fitted;
    }
  });
}

// Some versions keep the losses only here.
void ReadLosses(const Json& names, Graph& graph) {
  if (!graph.losses.empty()) return;
  for (const Json& name : names) {
    const ValueId loss = name.is_string() ? graph.Find(name.get<std::string>()) : kNoValue;
    if (loss != kNoValue) graph.losses.push_back(loss);
  }
}

}  // namespace

void ReadTraining(Container& file, Graph& graph) {
  const absl::string_view text = TextOf(file.graph().training_config());
  if (text.empty()) return;
  StoredTraining training;
  const std::optional<std::string> lacking = UnsupportedIn([&] {
    const Json config = ParseBoundedJson(text);
    if (!config.is_object()) Unsupported("a configuration that is not valid JSON");
    ReadLosses(FieldOf(config, "lossVariables"), graph);
    training.maximize = !Flag(config, "minimize", true);
    training.steps = Count(config, "iterationCount");
    training.epochs = Count(config, "epochCount");
    const Updater& updater = ReadUpdater(FieldOf(config, "updater"), training);
    for (const Json& entry : FieldOf(config, "regularization")) ReadRegularization(entry, training);
    StartState(updater, graph, training);
    ReadState(file, updater, graph, training);
  });
  if (lacking) training = {.maximize = training.maximize, .unsupported = *lacking};
  StoreTraining(training, graph);
}

}  // namespace flatgrad::importers::samediff

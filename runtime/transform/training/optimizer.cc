#include "runtime/transform/training/optimizer.h"

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "base/wording.h"
#include "ops/language/registry.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// The op's record gives the states, the settings and their defaults.
struct Optimizer {
  const char* name;
  const char* op;
  double default_rate;
};

constexpr Optimizer kOptimizers[] = {
    {"sgd", "sgd_step", 0.01},           {"momentum", "momentum_step", 0.01},
    {"nesterov", "momentum_step", 0.01}, {"adam", "adam_step", 0.001},
    {"adamw", "adam_step", 0.001},       {"rmsprop", "rmsprop_step", 0.01},
    {"adagrad", "adagrad_step", 0.01},   {"adadelta", "adadelta_step", 1},
    {"adamax", "adamax_step", 0.002},    {"amsgrad", "amsgrad_step", 0.001},
    {"nadam", "nadam_step", 0.001},
};
constexpr double kAdamWDecay = 0.01;

struct Setting {
  const char* name;
  std::optional<double> OptimizerSettings::*field;
  bool is_attr;  // Of the optimizer's op, and so of that optimizer alone.
  double bound;  // It lies from 0 to below this.
};

constexpr Setting kSettings[] = {
    {"rate", &OptimizerSettings::rate, false, INFINITY},
    {"momentum", &OptimizerSettings::momentum, true, INFINITY},
    {"beta1", &OptimizerSettings::beta1, true, 1},
    {"beta2", &OptimizerSettings::beta2, true, 1},
    {"epsilon", &OptimizerSettings::epsilon, true, INFINITY},
    {"l1", &OptimizerSettings::l1, false, INFINITY},
    {"l2", &OptimizerSettings::l2, false, INFINITY},
    {"weight decay", &OptimizerSettings::weight_decay, false, INFINITY},
};

const Optimizer& FindOptimizer(absl::string_view name) {
  for (const Optimizer& optimizer : kOptimizers) {
    if (name == optimizer.name) return optimizer;
  }
  Refuse("no optimizer is named ", Quoted(name), ". There are ", QuotedList(OptimizerNames()), ".");
}

const ops::Op& OpOf(const OptimizerSettings& settings) {
  return *ops::BuiltinOps().Find(FindOptimizer(settings.name).op);
}

bool HasAttr(const ops::Op& op, absl::string_view name) {
  return std::ranges::any_of(op.attrs,
                             [&](const ops::AttrSpec& attr) { return name == attr.name; });
}

void CheckSettings(const OptimizerSettings& settings) {
  for (const Setting& setting : kSettings) {
    const std::optional<double> value = settings.*setting.field;
    if (!value) continue;
    Require(*value >= 0 && *value < setting.bound, setting.name, " is ", *value,
            ", but must be at least 0 and ", setting.bound == 1 ? "below 1." : "finite.");
    Require(!setting.is_attr || HasAttr(OpOf(settings), setting.name), "the optimizer ",
            settings.name, " has no ", setting.name, ".");
  }
}

Attrs AttrsOf(const StoredTraining& setup) {
  Attrs attrs;
  for (const Setting& setting : kSettings) {
    const std::optional<double> value = setup.optimizer.*setting.field;
    if (value && setting.is_attr) attrs.Set(setting.name, *value);
  }
  for (const auto& [name, on] : {std::pair("nesterov", setup.optimizer.name == "nesterov"),
                                 std::pair("rate_in_velocity", setup.rate_in_velocity),
                                 std::pair("uncorrected_epsilon", setup.uncorrected_epsilon)}) {
    if (on && HasAttr(OpOf(setup.optimizer), name)) attrs.Set(name, true);
  }
  return attrs;
}

// Null if there is none. A state of another size is that of a layer which has since been replaced.
const Tensor* FindState(const NamedTensors& states, const std::string& parameter, int64_t size) {
  const auto found = states.find(parameter);
  return found != states.end() && found->second.size() == size ? &found->second : nullptr;
}

bool IsAllZeros(const Tensor& tensor) {
  return std::all_of(tensor.data(), tensor.data() + tensor.bytes(),
                     [](std::byte byte) { return byte == std::byte{0}; });
}

class Appender {
 public:
  Appender(Graph& graph, const StoredTraining& setup, absl::Span<const ValueId> weights,
           Counting counting)
      : graph_(graph),
        setup_(setup),
        weights_(weights),
        rates_(ValuesByGlob(graph, setup.optimizer.rates, *setup.optimizer.rate)),
        decays_(ValuesByGlob(graph, setup.optimizer.weight_decays,
                             setup.optimizer.weight_decay.value_or(0))),
        step_{AppendInput(graph, "optimizer/rate")} {
    while (step_.steps.size() < (counting == Counting::kApart ? weights.size() : 1)) {
      step_.steps.push_back(
          AppendInput(graph, absl::StrCat("optimizer/step/", step_.steps.size())));
    }
    const std::vector<const Leaf*> leaves = IndexLeaves(graph);
    for (const ValueId weight : weights) sizes_.push_back(leaves[weight]->data.size());
  }

  void ClipValues(std::vector<ValueId>& gradients, double bound) {
    for (ValueId& gradient : gradients) {
      step_.clipped_sums.push_back(Apply("reduce_sum", {gradient}));
      gradient = Apply("clip", {gradient}, {{"min", -bound}, {"max", bound}});
    }
  }

  // As PyTorch's clip_grad_norm_. The squares are float64, in which no float32 gradient overflows.
  void ClipNorm(std::vector<ValueId>& gradients, double bound) {
    ValueIds squares;
    for (const ValueId gradient : gradients) {
      const ValueId wide = Apply("cast", {gradient}, {{"dtype", kFloat64}});
      squares.push_back(Apply("reduce_sum", {Apply("square", {wide})}));
    }
    const ValueId norm = Apply("sqrt", {Apply("mergeadd", squares)});
    step_.clipped_sums.push_back(norm);
    const ValueId ratio = Apply("divide", {Number(bound), Apply("add", {norm, Number(1e-6)})});
    const ValueId scale = Apply("minimum", {ratio, Number(1)});
    for (ValueId& gradient : gradients) gradient = Times(gradient, scale);
  }

  OptimizerStep Finish(absl::Span<const ValueId> gradients) && {
    const ops::Op& op = OpOf(setup_.optimizer);
    const Attrs attrs = AttrsOf(setup_);
    std::vector<ValueIds> variables;
    for (const ValueId weight : weights_) variables.push_back({weight});
    for (const ops::Port& state : absl::MakeSpan(op.outputs).subspan(1)) {
      AppendState(state.name, variables);
    }
    for (size_t index = 0; index < weights_.size(); ++index) {
      const ValueId weight = weights_[index];
      Node node{graph_.NameOf(weight), op.name, variables[index], {}, attrs};
      node.inputs[0] = Decayed(weight);
      node.inputs.insert(node.inputs.begin() + 1, Regularized(gradients[index], weight));
      node.inputs.push_back(RateOf(weight));
      if (node.inputs.size() < op.inputs.size()) node.inputs.push_back(StepOf(index));
      for (const ValueId variable : variables[index]) {
        node.outputs.push_back(graph_.AddUnique(graph_.NameOf(variable) + ".next"));
        step_.updates.push_back({variable, node.outputs.back()});
      }
      graph_.nodes.push_back(node);
      // An infinite square divides the update to 0. Any other state shows in the weights.
      for (size_t output = 0; output < node.outputs.size(); ++output) {
        const absl::string_view name = op.outputs[output].name;
        if (name == "mean" || name == "velocity") continue;
        step_.update_sums.push_back(Apply("reduce_sum", {node.outputs[output]}));
      }
    }
    return std::move(step_);
  }

 private:
  ValueId Apply(const char* op, ValueIds inputs, Attrs attrs = {}) {
    return graph_.Append(op, std::move(inputs), absl::StrCat("optimizer/", op), std::move(attrs));
  }
  ValueId Number(double value) {
    return graph_.AppendLeaf(LeafKind::kConstant, "optimizer/number",
                             Tensor::Scalar(kFloat64, value));
  }
  ValueId Times(ValueId value, ValueId scalar) {
    return Apply("multiply", {value, Apply("cast_like", {scalar, value})});
  }

  // As in PyTorch, each weight counts its own steps, and a frozen one takes none.
  ValueId StepOf(size_t index) {
    const int64_t missed =
        setup_.steps - StepsOf(setup_, graph_.NameOf(weights_[index]), sizes_[index]);
    const ValueId step = step_.steps[std::min(index, step_.steps.size() - 1)];
    const auto [found, is_new] = steps_by_missed_.emplace(std::pair(step, missed), step);
    if (is_new && missed != 0) {
      const ValueId count = graph_.AppendLeaf(LeafKind::kConstant, "optimizer/missed",
                                              Tensor::FromInts({kInt64, {}}, {missed}));
      found->second = Apply("subtract", {step, count});
    }
    return found->second;
  }

  ValueId RateOf(ValueId weight) {
    const double usual = *setup_.optimizer.rate;
    if (rates_[weight] == usual) return step_.rate;
    const auto [found, is_new] = scaled_rates_.emplace(rates_[weight], kNoValue);
    if (is_new) found->second = Apply("multiply", {step_.rate, Number(rates_[weight] / usual)});
    return found->second;
  }

  double WeightDecay(ValueId weight, bool decoupled) const {
    return decoupled == (setup_.decoupled_decay || setup_.optimizer.name == "adamw")
               ? decays_[weight]
               : 0;
  }

  ValueId Regularized(ValueId gradient, ValueId weight) {
    const double l1 = setup_.optimizer.l1.value_or(0);
    const double l2 = setup_.optimizer.l2.value_or(0) + WeightDecay(weight, /*decoupled=*/false);
    if (l1 != 0) gradient = Apply("add", {gradient, Times(Apply("sign", {weight}), Number(l1))});
    if (l2 != 0) gradient = Apply("add", {gradient, Times(weight, Number(l2))});
    // SameDiff maximises by adding the whole update, with its regularisation and decay.
    return setup_.maximize ? Apply("neg", {gradient}) : gradient;
  }

  ValueId Decayed(ValueId weight) {
    if (WeightDecay(weight, /*decoupled=*/true) == 0) return weight;
    ValueId part = Number(WeightDecay(weight, /*decoupled=*/true));
    if (!setup_.decay_ignores_rate) part = Apply("multiply", {part, RateOf(weight)});
    return Apply(setup_.maximize ? "add" : "subtract", {weight, Times(weight, part)});
  }

  void AppendState(const std::string& name, std::vector<ValueIds>& variables) {
    const std::vector<ValueId> zeros = AppendZerosLike(graph_, weights_, "." + name);
    const auto stored = setup_.state.find(name);
    for (size_t index = 0; index < zeros.size(); ++index) {
      const std::string& parameter = graph_.NameOf(weights_[index]);
      variables[index].push_back(zeros[index]);
      step_.states.push_back({name, parameter, zeros[index]});
      if (stored == setup_.state.end()) continue;
      Tensor& data = graph_.leaves[graph_.leaves.size() - zeros.size() + index].data;
      if (const Tensor* found = FindState(stored->second, parameter, data.size())) {
        data = found->Cast(data.dtype()).Reshaped(data.shape()).Clone();
      }
    }
  }

  Graph& graph_;
  const StoredTraining& setup_;
  absl::Span<const ValueId> weights_;
  const std::vector<double> rates_;  // By value, as are the decays.
  const std::vector<double> decays_;
  std::vector<int64_t> sizes_;  // Of the weights.
  OptimizerStep step_;
  std::map<std::pair<ValueId, int64_t>, ValueId> steps_by_missed_;
  std::map<double, ValueId> scaled_rates_;
};

}  // namespace

std::vector<std::string> OptimizerNames() {
  std::vector<std::string> names;
  for (const Optimizer& optimizer : kOptimizers) names.emplace_back(optimizer.name);
  return names;
}

std::string OptimizerOf(const OptimizerSettings& settings) {
  if (settings.name.empty()) return "adam";
  return settings.name == "sgd" && settings.momentum.value_or(0) != 0 ? "momentum" : settings.name;
}

StoredTraining Restarted(StoredTraining stored) {
  stored.state.clear();
  stored.steps_by_parameter.clear();
  stored.steps = stored.epochs = 0;
  return stored;
}

StoredTraining ChooseOptimizer(const std::optional<StoredTraining>& stored,
                               const OptimizerSettings& given) {
  StoredTraining setup = stored.value_or(StoredTraining());
  OptimizerSettings& settings = setup.optimizer;
  Require(setup.unsupported.empty() || !given.name.empty(),
          "the stored training set-up needs what flatgrad lacks: ", setup.unsupported,
          ". Choose an optimizer with --optimizer.");
  if (!given.name.empty() && OptimizerOf(given) != OptimizerOf(settings)) {
    settings.name = given.name;
    setup = Restarted(std::move(setup));
    setup.rate_in_velocity = setup.uncorrected_epsilon = false;
    for (const Setting& setting : kSettings) {
      if (setting.is_attr) (settings.*setting.field).reset();
    }
  }
  for (const Setting& setting : kSettings) {
    if (given.*setting.field) settings.*setting.field = given.*setting.field;
  }
  if (!given.schedule.kind.empty()) settings.schedule = given.schedule;
  if (given.warmup_steps) settings.warmup_steps = given.warmup_steps;
  settings.name = OptimizerOf(settings);
  if (settings.name == "sgd") settings.momentum.reset();
  if (settings.name == "adamw" && !settings.weight_decay) settings.weight_decay = kAdamWDecay;
  if (!settings.rate) settings.rate = FindOptimizer(settings.name).default_rate;
  settings.rates = given.rates;
  settings.weight_decays = given.weight_decays;
  if (settings.rate == 0 && !settings.rates.empty()) {
    settings.rate = std::ranges::max(settings.rates, {}, &GlobValue::value).value;
    settings.rates.push_back({"*", 0});
  }
  CheckSettings(settings);
  return setup;
}

std::vector<double> ValuesByGlob(const Graph& graph, absl::Span<const GlobValue> globs,
                                 double otherwise) {
  std::vector<double> values(graph.value_count(), otherwise);
  std::vector<std::vector<ValueId>> found;  // By each glob.
  std::vector<size_t> finders(graph.value_count(), globs.size());
  for (const auto& [glob, value] : globs) {
    std::vector<ValueId> weights = FindParameters(graph, {glob});
    std::ranges::sort(weights);
    std::vector<bool> beats(globs.size() + 1, true);
    for (size_t earlier = 0; earlier < found.size(); ++earlier) {
      beats[earlier] =
          weights.size() < found[earlier].size() && std::ranges::includes(found[earlier], weights);
    }
    for (const ValueId weight : weights) {
      if (!beats[finders[weight]]) continue;
      finders[weight] = found.size();
      values[weight] = value;
    }
    found.push_back(std::move(weights));
  }
  return values;
}

int64_t StepsOf(const StoredTraining& setup, const std::string& parameter, int64_t size) {
  // A file that was saved without any state counts on for all, as SameDiff does.
  if (setup.state.empty()) return setup.steps;
  const auto own = setup.steps_by_parameter.find(parameter);
  const bool is_counted = own != setup.steps_by_parameter.end();
  for (const auto& [name, states] : setup.state) {
    const Tensor* state = FindState(states, parameter, size);
    if (state == nullptr) continue;
    if (is_counted) return std::min(own->second, setup.steps);
    if (!IsAllZeros(*state)) return setup.steps;
  }
  return 0;
}

std::string Describe(const OptimizerSettings& settings) {
  std::string text = settings.name;
  for (const Setting& setting : kSettings) {
    const std::optional<double> value = settings.*setting.field;
    if (value) absl::StrAppend(&text, ", ", setting.name, " ", *value);
  }
  for (const auto& [glob, value] : settings.rates) {
    absl::StrAppend(&text, ", rate ", value, " for ", Quoted(glob));
  }
  for (const auto& [glob, value] : settings.weight_decays) {
    absl::StrAppend(&text, ", weight decay ", value, " for ", Quoted(glob));
  }
  if (settings.warmup_steps) absl::StrAppend(&text, ", ", *settings.warmup_steps, " warm-up steps");
  const RateSchedule& schedule = settings.schedule;
  if (!schedule.kind.empty()) absl::StrAppend(&text, ", ", schedule.kind, " schedule");
  if (schedule.factor) absl::StrAppend(&text, ", factor ", *schedule.factor);
  if (schedule.period) {
    absl::StrAppend(&text, ", period ", *schedule.period,
                    schedule.counts_epochs ? " epochs" : " steps");
  }
  return text;
}

OptimizerStep AppendOptimizer(Graph& graph, const StoredTraining& setup, const Clipping& clipping,
                              absl::Span<const ValueId> weights, std::vector<ValueId> gradients,
                              Counting counting) {
  Appender appender(graph, setup, weights, counting);
  if (clipping.value > 0) appender.ClipValues(gradients, clipping.value);
  if (clipping.norm > 0) appender.ClipNorm(gradients, clipping.norm);
  return std::move(appender).Finish(gradients);
}

std::vector<ValueId> AppendZerosLike(Graph& graph, absl::Span<const ValueId> like,
                                     absl::string_view suffix) {
  const std::vector<const Leaf*> leaves = IndexLeaves(graph);
  std::vector<TensorType> types;
  for (const ValueId value : like) types.push_back(leaves[value]->data.type());
  std::vector<ValueId> zeros;
  for (size_t index = 0; index < like.size(); ++index) {
    zeros.push_back(graph.AppendLeaf(LeafKind::kConstant,
                                     absl::StrCat(graph.NameOf(like[index]), suffix),
                                     Tensor::Zeros(types[index])));
  }
  return zeros;
}

}  // namespace flatgrad::runtime

// libnd4j's updaters. Each is an optimizer's step for weights of 0, and gives what is to be
// subtracted from the weights, and then the new states.
#include <algorithm>

#include "ops/language/registry.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

struct Updater {
  const char* name;
  const char* doc;
  const char* step;
  std::vector<Port> states;
  std::vector<std::pair<const char*, double>> settings;  // With the step's names, and defaults.
  Attrs fixed;                                           // The step's other attributes.
  const char* sample;

  // Then it counts its steps, and has the mean second where the step has it first.
  bool is_like_adam() const { return settings.size() == 4; }
};

Exprs Update(const Call& call, const Updater& updater) {
  const size_t first_setting = 1 + updater.states.size();
  Exprs operands = {ZerosLike(call[0]), call[0]};
  for (const Expr state : call.inputs().subspan(1, updater.states.size())) {
    Require(state.shape() == call[0].shape(), "a state is ", ToString(state),
            ", but must have the shape of the gradient ", ToString(call[0]));
    operands.push_back(state);
  }
  Expr rate = Scalar(call[0], 1);
  Attrs attrs = updater.fixed;
  for (size_t index = 0; index < updater.settings.size(); ++index) {
    const absl::string_view name = updater.settings[index].first;
    const Expr given = call[first_setting + index];
    if (name == "rate") {
      rate = given ? AsScalar(given, "rate")
                   : call.Constant(Tensor::Scalar(kFloat64, call.Float(name)));
    } else if (updater.fixed.Find(name) == nullptr) {
      attrs.Set(name, given ? given.ReadFloat() : call.Float(name));
    }
  }
  operands.push_back(rate);
  if (updater.is_like_adam()) {
    std::swap(operands[2], operands[3]);
    operands.push_back(IntConstant(rate, call.Int("iteration")) + 1);
  }
  Exprs results = ApplyAll(updater.step, operands, attrs);
  results[0] = 0 - results[0];
  if (updater.is_like_adam()) std::swap(results[1], results[2]);
  return results;
}

std::vector<Updater> Updaters() {
  const std::vector<std::pair<const char*, double>> adam = {
      {"rate", 1e-3}, {"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-8}};
  return {
      {"sgd_updater",
       "What sgd_step would subtract from the weights. The other updaters do likewise, and then "
       "give their new states. Each setting is an operand or an attribute.",
       "sgd_step",
       {},
       {adam[0]},
       {},
       "[1]{4} []{0.5} -> [1]{2}"},
      {"nesterovs_updater",
       "For momentum_step with nesterov and rate_in_velocity.",
       "momentum_step",
       {"velocity"},
       {adam[0], {"momentum", 0.9}},
       {{"nesterov", true}, {"rate_in_velocity", true}},
       "[1]{4} [1]{2} rate=0.5 momentum=0.5 -> [1]{2.5} [1]{-1}"},
      {"adam_updater",
       "For adam_step with uncorrected_epsilon. The iteration counts from 0.",
       "adam_step",
       {"square", "mean"},
       adam,
       {{"uncorrected_epsilon", true}},
       "[1]{4} [1]{0} [1]{2} rate=1 beta1=0.5 beta2=0.75 epsilon=1 -> [1]{1} [1]{4} [1]{3}"},
      {"ams_grad_updater",
       "For amsgrad_step with uncorrected_epsilon.",
       "amsgrad_step",
       {"square", "mean", "peak"},
       adam,
       {{"uncorrected_epsilon", true}},
       "[1]{4} [1]{0} [1]{2} [1]{9} rate=1 beta1=0.5 beta2=0.75 epsilon=1 "
       "-> [1]{0.75} [1]{4} [1]{3} [1]{9}"},
      {"ada_max_updater",
       "For adamax_step. As in libnd4j, epsilon is 1e-32 whatever is given.",
       "adamax_step",
       {"peak", "mean"},
       adam,
       {{"epsilon", 1e-32}},
       "[1]{4} [1]{16} [1]{2} rate=1 beta1=0.5 beta2=0.5 iteration=1 -> [1]{0.5} [1]{8} [1]{3}"},
      {"nadam_updater",
       "For nadam_step.",
       "nadam_step",
       {"square", "mean"},
       adam,
       {},
       "[1]{4} [1]{0} [1]{2} rate=1 beta1=0.5 beta2=0.75 epsilon=2 -> [1]{1.75} [1]{4} [1]{3}"},
      {"rms_prop_updater",
       "For rmsprop_step.",
       "rmsprop_step",
       {"square"},
       {adam[0], {"beta2", 0.95}, adam[3]},
       {},
       "[1]{4} [1]{0} []{3} []{0.75} []{1} -> [1]{4} [1]{4}"},
      {"ada_grad_updater",
       "For adagrad_step.",
       "adagrad_step",
       {"square"},
       {adam[0], {"epsilon", 1e-6}},
       {},
       "[1]{4} [1]{9} rate=3 epsilon=1 -> [1]{2} [1]{25}"},
      {"ada_delta_updater",
       "For adadelta_step with a rate of 1.",
       "adadelta_step",
       {"square", "update_square"},
       {{"beta2", 0.95}, {"epsilon", 1e-6}},
       {},
       "[1]{4} [1]{0} [1]{4} beta2=0.75 epsilon=5 -> [1]{4} [1]{4} [1]{7}"},
  };
}

}  // namespace

void AddUpdatersOps(OpRegistry& registry) {
  for (const Updater& updater : Updaters()) {
    Op op = {.name = updater.name,
             .doc = updater.doc,
             .inputs = updater.states,
             .outputs = updater.states,
             .no_gradient = true,
             .expand = Expansion(
                 std::function([updater](const Call& call) { return Update(call, updater); })),
             .samples = {updater.sample}};
    op.inputs.insert(op.inputs.begin(), "gradient");
    op.outputs.insert(op.outputs.begin(), "update");
    for (const auto& [name, value] : updater.settings) {
      op.inputs.push_back(Optional(Setting(Untyped(name))));
      op.attrs.emplace_back(name, value);
    }
    if (updater.is_like_adam()) op.attrs.emplace_back("iteration", 0);
    registry.Add(std::move(op));
  }
}

}  // namespace flatgrad::ops

#include "runtime/explain/subjects.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "graph/origin.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::explaining {
namespace {

using runtime::OpKind;
using runtime::Walk;

// Of [batch, channels, places...] or [batch, places..., channels].
IntSpan GridOf(const Shape& shape, bool channels_last) {
  if (shape.size() < 3) return {};
  return IntSpan(shape).subspan(channels_last ? 1 : 2, shape.size() - 2);
}

bool LiesIn(const Node& node, const std::string& module) {
  return node.origin &&
         (node.origin->module == module || absl::StartsWith(node.origin->module, module + "."));
}

}  // namespace

Anatomy::Anatomy(const Graph& graph, ValueId output, absl::Span<const ValueId> inputs,
                 const NamedTensors& lone, const runtime::Evaluator& evaluator)
    : graph_(graph),
      output_(output),
      inputs_(inputs.begin(), inputs.end()),
      is_between_(graph.Ancestors({output})),
      types_(graph.value_count()) {
  const std::vector<bool> sampled = runtime::Descendants(graph, inputs);
  Require(sampled[output], Quoted(graph.NameOf(output)), " depends on no input.");
  std::vector<ValueId> values;
  for (ValueId value = 0; value < graph.value_count(); ++value) {
    is_between_[value] = is_between_[value] && sampled[value];
    if (is_between_[value]) values.push_back(value);
  }
  std::vector<TensorType> types = evaluator.TypesOf(graph, values, lone);
  for (size_t at = 0; at < values.size(); ++at) types_[values[at]] = std::move(types[at]);
}

int64_t Anatomy::bytes() const {
  int64_t sum = 0;
  for (size_t value = 0; value < types_.size(); ++value) {
    if (is_between_[value]) sum += types_[value].bytes();
  }
  return sum;
}

// Follows the integers through the nodes that read no other samples, to the first floats. A table
// gives each integer a row, and may be quantised.
std::optional<Anatomy::Subject> Anatomy::FloatsFor(ValueId input, bool by_table) const {
  if (IsFloat(types_[input].dtype)) return Subject{input, input};
  const Walk walk(graph_);
  const int64_t count = types_[input].size();
  std::map<ValueId, Subject> reached = {{input, {input, input}}};
  for (const Node& node : graph_.nodes) {
    const ValueId result = node.outputs[0];
    if (result == kNoValue || !is_between_[result]) continue;
    const auto is_reached = [&](ValueId x) { return reached.contains(x); };
    const auto is_other = [&](ValueId x) {
      return x != kNoValue && is_between_[x] && !is_reached(x);
    };
    const auto* from = std::ranges::find_if(node.inputs, is_reached);
    if (from == node.inputs.end() || std::ranges::any_of(node.inputs, is_other)) continue;
    Subject next = reached[*from];
    const TensorType& type = types_[result];
    const bool looks_up = by_table && !next.is_embedded && *from == OperandOf(node, 1) &&
                          absl::StartsWith(node.op, "gather") &&
                          type.shape.size() > types_[*from].shape.size() && count > 0 &&
                          type.size() == count * type.shape.back();
    const bool keeps = walk.Is(node, {OpKind::kSameOrder}) ||
                       (next.is_embedded && type.shape == types_[*from].shape);
    if (!looks_up && !keeps) continue;
    next.value = result;
    next.steps.push_back(node);
    next.is_embedded |= looks_up;
    if (!IsFloat(type.dtype)) {
      reached[result] = std::move(next);
    } else if (next.is_embedded == by_table) {
      return next;
    }
  }
  return std::nullopt;
}

std::vector<Anatomy::Subject> Anatomy::Subjects(absl::Span<const std::string> patterns) const {
  std::vector<ValueId> chosen = runtime::FindValues(graph_, patterns);
  for (const ValueId value : chosen) {
    Require(std::ranges::count(inputs_, value) > 0, Quoted(graph_.NameOf(value)),
            " is not among the inputs with samples that ", Quoted(graph_.NameOf(output_)),
            " depends on: ", QuotedList(runtime::NamesOf(graph_, inputs_)), ".");
  }
  const auto& text = graph_.signature().preparation.text;
  if (chosen.empty() && text && std::ranges::count(inputs_, graph_.Find(text->tokens)) > 0) {
    chosen = {graph_.Find(text->tokens)};
  }
  std::vector<Subject> subjects;
  // Integers that are only cast may be a mask, so they count if they are named or all there is.
  for (const bool takes_casts : {!chosen.empty(), true}) {
    for (const ValueId input : chosen.empty() ? inputs_ : chosen) {
      std::optional<Subject> found = FloatsFor(input, /*by_table=*/true);
      if (!found && takes_casts) found = FloatsFor(input, /*by_table=*/false);
      Require(
          found || chosen.empty(), "input ", Quoted(graph_.NameOf(input)),
          " holds integers that are neither cast to floats nor looked up in a table, so it has ",
          "no gradient.");
      if (found) subjects.push_back(*std::move(found));
    }
    if (!subjects.empty()) return subjects;
  }
  Refuse(
      "no input holds floats, or tokens that are looked up in a table, so there is no gradient.");
}

std::vector<ValueId> Anatomy::Convolutions() const {
  std::vector<ValueId> results;
  for (const Node& node : graph_.nodes) {
    const ValueId result = node.outputs[0];
    if (result == kNoValue || !is_between_[result]) continue;
    const ops::Op* op = runtime::BuiltinOf(graph_, node);
    const bool convolves = op != nullptr && absl::StrContains(op->name, "conv");
    if (convolves && ElementCount(GridOf(types_[result].shape, false)) > 1)
      results.push_back(result);
  }
  return results;
}

Anatomy::Layer Anatomy::LayerNamed(const std::string& name) const {
  const std::vector<ValueId> convolutions = Convolutions();
  const auto has_channels = [&](ValueId x) {
    return x != kNoValue && is_between_[x] && IsFloat(types_[x].dtype) &&
           ElementCount(GridOf(types_[x].shape, false)) > 1;
  };
  ValueId value = graph_.Find(name);
  if (name.empty()) {
    Require(!convolutions.empty(), "Grad-CAM needs a convolution, and ",
            Quoted(graph_.NameOf(output_)),
            " depends on none. Name a value with --layer, or choose another --method.");
    value = convolutions.back();
    const IntSpan grid = GridOf(types_[value].shape, false);
    const std::vector<bool> follows = runtime::Descendants(graph_, {value});
    for (const Node& node : graph_.nodes) {
      const ValueId x = node.outputs[0];
      if (has_channels(x) && follows[x] && x != output_ && GridOf(types_[x].shape, false) == grid)
        value = x;
    }
    return {value, false};
  }
  for (auto node = graph_.nodes.rbegin(); value == kNoValue && node != graph_.nodes.rend();
       ++node) {
    if (LiesIn(*node, name) && has_channels(node->outputs[0])) value = node->outputs[0];
  }
  if (value == kNoValue) value = runtime::FindValues(graph_, {name}).back();
  Require(has_channels(value), "--layer ", Quoted(name),
          " must be floats with channels on a grid, ", "which lie between an input and ",
          Quoted(graph_.NameOf(output_)), ".");
  // Convolutions have their channels first. TensorFlow's models move them to the end in between.
  const auto is_a_grid = [&](bool channels_last) {
    return std::ranges::any_of(convolutions, [&](ValueId x) {
      return GridOf(types_[x].shape, false) == GridOf(types_[value].shape, channels_last);
    });
  };
  return {value, !is_a_grid(false) && (is_a_grid(true) || types_[value].shape.size() == 3)};
}

}  // namespace flatgrad::explaining

// Follows a NaN or an infinity from a result back to the step that made it.
//
// One element is followed at a time. A step is run again with its non-finite operand elements made
// finite: if the element stays bad the step made it, and otherwise a search finds an operand
// element that it needs. So a value that is masked on the way is never blamed.
#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "runtime/debug/checks.h"

namespace flatgrad::debug {
namespace {

constexpr size_t kMaxOperandsShown = 4;

// An element of a value, or of a step's operand.
struct Spot {
  int32_t which;
  int64_t element;
};

struct Trail {
  int step;
  Spot made;                  // The step's bad result.
  std::optional<Spot> given;  // If that comes from a value that no step made.
  std::vector<int> path;      // The steps from the result back to this one.
  ValueId result;
};

int64_t FirstNonFinite(const Tensor& tensor) {
  const Numbers numbers = tensor.ToDoubles();
  return std::ranges::find_if(numbers, [](double x) { return !std::isfinite(x); }) -
         numbers.begin();
}

template <typename Float>
Tensor WithoutZeros(const Tensor& tensor, Float tiny) {
  Tensor copy = Tensor::Uninitialized(tensor.type());
  std::replace_copy(tensor.data<Float>(), tensor.data<Float>() + tensor.size(),
                    copy.mutable_data<Float>(), Float{0}, tiny);
  return copy;
}

// A partner's results with a tiny upstream in the place of each zero, which reveals the slopes that
// are NaN or infinite. None if there is no zero.
Tensors Revealed(const Trace& trace, const Step& step, Tensors operands) {
  if (step.use.gradients.empty() || step.role != Step::kNode) return {};
  bool any_zero = false;
  for (Tensor& upstream : absl::MakeSpan(operands).subspan(step.use.gradients.size())) {
    if (!HoldsFloats(upstream) || Summarise(upstream).zeros == 0) continue;
    any_zero = true;
    const DType dtype = upstream.dtype();
    upstream =
        dtype == kFloat64
            ? WithoutZeros(upstream, 1e-20)
            : WithoutZeros(upstream.Cast(kFloat32), dtype == kFloat16 ? 1e-7F : 1e-20F).Cast(dtype);
  }
  return any_zero ? trace.Run(step, operands) : Tensors();
}

// A partner where 0 times a NaN or an infinite slope is NaN.
Tensors RunAsIeee(const Trace& trace, const Step& step, const Tensors& operands) {
  Tensors gradients = trace.Run(step, operands);
  const Tensors revealed = Revealed(trace, step, operands);
  for (size_t index = 0; index < revealed.size(); ++index) {
    if (!revealed[index] || Summarise(revealed[index]).non_finite == 0) continue;
    Numbers gradient = gradients[index].ToDoubles();
    const Numbers tiny = revealed[index].ToDoubles();
    for (size_t i = 0; i < tiny.size(); ++i) {
      if (std::isfinite(gradient[i]) && !std::isfinite(tiny[i])) gradient[i] = NAN;
    }
    gradients[index] = Tensor::FromDoubles(gradients[index].type(), gradient);
  }
  return gradients;
}

Trace UnderIeee(Trace trace) {
  for (size_t index = trace.forward_steps; index < trace.steps.size(); ++index) {
    const Step& step = trace.steps[index];
    Tensors results = RunAsIeee(trace, step, trace.TensorsOf(step.inputs));
    for (size_t output = 0; output < results.size(); ++output) {
      if (!results[output] ||
          results[output].Identical(trace.values[step.outputs[output]].tensor)) {
        continue;
      }
      trace.Store(step.outputs[output], std::move(results[output]));
    }
  }
  return trace;
}

class Search {
 public:
  Search(const Trace& trace, bool ieee) : trace_(trace), ieee_(ieee), since_(trace.values.size()) {
    for (int index = 0; index < std::ssize(trace.steps); ++index) {
      int since = index + 1;
      for (const ValueId input : trace.steps[index].inputs) {
        if (IsBad(input)) since = std::min(since, since_[input]);
      }
      for (const ValueId output : trace.steps[index].outputs) {
        if (output != kNoValue) since_[output] = since;
      }
    }
  }

  // The trail with the earliest start, from the ends or, if they are finite, from the gradients.
  std::optional<Trail> First() {
    std::vector<ValueId> results;
    for (const ValueId end : trace_.problem->ends) results.push_back(trace_.outermost[end]);
    if (std::ranges::none_of(results, [&](ValueId value) { return IsBad(value); })) {
      for (const ValueId value : trace_.problem->wrt) results.push_back(trace_.GradientOf(value));
    }
    // The first that was made has the shortest trail, and that often settles all the others.
    std::erase_if(results, [&](ValueId value) { return !IsBad(value); });
    std::ranges::stable_sort(results, {},
                             [&](ValueId value) { return trace_.values[value].producer; });
    std::optional<Trail> first;
    for (const ValueId result : results) {
      if (first && since_[result] > first->step) continue;  // Its trail cannot start earlier.
      std::optional<Trail> trail = Follow(result);
      if (trail && (!first || trail->step < first->step)) first = std::move(trail);
    }
    return first;
  }

 private:
  bool IsBad(ValueId value) const {
    return value != kNoValue && trace_.values[value].summary.non_finite > 0;
  }

  // Nothing if the trail joins an earlier one, or no step is on it.
  std::optional<Trail> Follow(ValueId result) {
    Trail trail{.result = result};
    std::optional<std::pair<size_t, Spot>> first_nan;  // With the length of the path up to it.
    for (Spot spot{result, FirstNonFinite(trace_.values[result].tensor)};;) {
      const int producer = trace_.values[spot.which].producer;
      if (producer < 0) {
        trail.given = spot;
        return trail.path.empty() ? std::nullopt : std::optional(trail);
      }
      if (!followed_.insert(spot.which).second) return std::nullopt;
      trail.path.push_back(trail.step = producer);
      trail.made = spot;
      const std::optional<Spot> cause = CauseOf(trace_.steps[producer], spot);
      if (std::isnan(trace_.values[spot.which].tensor.DoubleAt(spot.element))) {
        first_nan = {trail.path.size(), spot};
      }
      if (!cause && first_nan && trace_.runner->WritesInfinity(*trace_.steps[producer].use.node)) {
        trail.path.resize(first_nan->first);
        std::tie(trail.step, trail.made) = std::pair(trail.path.back(), first_nan->second);
      }
      if (!cause) return trail;
      spot = *cause;
    }
  }

  // The operands' bad elements, those that have been bad for longest first.
  std::vector<Spot> Suspects(const Step& step) const {
    std::vector<int> inputs;
    for (int input = 0; input < std::ssize(step.inputs); ++input) {
      if (IsBad(step.inputs[input])) inputs.push_back(input);
    }
    std::ranges::sort(inputs, {},
                      [&](int input) { return std::pair(since_[step.inputs[input]], input); });
    std::vector<Spot> suspects;
    for (const int input : inputs) {
      const Numbers numbers = trace_.values[step.inputs[input]].tensor.ToDoubles();
      for (int64_t element = 0; element < std::ssize(numbers); ++element) {
        if (!std::isfinite(numbers[element])) suspects.push_back({input, element});
      }
    }
    return suspects;
  }

  // Whether `made` is bad even when the `healed` elements are finite. Two stand-ins are tried,
  // since no number lies in the domain of every op.
  bool StaysBad(const Step& step, Spot made, absl::Span<const Spot> healed) const {
    const size_t output = std::ranges::find(step.outputs, made.which) - step.outputs.begin();
    return std::ranges::all_of(std::array{0.5, 2.0}, [&](double stand_in) {
      Tensors operands = trace_.TensorsOf(step.inputs);
      int cloned = -1;
      for (const auto& [input, element] : healed) {
        if (std::exchange(cloned, input) != input) operands[input] = operands[input].Clone();
        operands[input].Set(element, stand_in);
      }
      const absl::StatusOr<Tensors> results = Guarded(
          [&] { return ieee_ ? RunAsIeee(trace_, step, operands) : trace_.Run(step, operands); });
      return results.ok() && made.element < (*results)[output].size() &&
             !std::isfinite((*results)[output].DoubleAt(made.element));
    });
  }

  std::optional<Spot> CauseOf(const Step& step, Spot made) const {
    std::vector<Spot> suspects = Suspects(step);
    // In element-wise work the cause lies at the same place, so that is tried first.
    const auto same = std::ranges::find_if(suspects, [&](const Spot& each) {
      return each.which == suspects[0].which && each.element == made.element;
    });
    if (same != suspects.end()) std::iter_swap(suspects.begin(), same);
    if (suspects.empty() || StaysBad(step, made, suspects)) return std::nullopt;
    size_t too_few = 0;  // Counts of suspects that are left as they are.
    size_t enough = suspects.size();
    for (size_t kept = 1; enough - too_few > 1; kept = (too_few + enough) / 2) {
      (StaysBad(step, made, absl::MakeSpan(suspects).subspan(kept)) ? enough : too_few) = kept;
    }
    return Spot{step.inputs[suspects[too_few].which], suspects[too_few].element};
  }

  const Trace& trace_;
  const bool ieee_;
  std::vector<int> since_;  // For a bad value, the start of the longest run of bad ones before it.
  absl::flat_hash_set<ValueId> followed_;
};

std::string DescribeSpot(const Trace& trace, Spot spot) {
  const Tensor& tensor = trace.values[spot.which].tensor;
  std::string words = Shown(tensor.DoubleAt(spot.element));
  if (tensor.rank() > 0)
    absl::StrAppend(&words, " at ", ToString(PositionOf(spot.element, tensor.shape())));
  const int64_t count = trace.values[spot.which].summary.non_finite;
  if (count > 1)
    absl::StrAppend(&words, " (", count, " of ", tensor.size(), " elements are not finite)");
  return words;
}

// Each operand's element at `position`, or its range if their shapes do not line up.
std::string DescribeOperands(const Trace& trace, const Step& step, const Shape& shape,
                             const Ints& position, std::vector<std::string>& names) {
  const auto lines_up = [&](ValueId input) {
    return input == kNoValue || BroadcastShapes(trace.values[input].tensor.shape(), shape) == shape;
  };
  const bool by_element =
      std::ranges::all_of(step.inputs, lines_up) && step.use.node->op != "matmul";
  std::vector<std::string> parts;
  for (const ValueId input : step.inputs) {
    if (input == kNoValue || !HoldsFloats(trace.values[input].tensor)) continue;
    const auto& [tensor, summary] =
        std::tie(trace.values[input].tensor, trace.values[input].summary);
    names.push_back(trace.NameOf(input));
    if (parts.size() == kMaxOperandsShown) continue;
    int64_t element = 0;
    for (int axis = 0; by_element && axis < tensor.rank(); ++axis) {
      const int64_t size = tensor.shape()[axis];
      element = element * size + position[position.size() - tensor.rank() + axis] % size;
    }
    parts.push_back(by_element
                        ? absl::StrCat(Quoted(names.back()), " = ", Shown(tensor.DoubleAt(element)))
                        : absl::StrCat(Quoted(names.back()), " in ", Shown(summary.least), " to ",
                                       Shown(summary.most)));
  }
  return parts.empty() ? "" : ", from " + absl::StrJoin(parts, " and ");
}

// A function with a partner of its own is one step, so its bodies get a trace of their own.
std::string DescribeInside(const Trace& trace, const Step& step) {
  const Graph* function = trace.runner->OwnPartner(*step.use.node);
  if (function == nullptr || step.role != Step::kNode) return "";
  if (!step.backward()) function = trace.runner->Function(step.use.node->op);
  Problem problem{function, Tensors(function->value_count()), function->outputs};
  const Tensors operands = trace.TensorsOf(step.inputs);
  size_t next = 0;
  for (const Leaf& leaf : function->leaves) {
    if (leaf.kind == LeafKind::kInput && next == operands.size()) return "";
    problem.leaves[leaf.value] = leaf.kind == LeafKind::kInput ? operands[next++] : leaf.data;
  }
  const Trace inner = RecordForward(problem, *trace.runner);
  const std::optional<Trail> trail = Search(inner, false).First();
  if (!trail) return "";
  return absl::StrCat(" In function ", Quoted(function->name), " it starts at ",
                      Describe(inner.NodeOf(inner.steps[trail->step])), ".");
}

Finding Report(const Trace& trace, const Trail& trail, const char* kind) {
  const Step& step = trace.steps[trail.step];
  const Tensor& made = trace.values[trail.made.which].tensor;
  Finding finding = trace.FindingAt(step, kind);
  finding.element = PositionOf(trail.made.element, made.shape());
  if (!step.use.gradients.empty()) {
    finding.input = std::ranges::find(step.outputs, trail.made.which) - step.outputs.begin();
  }
  if (trail.given) {
    finding.values = {trace.NameOf(trail.given->which)};
    finding.message = absl::StrCat("It reads ", Quoted(finding.values[0]), ", which is given with ",
                                   DescribeSpot(trace, *trail.given), ".");
  } else {
    finding.message =
        absl::StrCat(step.role == Step::kSum ? "Adding its gradient to others"
                     : step.backward()       ? "Its partner"
                                             : "It",
                     " gives ", DescribeSpot(trace, trail.made),
                     DescribeOperands(trace, step, made.shape(), *finding.element, finding.values),
                     ".", DescribeInside(trace, step));
  }
  absl::StrAppend(&finding.message, " That reaches ", Quoted(trace.NameOf(trail.result)), ".");
  absl::flat_hash_set<std::pair<int, bool>> listed;  // A loop's nodes stand once.
  for (auto index = trail.path.rbegin(); index != trail.path.rend(); ++index) {
    const Step& on_path = trace.steps[*index];
    if (on_path.role == Step::kSum && *index != trail.step) continue;
    if (!listed.insert({on_path.site, on_path.backward()}).second) continue;
    finding.path.push_back(trace.PathOf(on_path.site) + (on_path.backward() ? " (backward)" : ""));
  }
  finding.reproduction = Reproduce(trace, step);
  return finding;
}

}  // namespace

bool FindNonFinite(const Trace& trace, CheckResult& result) {
  const std::optional<Trail> trail = Search(trace, false).First();
  if (trail) result.faults.push_back(Report(trace, *trail, "non_finite"));
  return trail.has_value();
}

bool DiffersUnderIeee(const Trace& trace, const Step& step) {
  return std::ranges::any_of(
      Revealed(trace, step, trace.TensorsOf(step.inputs)),
      [](const Tensor& gradient) { return gradient && Summarise(gradient).non_finite > 0; });
}

void FindIeeeNan(const Trace& trace, bool is_fault, CheckResult& result) {
  const Trace plain = UnderIeee(trace);
  const std::optional<Trail> trail = Search(plain, true).First();
  if (!trail) return;
  Finding finding = Report(plain, *trail, is_fault ? "non_finite" : "ieee_nan");
  finding.pattern = "zero_times_non_finite";
  // A forward value is to blame only together with the partner that multiplies it by zero.
  const auto partner = std::ranges::find_if(trail->path.rbegin(), trail->path.rend(),
                                            [&](int step) { return plain.steps[step].backward(); });
  finding.reproduction = Reproduce(plain, plain.steps[*partner]);
  absl::StrAppend(&finding.message,
                  " This happens only under plain IEEE rules, as in PyTorch and JAX, where a zero "
                  "upstream times an infinite or NaN slope is NaN. In flatgrad it is 0.");
  (is_fault ? result.faults : result.warnings).push_back(std::move(finding));
}

}  // namespace flatgrad::debug

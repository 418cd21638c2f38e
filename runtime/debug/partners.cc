// Holds each partner in a trace against finite differences, and explains a mismatch.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/random.h"
#include "base/threads.h"
#include "ops/primitives/strides.h"
#include "runtime/debug/checks.h"
#include "runtime/debug/comparison.h"
#include "runtime/debug/corner.h"

namespace flatgrad::debug {
namespace {

// Each operand takes several runs of the whole node. The partner of a built-in op with very many
// treats them all alike, so this many are judged, spread evenly.
constexpr size_t kMaxJudgedOperands = 64;
// Of operands and results together. Judging an operand takes about 0.1 us for each.
constexpr int64_t kMostJudgedElements = int64_t{1} << 17;

struct Explanation {
  const char* pattern = "";
  std::string words;
};

// One forward step and its partner, in the widest floats that they take.
class Bench {
 public:
  // `real` has the step's operands and results, or a corner of them.
  Bench(const Trace& trace, const Step& step, const Example& real)
      : runner_(*trace.runner), node_(*step.use.node), real_(real.operands) {
    const Step& partner = trace.steps[step.partner];
    const Tensors all = trace.TensorsOf(partner.inputs);
    const absl::Status status = Guarded([&] {
      outputs_ = runner_.Run({.node = &node_, .wide = true}, Widened(real_));
      if (!runner_.IsUserWritten(node_)) return;
      runner_.Run({.node = &node_, .gradients = partner.use.gradients, .wide = true}, Widened(all));
    });
    wide_ = status.ok();
    operands_ = wide_ ? Widened(real_) : real_;
    if (!wide_) outputs_ = real.results;
    for (size_t index = 0; index < outputs_.size(); ++index) {
      if (!HoldsFloats(outputs_[index])) continue;
      Tensor given = all[real_.size() + index];
      if (given && given.size() > outputs_[index].size())
        given = Corner(given, outputs_[index].shape());
      const bool fits = given && given.size() == outputs_[index].size();
      const Numbers part = fits ? given.ToDoubles() : Numbers(outputs_[index].size());
      upstream_.insert(upstream_.end(), part.begin(), part.end());
      epsilon_ = std::max(epsilon_, EpsilonOf(outputs_[index].dtype()));
    }
    settings_ = runner_.FactsOf({.node = &node_, .wide = wide_}, operands_).settings;
  }

  bool Has(const Example& example) const {
    return std::ranges::equal(real_, example.operands, {}, &Tensor::type, &Tensor::type);
  }

  Judgement JudgeOperand(size_t input, uint64_t key) const {
    if (settings_[input]) return {Verdict::kCannotTell};
    Subject subject{.x = operands_[input].ToDoubles(),
                    .outputs = Joined(outputs_),
                    .upstream = upstream_,
                    .forward =
                        [&](const Numbers& x, uint64_t shake) {
                          // As far as the operand itself moves to leave a tie.
                          const double distance =
                              subject.epsilon < EpsilonOf(kFloat32) ? 3e-3 : 3e-2;
                          return Forward(With(input, x, shake, distance));
                        },
                    .partner =
                        [&](const Numbers& x, const Numbers& upstream) {
                          return Gradient(With(input, x), input, upstream);
                        },
                    .epsilon = std::max(epsilon_, EpsilonOf(operands_[input].dtype())),
                    .thorough = runner_.IsUserWritten(node_)};
    if (subject.x.empty()) return {Verdict::kRight};
    Judgement judgement = Judge(subject, key);
    const bool unsure =
        judgement.verdict == Verdict::kCannotTell || judgement.verdict == Verdict::kAtKink;
    if (unsure && subject.thorough && subject.epsilon < EpsilonOf(kFloat32)) {
      subject.epsilon = EpsilonOf(kFloat32);  // It may take float64, and round it inside.
      Judgement coarse = Judge(subject, key);
      if (coarse.verdict == Verdict::kWrong || coarse.verdict == Verdict::kRight)
        judgement = coarse;
    }
    if (judgement.mismatch && IsIntended(input, *judgement.mismatch)) return {Verdict::kCannotTell};
    return judgement;
  }

  Explanation Explain(size_t input, const Judgement& judgement) const {
    const std::vector<Probe>& probes = judgement.probes;
    const Numbers first = Gradient(operands_, input, probes[0].upstream);
    if (Summarise(first).zeros == std::ssize(first)) {
      return {"all_zeros", "The partner gives nothing but zeros."};
    }
    if (first == Gradient(operands_, input, probes[1].upstream)) {
      return {"ignored_upstream", "The partner ignores its upstream gradient."};
    }
    const auto own = [&](const Probe& probe) { return Gradient(operands_, input, probe.upstream); };
    if (first.size() > 1 && Explains(probes, own)) {
      return {"one_element", "No other element is wrong."};
    }
    const double factor = judgement.mismatch->got / judgement.mismatch->expected;
    if (Explains(probes, own, -1)) return {"flipped_sign", "The sign is flipped."};
    if (IsSwapped(input, probes)) {
      return {"swapped_operands", "It is another operand's gradient: the two are swapped."};
    }
    if (LacksSum(input, probes, factor)) {
      return {"missing_sum",
              "The operand is broadcast, and its gradient is not summed over the copies."};
    }
    if (std::isfinite(factor) && Explains(probes, own, factor)) {
      return {"constant_factor", absl::StrFormat("Every element is %.4g times the truth.", factor)};
    }
    return {};
  }

 private:
  using GradientFor = absl::FunctionRef<Numbers(const Probe&)>;

  static Numbers Joined(const Tensors& tensors) {
    Numbers joined;
    for (const Tensor& tensor : tensors) {
      if (!HoldsFloats(tensor)) continue;
      const Tensor wide = tensor.Cast(kFloat64);
      joined.insert(joined.end(), wide.data<double>(), wide.data<double>() + wide.size());
    }
    return joined;
  }

  // The result borrows `numbers`.
  static Tensor Like(const Tensor& like, const double* numbers) {
    if (like.size() == 0) return like;
    return Tensor::Borrow({kFloat64, like.shape()}, numbers, nullptr).Cast(like.dtype());
  }

  Tensors With(size_t input, const Numbers& x, uint64_t shake = 0, double distance = 0) const {
    Tensors operands = operands_;
    for (size_t other = 0; other < operands.size() && shake != 0; ++other) {
      if (other == input || settings_[other] || !HoldsFloats(operands[other])) continue;
      Numbers numbers = operands[other].ToDoubles();
      for (int64_t i = 0; i < std::ssize(numbers); ++i) {
        const double size = numbers[i] == 0 ? 1 : numbers[i];
        numbers[i] += distance * size * RandomWeight(RandomBits(shake, other), i);
      }
      operands[other] = Tensor::FromDoubles(operands[other].type(), numbers);
    }
    operands[input] = Like(operands[input], x.data());
    return operands;
  }

  Numbers Forward(const Tensors& operands) const {
    const absl::StatusOr<Tensors> outputs =
        Guarded([&] { return runner_.Run({.node = &node_, .wide = wide_}, operands); });
    const bool fits =
        outputs.ok() && std::ranges::equal(*outputs, outputs_, {}, &Tensor::type, &Tensor::type);
    return fits ? Joined(*outputs) : Numbers(upstream_.size(), NAN);
  }

  Numbers Gradient(Tensors operands, size_t input, const Numbers& upstream,
                   bool derived = false) const {
    Use use{&node_, std::vector<bool>(operands.size()), wide_, derived};
    use.gradients[input] = true;
    const double* next = upstream.data();
    for (const Tensor& output : outputs_) {
      operands.push_back(HoldsFloats(output) ? Like(output, next) : Tensor());
      next += HoldsFloats(output) ? output.size() : 0;
    }
    const absl::StatusOr<Tensors> gradients = Guarded([&] { return runner_.Run(use, operands); });
    return gradients.ok() ? (*gradients)[input].ToDoubles() : Numbers(operands[input].size(), NAN);
  }

  // Whether the mismatch is just what an op in a body asks for, as stop_gradient does.
  bool IsIntended(size_t input, const Mismatch& mismatch) const {
    const auto is_judged = [&](const Node& node) { return runner_.IsJudged(node); };
    const auto stops = [&](const Graph* function) {
      return function != runner_.OwnPartner(node_) &&
             !std::ranges::all_of(function->nodes, is_judged);
    };
    if (std::ranges::none_of(runner_.Callees(node_), stops)) return false;
    const double derived = Gradient(operands_, input, mismatch.upstream, true)[mismatch.element];
    return std::fabs(derived - mismatch.got) < 1e-3 * std::fabs(mismatch.got - mismatch.expected);
  }

  // Whether `gradient` is `factor` times the true one, along every probe.
  static bool Explains(absl::Span<const Probe> probes, GradientFor gradient, double factor = 1) {
    return std::ranges::all_of(probes, [&](const Probe& probe) {
      const double measured = Weighted(probe.upstream, probe.slopes);
      const double gap = Weighted(probe.direction, gradient(probe)) / factor - measured;
      return std::fabs(gap) <= (factor == 1 ? 1 : 10) * probe.tolerance;
    });
  }

  bool IsSwapped(size_t input, absl::Span<const Probe> probes) const {
    for (size_t other = 0; other < operands_.size(); ++other) {
      if (other == input || !operands_[other] ||
          operands_[other].type() != operands_[input].type()) {
        continue;
      }
      Tensors swapped = operands_;
      std::swap(swapped[input], swapped[other]);
      const auto from_results = [&](const Probe& p) {
        return Gradient(operands_, other, p.upstream);
      };
      const auto from_operands = [&](const Probe& p) {
        return Gradient(swapped, input, p.upstream);
      };
      if (Explains(probes, from_results) || Explains(probes, from_operands)) return true;
    }
    return false;
  }

  // Whether the partner averages over the copies of a broadcast operand, or takes only the first.
  bool LacksSum(size_t input, absl::Span<const Probe> probes, double factor) const {
    const Tensor& operand = operands_[input];
    const Tensor& output = outputs_.front();
    if (!output || output.size() != std::ssize(upstream_) || output.size() <= operand.size() ||
        BroadcastShapes(operand.shape(), output.shape()) != output.shape()) {
      return false;
    }
    const double share = static_cast<double>(operand.size()) / static_cast<double>(output.size());
    if (std::fabs(factor / share - 1) < 1e-3) return true;
    const Ints strides =
        ops::BroadcastStrides(operand.shape(), DenseStrides(operand.shape()), output.shape());
    std::vector<Probe> first_copies(probes.begin(), probes.end());
    for (int64_t index = 0; index < output.size(); ++index) {
      const Ints position = PositionOf(index, output.shape());
      bool is_first = true;
      for (size_t axis = 0; axis < position.size(); ++axis) {
        is_first &= strides[axis] != 0 || position[axis] == 0;
      }
      for (Probe& probe : first_copies) probe.slopes[index] *= is_first ? 1 : 0;
    }
    return Explains(first_copies,
                    [&](const Probe& probe) { return Gradient(operands_, input, probe.upstream); });
  }

  const NodeRunner& runner_;
  const Node& node_;
  Tensors real_;
  bool wide_;
  Tensors operands_;
  Tensors outputs_;
  Numbers upstream_;
  double epsilon_ = 0;
  std::vector<bool> settings_;
};

void CheckShapes(const Trace& trace, const Step& step, PartnerOutcome& outcome) {
  const Tensors operands = trace.TensorsOf(trace.steps[step.partner].inputs);
  const Tensors gradients = trace.runner->RunOwnPartner(*step.use.node, operands);
  for (size_t input = 0; input < std::min(gradients.size(), step.inputs.size()); ++input) {
    const Shape& shape = gradients[input].shape();
    if (!HoldsFloats(operands[input]) || shape == operands[input].shape()) continue;
    const bool unsummed = BroadcastShapes(shape, operands[input].shape()) == shape &&
                          ElementCount(shape) != operands[input].size();
    Finding fault = WrongGradientAt(trace, step, input);
    fault.pattern = unsummed ? "missing_sum" : "wrong_shape";
    absl::StrAppend(
        &fault.message, " has shape ", ToString(shape), ", but the operand has ",
        ToString(operands[input].shape()), ".",
        unsummed ? " The operand is broadcast: sum its gradient back with sum_like." : "");
    outcome.verdicts[input] = Verdict::kWrong;
    outcome.faults.push_back(std::move(fault));
  }
}

void Count(Verdict verdict, Verdicts& counts) {
  int64_t* const by_verdict[] = {&counts.right, &counts.cannot_tell, &counts.at_kink,
                                 &counts.wrong};
  ++*by_verdict[static_cast<int>(verdict)];
}

}  // namespace

Finding WrongGradientAt(const Trace& trace, const Step& step, size_t input) {
  Finding fault = trace.FindingAt(step, "wrong_gradient");
  fault.pass = "backward";
  fault.input = static_cast<int>(input);
  fault.values = {trace.NameOf(step.inputs[input])};
  fault.message = absl::StrCat("The gradient of input ", input, " (", Quoted(fault.values[0]), ")");
  return fault;
}

PartnerOutcome CheckPartner(const Trace& trace, int index) {
  const Step& step = trace.steps[index];
  if (step.role != Step::kNode || step.partner < 0 || !trace.runner->IsJudged(*step.use.node))
    return {};
  PartnerOutcome outcome;
  outcome.verdicts.resize(step.inputs.size());
  CheckShapes(trace, step, outcome);
  const Example whole = {trace.TensorsOf(step.inputs), trace.TensorsOf(step.outputs)};
  std::optional<Bench> bench;
  bench.emplace(trace, step, CornerOf(*trace.runner, step.use, whole, kMostJudgedElements));
  const std::vector<bool>& wanted = trace.steps[step.partner].use.gradients;
  const size_t count = std::ranges::count(wanted, true);
  const bool sampled = count > kMaxJudgedOperands && !trace.runner->IsUserWritten(*step.use.node);
  for (size_t input = 0, seen = 0; input < step.inputs.size(); ++input) {
    if (!wanted[input] || outcome.verdicts[input]) continue;
    if (sampled && seen++ * kMaxJudgedOperands % count >= kMaxJudgedOperands) {
      outcome.verdicts[input] = Verdict::kCannotTell;
      continue;
    }
    Judgement judgement = bench->JudgeOperand(input, RandomBits(index, input));
    if (judgement.mismatch && !bench->Has(whole)) {  // A fault is told of the whole node.
      bench.emplace(trace, step, whole);
      judgement = bench->JudgeOperand(input, RandomBits(index, input));
    }
    outcome.verdicts[input] = judgement.verdict;
    if (!judgement.mismatch) continue;
    const Mismatch& mismatch = *judgement.mismatch;
    const Explanation explanation = bench->Explain(input, judgement);
    Finding fault = WrongGradientAt(trace, step, input);
    Place(fault, {.element = mismatch.element, .got = mismatch.got, .expected = mismatch.expected},
          trace.values[step.inputs[input]].tensor);
    fault.pattern = explanation.pattern;
    absl::StrAppend(&fault.message, " is ", Shown(mismatch.got), At(fault),
                    mismatch.real_upstream ? "" : " for a random upstream",
                    ", but finite differences give ", Shown(mismatch.expected), ".",
                    explanation.words.empty() ? "" : " ", explanation.words);
    outcome.faults.push_back(std::move(fault));
  }
  for (Finding& fault : outcome.faults)
    fault.reproduction = Reproduce(trace, trace.steps[step.partner]);
  return outcome;
}

SiteVerdicts CheckPartners(const Trace& trace, CheckResult& result) {
  std::vector<PartnerOutcome> outcomes(trace.forward_steps);
  runtime::ForEachInParallel(outcomes.size(), [&](size_t index) {
    outcomes[index] = CheckPartner(trace, static_cast<int>(index));
  });
  return ReportPartners(trace, std::move(outcomes), result);
}

SiteVerdicts ReportPartners(const Trace& trace, std::vector<PartnerOutcome> by_step,
                            CheckResult& result) {
  SiteVerdicts verdicts(trace.sites.size());
  for (int index = 0; index < trace.forward_steps; ++index) {
    const Step& step = trace.steps[index];
    PartnerOutcome& outcome = by_step[index];
    std::vector<std::optional<Verdict>>& gravest = verdicts[step.site];
    gravest.resize(std::max(gravest.size(), outcome.verdicts.size()));
    for (Finding& fault : outcome.faults) {
      if (gravest[*fault.input] == Verdict::kWrong) continue;  // An earlier iteration has told.
      result.faults.push_back(std::move(fault));
    }
    for (size_t input = 0; input < outcome.verdicts.size(); ++input) {
      if (outcome.verdicts[input]) Count(*outcome.verdicts[input], result.verdicts);
      gravest[input] = std::max(gravest[input], outcome.verdicts[input]);
    }
  }
  return verdicts;
}

}  // namespace flatgrad::debug

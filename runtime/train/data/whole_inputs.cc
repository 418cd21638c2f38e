#include "runtime/train/data/whole_inputs.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/one_of.h"
#include "base/refusal.h"
#include "graph/batch_axis.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/values/callees.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

using Names = std::set<std::string>;

constexpr int64_t kTrialSamples = 5;
constexpr double kTolerance = 1e-5;  // Of a loss whose terms are summed in another order.
constexpr double kHalfTolerance = 1e-2;
// Larger arrays that do not line up are not read, just to learn whether they are one batch.
constexpr double kMostBytesToTry = 0x1p30;

// Whether that operand of a built-in op says where to read or write in another.
bool Points(const ops::Op& op, size_t operand) {
  if (op.inputs.empty() || op.Is(OpKind::kClassLoss)) return false;
  return op.inputs[std::min(operand, op.inputs.size() - 1)].role == ops::Port::kIndex;
}

class Finder {
 public:
  Finder(const Graph& graph, absl::Span<const ValueId> losses, const NamedSamples& arrays,
         const Evaluator& evaluator)
      : graph_(graph),
        losses_(losses.begin(), losses.end()),
        arrays_(arrays),
        evaluator_(evaluator) {}

  Names Find(Warnings* warnings) const {
    Names all;
    Names stated;
    for (const auto& [name, array] : arrays_) {
      if (array->type().shape.empty()) continue;
      all.insert(name);
      if (graph_.signature().ports.BatchAxisOf(name) == kNoBatchAxis) stated.insert(name);
    }
    const Names rest = Without(all, stated);
    if (rest.empty()) return all;
    const TextInput* text = graph_.signature().preparation.text.get();
    if (text != nullptr && rest.contains(text->tokens) && LineUp(rest)) return stated;
    const Names sampled = Without(rest, FixedApart(rest));
    if (sampled != rest && LineUp(sampled) && AreSamples(sampled)) return Without(all, sampled);
    const bool is_plain =
        stated.empty() && sampled == rest && !HasSquare(rest) && !MayNumberRows(rest);
    if (LineUp(rest) && (is_plain || AreSamples(rest))) return stated;
    if (!AreOneBatch()) return stated;
    if (warnings != nullptr && stated.empty()) {
      warnings->emplace_back(
          "the model takes these arrays only as a whole, so all of them are one batch. "
          "If only some have no batch axis, name each as NAME=none in --batch-axis.");
    }
    return all;
  }

 private:
  static Names Without(Names names, const Names& others) {
    for (const std::string& name : others) names.erase(name);
    return names;
  }

  const Shape& ShapeOf(const std::string& name) const { return arrays_.at(name)->type().shape; }

  int64_t DeclaredCount(const std::string& name) const {
    const std::optional<Shape>& shape = graph_.FindLeaf(graph_.Find(name))->shape;
    const int64_t axis = graph_.signature().ports.BatchAxisOf(name);
    return shape && axis < std::ssize(*shape) ? (*shape)[axis] : kAnySize;
  }

  bool LineUp(const Names& names) const {
    return std::ranges::all_of(names, [&](const std::string& name) {
      return ShapeOf(name)[0] == ShapeOf(*names.begin())[0];
    });
  }

  // As a matrix of neighbours is, which has the samples along two axes.
  bool HasSquare(const Names& names) const {
    return std::ranges::any_of(names, [&](const std::string& name) {
      const Shape& shape = ShapeOf(name);
      return shape.size() > 1 && shape[0] > 1 && shape[1] == shape[0];
    });
  }

  // Whether one of these arrays may hold the numbers of another's rows, as a graph's edges do. Its
  // elements then index a value that comes from the arrays, or are compared with one that comes
  // from their sizes. Functions are not looked into, so any call with two such operands counts.
  bool MayNumberRows(const Names& names) const {
    std::vector<bool> follows(graph_.value_count());  // From them, if only from their sizes.
    for (const std::string& name : names) follows[graph_.Find(name)] = true;
    std::vector<bool> has_elements = follows;
    for (const Node& node : graph_.nodes) {
      const ops::Op* op = BuiltinOf(graph_, node);
      int following = 0;
      int with_elements = 0;
      bool points = !Callees::Of(graph_, node).functions.empty();
      for (size_t operand = 0; operand < node.inputs.size(); ++operand) {
        const ValueId value = node.inputs[operand];
        if (value == kNoValue || !follows[value]) continue;
        ++following;
        with_elements += has_elements[value] ? 1 : 0;
        points |= has_elements[value] && op != nullptr && Points(*op, operand);
      }
      if (op != nullptr && IsOneOf(op->name, {"equals", "not_equals"})) points = with_elements == 1;
      if (points && following > 1) return true;
      if (following > 0) MarkOutputs(node, follows);
      if (with_elements > 0 && (op == nullptr || !op->Is(OpKind::kSizes))) {
        MarkOutputs(node, has_elements);
      }
    }
    return false;
  }

  // Those that have the very size that is declared, which is not the batch size of the others.
  Names FixedApart(const Names& names) const {
    Names fixed;
    std::set<int64_t> batch_sizes;
    for (const std::string& name : names) {
      if (DeclaredCount(name) == ShapeOf(name)[0]) {
        fixed.insert(name);
      } else {
        batch_sizes.insert(DeclaredCount(name));
      }
    }
    std::erase_if(fixed, [&](const std::string& name) {
      return batch_sizes.empty() || batch_sizes.contains(DeclaredCount(name));
    });
    return fixed;
  }

  Evaluator::Trial Prepare() const {
    Graph graph = SamplesFirst(graph_);
    SwitchOffTrainingModes(graph);
    return evaluator_.Prepare(std::move(graph), losses_);
  }

  // Whether the model runs on a few of these, and gives the same loss for them in another order.
  bool AreSamples(const Names& names) const {
    const int64_t count = ShapeOf(*names.begin())[0];
    int64_t size = std::min(count, kTrialSamples);
    for (const std::string& name : names) {
      if (DeclaredCount(name) != kAnySize) size = DeclaredCount(name);
    }
    if (count == 0) return false;
    const absl::StatusOr<bool> agree = Guarded([&] {
      const Evaluator::Trial trial = Prepare();
      Ints samples = AtEvenSteps(size, count);
      double difference = 0;
      double slack = 0;
      for (const double sign : {1, -1}) {
        NamedTensors batch;
        for (const auto& [name, array] : arrays_) {
          batch[name] = names.contains(name) ? array->Take(samples) : array->All();
        }
        for (const Tensor& loss : trial(batch)) {
          for (const double term : loss.ToDoubles()) {
            difference += sign * term;
            slack += std::abs(term) * (HasHalves() ? kHalfTolerance : kTolerance);
          }
        }
        std::ranges::rotate(samples, samples.begin() + size / 2);
      }
      // A number that is not finite tells nothing, and is the first step's to report.
      return !(std::abs(difference) > slack) || DrawsNoise();
    });
    return agree.value_or(false);
  }

  bool HasHalves() const {
    return std::ranges::any_of(graph_.leaves,
                               [](const Leaf& leaf) { return leaf.dtype && IsHalf(*leaf.dtype); });
  }

  bool DrawsNoise() const {
    return std::ranges::any_of(graph_.nodes, [&](const Node& node) {
      return node.op != "dropout" && TakesKey(graph_, node);
    });
  }

  bool AreOneBatch() const {
    double bytes = 0;
    for (const auto& array : std::views::values(arrays_)) {
      if (!array->in_memory()) bytes += static_cast<double>(array->type().bytes());
    }
    const auto run = [&] {
      NamedTensors batch;
      for (const auto& [name, array] : arrays_) batch[name] = array->All();
      Prepare()(batch);
    };
    return bytes <= kMostBytesToTry && Guarded(run).ok();
  }

  const Graph& graph_;
  const std::vector<ValueId> losses_;
  const NamedSamples& arrays_;
  const Evaluator& evaluator_;
};

}  // namespace

std::set<std::string> FindWholeInputs(const Graph& graph, absl::Span<const ValueId> losses,
                                      const NamedSamples& arrays, const Evaluator& evaluator,
                                      Warnings* warnings) {
  return Finder(graph, losses, arrays, evaluator).Find(warnings);
}

}  // namespace flatgrad::runtime

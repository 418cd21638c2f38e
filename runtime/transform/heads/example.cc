#include "runtime/transform/heads/example.h"

#include "base/refusal.h"
#include "graph/batch_axis.h"
#include "graph/signature.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/text_feed.h"

namespace flatgrad::runtime {
namespace {

// For a free length: enough for the five halvings of a picture's network, or else the least.
constexpr int64_t kLongLength = 64;
constexpr int64_t kShortLength = 2;
constexpr int kMostLongAxes = 3;

int64_t InputAxis(const Graph& graph, const std::string& name) {
  return graph.signature().ports.BatchAxisOf(name);
}

// The array with `count` places along the axis, which repeat its own.
Tensor Resized(const Tensor& array, int64_t axis, int64_t count) {
  if (axis == kNoBatchAxis || axis >= array.rank() || array.shape()[axis] == 0) return array;
  return TakeAlong(array, axis, Iota(count));
}

NamedTensors BatchOf(const Graph& graph, absl::Span<const Leaf* const> inputs,
                     const NamedTensors& arrays, int64_t samples, int64_t length) {
  const auto is_given = [&](const std::string& name) {
    return arrays.contains(name) || std::ranges::any_of(inputs, [&](const Leaf* leaf) {
             return graph.NameOf(leaf->value) == name && !MayBeLeftOut(graph, *leaf);
           });
  };
  NamedTensors batch;
  for (const Leaf* leaf : inputs) {
    if (FollowsFromTokens(graph, *leaf, is_given)) continue;
    const std::string& name = graph.NameOf(leaf->value);
    const int64_t axis = InputAxis(graph, name);
    const bool declares_axis = leaf->shape && axis >= 0 && axis < std::ssize(*leaf->shape);
    const int64_t declared = declares_axis ? (*leaf->shape)[axis] : kAnySize;
    if (const auto found = arrays.find(name); found != arrays.end()) {
      batch[name] = Resized(found->second, axis, declared == kAnySize ? samples : declared);
    } else if (!leaf->data) {
      Require(leaf->shape.has_value(), "input ", Quoted(name),
              " declares no shape, so the output's is unknown. Give an array for it.");
      Shape shape = *leaf->shape;
      if (declares_axis && declared == kAnySize) shape[axis] = samples;
      const bool are_few = std::ranges::count(shape, kAnySize) <= kMostLongAxes;
      std::ranges::replace(shape, kAnySize, are_few ? length : kShortLength);
      batch[name] = Tensor::Zeros({leaf->dtype.value_or(kFloat32), shape});
    }
  }
  FillIn(graph, inputs, batch);
  return batch;
}

// The inputs that the batch may give another size along the axis, by their present size there.
std::map<int64_t, std::vector<std::string>> FreeAlong(const Graph& graph, const NamedTensors& batch,
                                                      int axis) {
  std::map<int64_t, std::vector<std::string>> names;
  for (const auto& [name, array] : batch) {
    const std::optional<Shape>& declared = graph.FindLeaf(graph.Find(name))->shape;
    if (axis < array.rank() && axis != InputAxis(graph, name) &&
        (!declared || (axis < std::ssize(*declared) && (*declared)[axis] == kAnySize))) {
      names[array.shape()[axis]].push_back(name);
    }
  }
  return names;
}

}  // namespace

Example::Example(const Graph& graph, ValueId value, const Evaluator& evaluator,
                 const NamedTensors& arrays)
    : graph_(graph), evaluator_(evaluator) {
  const std::vector<const Leaf*> inputs = NeededInputs(graph, {value});
  NamedTensors fed = arrays;
  for (const Leaf* leaf : inputs) {
    if (!leaf->data && fed.empty()) fed[graph.NameOf(leaf->value)] = {};
  }
  // Inputs that fix unlike sizes cannot all hold samples.
  fixed_ = Guarded([&] { return FixedBatchOf(graph, inputs, fed); }).value_or(kAnySize);
  if (fixed_ != kAnySize) samples_ = fixed_;
  const auto run_on = [&](const NamedTensors& given, int64_t length) {
    return Guarded([&] {
      arrays_ = BatchOf(graph, inputs, given, samples_, length);
      type_ = TypesOf({value})[0];
    });
  };
  if (run_on(arrays, kLongLength).ok()) return;
  const absl::Status status = run_on(arrays, kShortLength);
  // A few rows of some arrays make no sense, as of a matrix of neighbours.
  if (!status.ok() && (arrays.empty() || !run_on({}, kShortLength).ok())) OrRefuse(status);
}

int Example::BatchAxisOf(ValueId value, const Shape& shape) const {
  int64_t usual = 0;
  for (const auto& [name, array] : arrays_) usual = std::max(usual, InputAxis(graph_, name));
  // A recurrence's last state has an axis for its one direction first.
  if (shape.empty() || (usual == 0 && shape[0] != 1)) return 0;
  const auto has_samples = [&](int64_t size) { return size == samples_; };
  if (fixed_ == kAnySize && std::ranges::count_if(shape, has_samples) > 1) {
    NamedTensors more = arrays_;
    for (auto& [name, array] : more) array = Resized(array, InputAxis(graph_, name), samples_ + 1);
    const Shape other = evaluator_.TypesOf(graph_, {value}, more)[0].shape;
    return static_cast<int>((std::ranges::mismatch(shape, other).in1 - shape.begin()) %
                            std::ssize(shape));
  }
  if (usual + 1 < std::ssize(shape) && has_samples(shape[usual])) return static_cast<int>(usual);
  return static_cast<int>((std::ranges::find_if(shape, has_samples) - shape.begin()) %
                          std::ssize(shape));
}

Shape Example::WithFreeLengths(ValueId value, const Shape& shape) const {
  Shape free = shape;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    for (const auto& [size, names] : FreeAlong(graph_, arrays_, axis)) {
      // A model may have no room for twice the length, as with a table of positions.
      for (const int64_t length : {2 * size, size / 2}) {
        NamedTensors other = arrays_;
        for (const std::string& name : names) other[name] = Resized(other[name], axis, length);
        const auto changed =
            Guarded([&] { return evaluator_.TypesOf(graph_, {value}, other)[0].shape; });
        if (!changed.ok() || changed->size() != shape.size()) continue;
        for (size_t at = 0; at < shape.size(); ++at) {
          if ((*changed)[at] != shape[at]) free[at] = kAnySize;
        }
        break;
      }
    }
  }
  return free;
}

std::optional<int> AxisAfterReshape(IntSpan from, int axis, IntSpan to) {
  const int64_t stride = ElementCount(from.subspan(axis + 1));
  for (int found = static_cast<int>(to.size()) - 1; found >= 0; --found) {
    const int64_t inner = ElementCount(to.subspan(found + 1));
    if (inner > 0 && stride > 0 && from[axis] > 0 && stride % inner == 0 &&
        inner * to[found] % (stride * from[axis]) == 0) {
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace flatgrad::runtime

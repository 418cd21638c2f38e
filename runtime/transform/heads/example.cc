#include "runtime/transform/heads/example.h"

#include "base/refusal.h"
#include "graph/signature.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/batches/samples_first.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kSamples = 2;
// For a free length: enough for the five halvings of a picture's network, or else the least.
constexpr int64_t kLongLength = 64;
constexpr int64_t kShortLength = 2;
constexpr int kMostLongAxes = 3;

int64_t InputAxis(const Graph& graph, const std::string& name) {
  return graph.signature().ports.BatchAxisOf(name);
}

// The array with `count` places along the axis, which repeat its own.
Tensor Resized(const Tensor& array, int64_t axis, int64_t count) {
  if (axis >= array.rank() || array.shape()[axis] == 0) return array;
  std::vector<int64_t> places(count);
  for (int64_t place = 0; place < count; ++place) places[place] = place % array.shape()[axis];
  return WithAxisMoved(SamplesOf(WithAxisMoved(array, axis, 0))->Take(places), 0, axis);
}

NamedTensors BatchOf(const Graph& graph, absl::Span<const Leaf* const> inputs,
                     const NamedTensors& arrays, int64_t samples, int64_t length) {
  NamedTensors batch;
  for (const Leaf* leaf : inputs) {
    const std::string& name = graph.NameOf(leaf->value);
    const int64_t axis = InputAxis(graph, name);
    if (const auto found = arrays.find(name); found != arrays.end()) {
      batch[name] = Resized(found->second, axis, samples);
    } else if (!leaf->data) {
      Require(leaf->shape.has_value(), "input ", Quoted(name),
              " declares no shape, so the output's is unknown. Give an array for it.");
      Shape shape = *leaf->shape;
      if (axis < std::ssize(shape) && shape[axis] == kAnySize) shape[axis] = samples;
      const bool are_few = std::ranges::count(shape, kAnySize) <= kMostLongAxes;
      std::ranges::replace(shape, kAnySize, are_few ? length : kShortLength);
      batch[name] = Tensor::Zeros({leaf->dtype.value_or(kFloat32), shape});
    }
  }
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

NamedTensors FirstSamples(const Graph& graph, const NamedSamples& arrays) {
  const bool are_first = std::ranges::all_of(
      arrays, [&](const auto& named) { return InputAxis(graph, named.first) == 0; });
  NamedTensors first;
  for (const auto& [name, samples] : arrays) {
    const Shape& shape = samples->type().shape;
    const int64_t rows = shape.empty() ? 0 : shape[0];
    first[name] = samples->Take(Iota(are_first ? std::min(rows, kSamples) : rows));
  }
  return first;
}

Example Example::Of(const Graph& graph, absl::Span<const ValueId> values,
                    const NamedTensors& arrays) {
  const std::vector<const Leaf*> inputs = NeededInputs(graph, values);
  NamedTensors fed = arrays;
  for (const Leaf* leaf : inputs) {
    if (!leaf->data && fed.empty()) fed[graph.NameOf(leaf->value)] = {};
  }
  Example example{.fixed = FixedBatchOf(graph, inputs, fed)};
  const auto run_at = [&](int64_t length) {
    const int64_t samples = example.fixed == kAnySize ? kSamples : example.fixed;
    example.arrays = BatchOf(graph, inputs, arrays, samples, length);
    example.types = TypesOf(graph, values, example.arrays);
  };
  if (!Guarded([&] { run_at(kLongLength); }).ok()) run_at(kShortLength);
  return example;
}

int Example::BatchAxisOf(const Graph& graph, ValueId value, const Shape& shape) const {
  const int64_t samples = fixed == kAnySize ? kSamples : fixed;
  int64_t usual = 0;
  for (const auto& [name, array] : arrays) usual = std::max(usual, InputAxis(graph, name));
  // A recurrence's last state has an axis for its one direction first.
  if (shape.empty() || (usual == 0 && shape[0] != 1)) return 0;
  const auto has_samples = [&](int64_t size) { return size == samples; };
  if (fixed == kAnySize && std::ranges::count_if(shape, has_samples) > 1) {
    NamedTensors more = arrays;
    for (auto& [name, array] : more) array = Resized(array, InputAxis(graph, name), samples + 1);
    const Shape other = TypesOf(graph, {value}, more)[0].shape;
    return static_cast<int>((std::ranges::mismatch(shape, other).in1 - shape.begin()) %
                            std::ssize(shape));
  }
  if (usual + 1 < std::ssize(shape) && has_samples(shape[usual])) return static_cast<int>(usual);
  return static_cast<int>((std::ranges::find_if(shape, has_samples) - shape.begin()) %
                          std::ssize(shape));
}

Shape Example::WithFreeLengths(const Graph& graph, ValueId value, const Shape& shape) const {
  Shape free = shape;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    for (const auto& [size, names] : FreeAlong(graph, arrays, axis)) {
      // A model may have no room for twice the length, as with a table of positions.
      for (const int64_t length : {2 * size, size / 2}) {
        NamedTensors other = arrays;
        for (const std::string& name : names) other[name] = Resized(other[name], axis, length);
        const auto changed = Guarded([&] { return TypesOf(graph, {value}, other)[0].shape; });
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

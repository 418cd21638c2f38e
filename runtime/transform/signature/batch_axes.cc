// Samples lie on an input's first axis, unless a recurrence or PyTorch's attention takes them along
// another.
#include "absl/strings/numbers.h"
#include "base/refusal.h"
#include "graph/batch_axis.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/signature/notes.h"

namespace flatgrad {
namespace {

// Where a value has its samples, if one of those reads it.
struct Place {
  int64_t axis = -1;
  bool is_sequence = false;  // As opposed to a first state.
  int64_t rank = 3;          // An operand of a lower one is only broadcast to the sequence.
};

// The axis of operand `index` that becomes `axis` of the result, or -1.
int64_t AxisBefore(const Walk& walk, const Node& node, size_t index, int64_t axis) {
  if (walk.Is(node, {"add", "subtract", "multiply", "divide", "concat"})) return axis;
  if (walk.Is(node, {"gather"})) {  // An embedding.
    return index == 1 && TypedAttr(node, "axis", 0).AsInt() == 0 &&
                   walk.StoredBehind(node.inputs[0]) != nullptr
               ? axis
               : -1;
  }
  if (index != 0) return -1;
  if (walk.Is(node, {OpKind::kCopyOrCast, OpKind::kDropout, OpKind::kActivation, OpKind::kCut,
                     "matmul", "layer_norm"})) {
    return axis;
  }
  const Ints list = walk.Is(node, {"transpose"}) ? walk.ListOf(node, "permutation").value_or(Ints())
                    : walk.Is(node, {"expand_dims"}) ? walk.ListOf(node, "axes").value_or(Ints())
                                                     : Ints();
  if (walk.Is(node, {"transpose"})) return axis < std::ssize(list) ? list[axis] : -1;
  return list == Ints{-1} || (list.size() == 1 && list[0] > axis) ? axis : -1;
}

// PyTorch's self-attention projects [steps, samples, features] once, and cuts the result into
// queries, keys and values in a way of its own. Returns that projection, if `node` is the cut.
ValueId ProjectionOfAttention(const Walk& walk, const Node& node) {
  if (!walk.Is(node, {"transpose"}) || walk.ListOf(node, "permutation") != Ints{3, 1, 2, 0, 4}) {
    return kNoValue;
  }
  const Node* widened = walk.MadeBy(node.inputs[0], {"expand_dims"});
  const Node* cut = widened == nullptr ? nullptr : walk.MadeBy(widened->inputs[0], {"reshape"});
  return cut == nullptr ? kNoValue : cut->inputs[0];
}

std::vector<Place> PlacesOfSamples(const Walk& walk) {
  const Graph& graph = walk.graph();
  std::vector<Place> places(graph.value_count());
  const auto put = [&](ValueId value, Place place) {
    if (value != kNoValue && place.axis >= 0) places[value] = place;
  };
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (walk.Is(*node, {OpKind::kRecurrence})) {
      const int64_t axis = TypedAttr(*node, "layout", 0).AsInt() == 0 ? 1 : 0;
      put(node->inputs[0], {axis, /*is_sequence=*/true});
      const std::vector<ops::Port>& ports = runtime::BuiltinOf(graph, *node)->inputs;
      for (size_t index = 0; index < ports.size(); ++index) {
        if (ports[index].use == ops::Port::Use::kFirstState) put(OperandOf(*node, index), {axis});
      }
      continue;
    }
    put(ProjectionOfAttention(walk, *node), {1, /*is_sequence=*/true});
    if (node->outputs.empty() || node->outputs[0] == kNoValue) continue;
    const Place place = places[node->outputs[0]];
    const int64_t rank = place.rank - (walk.Is(*node, {"gather", "expand_dims"}) ? 1 : 0);
    for (size_t index = 0; place.axis >= 0 && index < node->inputs.size(); ++index) {
      put(node->inputs[index],
          {AxisBefore(walk, *node, index, place.axis), place.is_sequence, rank});
    }
  }
  return places;
}

// Whether both declare the same sizes up to and including `axis`.
bool StartAlike(const Leaf& a, const Leaf& b, int64_t axis) {
  return a.shape && b.shape && std::ssize(*a.shape) > axis && std::ssize(*b.shape) > axis &&
         IntSpan(*a.shape).first(axis + 1) == IntSpan(*b.shape).first(axis + 1);
}

}  // namespace

void NoteBatchAxes(const Walk& walk, Ports& ports) {
  const Graph& graph = walk.graph();
  const std::vector<Place> places = PlacesOfSamples(walk);
  const Leaf* time_major = nullptr;
  for (const Leaf& leaf : graph.leaves) {
    if (!TakesSamples(leaf)) continue;
    const Place place = places[leaf.value];
    auto& entry = ports.inputs[graph.NameOf(leaf.value)].batch_axis;
    if (place.axis >= 0 && place.axis < place.rank &&
        (!leaf.shape || std::ssize(*leaf.shape) == place.rank)) {
      Note(entry, place.axis, {Authority::kFile, "a recurrence or attention reads it so"});
    }
    const bool is_state = place.axis >= 0 && !place.is_sequence;
    if (entry && entry->value > 0 && !is_state && time_major == nullptr) time_major = &leaf;
  }
  const int64_t axis =
      time_major == nullptr ? 0 : ports.BatchAxisOf(graph.NameOf(time_major->value));
  for (const Leaf& leaf : graph.leaves) {
    if (!TakesSamples(leaf)) continue;
    auto& entry = ports.inputs[graph.NameOf(leaf.value)].batch_axis;
    if (time_major != nullptr && StartAlike(leaf, *time_major, axis)) {
      Note(entry, axis, {Authority::kGuess, "its shape starts as a time-major input's does"});
    }
    Note<int64_t>(entry, 0, {Authority::kGuess, "the usual axis"});
  }
}

void StateBatchAxes(Graph& graph, absl::Span<const std::string> texts) {
  for (const std::string& text : texts) {
    const size_t sign = text.rfind('=');
    const bool has_name = sign != std::string::npos;
    const std::string word = text.substr(has_name ? sign + 1 : 0);
    const auto is_meant = [&](const Leaf& each) {
      return TakesSamples(each) && (!has_name || graph.NameOf(each.value) == text.substr(0, sign));
    };
    const auto leaf = std::ranges::find_if(graph.leaves, is_meant);
    Require(leaf != graph.leaves.end(), "the batch axis ", Quoted(text),
            " is for no input that takes samples.");
    const auto state = [&](const Leaf& input, int64_t axis) {
      graph.EditSignature().ports.inputs[graph.NameOf(input.value)].batch_axis = {
          axis, {Authority::kUser}};
    };
    if (word == "none") {
      for (const Leaf& each : graph.leaves) {
        if (is_meant(each)) state(each, kNoBatchAxis);
      }
      continue;
    }
    const std::string& name = graph.NameOf(leaf->value);
    const int64_t rank = leaf->shape ? std::ssize(*leaf->shape) : kMaxRank;
    int64_t axis = 0;
    Require(absl::SimpleAtoi(word, &axis) && axis >= 0 && axis < rank, "the batch axis is ",
            Quoted(text), ", but that of input ", Quoted(name), " must be from 0 to ", rank - 1,
            ", or none.");
    state(*leaf, axis);
  }
  if (!texts.empty()) DescribeFromNodes(graph);
}

}  // namespace flatgrad

#include "runtime/transform/decoding/decoding.h"

#include <algorithm>

#include "base/refusal.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "runtime/transform/values/variables.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// The one op that can be told how much of a cache is in use, and its operands.
constexpr char kAttention[] = "grouped_query_attention";
enum : uint8_t { kPastKey = 3, kPastValue = 4, kLastPositions = 5, kTotalLength = 6, kBias = 10 };

Leaf& InputNamed(Graph& graph, const std::string& name) {
  Leaf* leaf = graph.FindLeaf(graph.Find(name));
  Require(leaf != nullptr, "the signature names the input ", Quoted(name), ", which is missing.");
  return *leaf;
}

ValueId OutputNamed(const Graph& graph, const std::string& name) {
  const ValueId value = graph.Find(name);
  Require(value != kNoValue, "the signature names the output ", Quoted(name),
          ", which is missing.");
  return value;
}

// The N of a branch on `length > N`.
std::optional<int64_t> TurningPointOf(const Walk& walk, const Node& node) {
  if (node.op != "if") return std::nullopt;
  const Node* test = walk.MadeBy(walk.Skip(OperandOf(node, 0), {OpKind::kSameOrder}), {"greater"});
  if (test == nullptr || OperandOf(*test, 1) == kNoValue) return std::nullopt;
  const Leaf* limit = walk.StoredBehind(test->inputs[1]);
  if (limit == nullptr || limit->data.size() != 1) return std::nullopt;
  return limit->data.IntAt(0);
}

// Whether the cache goes into an attention node and comes out of it.
bool PassesThroughAttention(const Walk& walk, const Cache& cache) {
  const ValueId output = walk.Skip(OutputNamed(walk.graph(), cache.output), {OpKind::kCopy});
  if (walk.IndexOf(output) < 0) return false;
  const Node& node = walk.graph().nodes[walk.IndexOf(output)];
  const auto place = std::ranges::find(node.outputs, output) - node.outputs.begin();
  return walk.Is(node, {kAttention}) && place > 0 &&
         OperandOf(node, kPastKey + place - 1) == walk.graph().Find(cache.input);
}

// Room at the end of the caches and of the mask misleads whatever reads their sizes. That is
// harmless if it reaches the logits only through operands that are then replaced, or that padding
// cannot change.
void ChooseCaching(const Graph& graph, const TextInput& text, Decoding& decoding) {
  if (text.caches.empty()) return;
  const Walk walk(graph);
  std::vector<bool> misled(graph.value_count());
  if (const ValueId mask = graph.Find(text.mask); mask != kNoValue) misled[mask] = true;
  for (const Cache& cache : text.caches) misled[graph.Find(cache.input)] = !cache.is_state();
  bool has_attention = false;
  for (Node node : graph.nodes) {
    if (walk.Is(node, {kAttention})) {
      has_attention = true;
      for (const size_t operand : {kPastKey, kPastValue, kLastPositions, kTotalLength, kBias}) {
        if (operand < node.inputs.size()) node.inputs[operand] = kNoValue;
      }
    }
    if (const auto point = TurningPointOf(walk, node); point && misled[node.inputs[0]]) {
      decoding.turning_points.push_back(*point);
      node.inputs[0] = kNoValue;
    }
    if (ReadsAny(node, misled)) MarkOutputs(node, misled);
  }
  const auto passes = [&](const Cache& cache) {
    return cache.is_state() || PassesThroughAttention(walk, cache);
  };
  if (!misled[OutputNamed(graph, text.next_token)] && std::ranges::all_of(text.caches, passes)) {
    decoding.caching = Caching::kInPlace;
    return;
  }
  // That op takes no padding at the start, in a function either.
  for (const Graph& function : graph.functions) {
    has_attention |= std::ranges::count(function.nodes, kAttention, &Node::op) > 0;
  }
  const bool pads = !has_attention && !text.mask.empty() && !text.positions.empty();
  decoding.caching = pads ? Caching::kPadded : Caching::kExact;
}

// Gives each attention node the true position, and the size of its own cache as the total.
void TellLengths(Graph& graph, ValueId last_position) {
  const Walk walk(graph);
  std::vector<bool> attends;
  for (const Node& node : graph.nodes) attends.push_back(walk.Is(node, {kAttention}));
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    if (attends[index] && OperandOf(node, kPastKey) != kNoValue &&
        node.inputs.size() > kTotalLength) {
      node.inputs[kLastPositions] = last_position;
      node.inputs[kTotalLength] =
          graph.Append("shape_of", {node.inputs[kPastKey]}, "room", {{"start", 2}, {"end", 3}});
    }
    graph.nodes.push_back(std::move(node));
  }
}

ValueId AppendIntegers(Graph& graph, IntSpan values) {
  return graph.AppendLeaf(LeafKind::kConstant, "integers",
                          Tensor::FromInts({kInt64, {std::ssize(values)}}, values));
}

void AppendScores(Graph& graph, const TextInput& text, Decoding& decoding) {
  ValueId logits = OutputNamed(graph, text.next_token);
  // A fixed slice lets the compiler drop the work on all other rows.
  logits =
      decoding.caching == Caching::kNone
          ? graph.Append("gather", {logits, decoding.last_position}, "last", {{"axis", -2}})
          : graph.Append("slice", {logits}, "last",
                         {{"starts", Ints{-1}}, {"ends", Ints{INT64_MAX}}, {"axes", Ints{-2}}});
  logits = graph.Append("reshape", {logits}, "logits", {{"shape", Ints{-1}}});
  logits = decoding.logits = graph.Append("cast", {logits}, "logits", {{"dtype", kFloat32}});
  decoding.best = graph.Append("argmax", {logits}, "best");
  // With the largest at 0 first, no sharpness can overflow.
  const ValueId largest = graph.Append("gather", {logits, decoding.best}, "largest");
  logits = graph.Append("subtract", {logits, largest}, "logits");
  logits = graph.Append("multiply", {logits, decoding.sharpness}, "logits");
  decoding.probabilities = graph.Append("softmax", {logits}, "probabilities");
}

void AppendCaches(Graph& graph, const TextInput& text, Decoding& decoding) {
  const ValueId tokens = InputNamed(graph, text.tokens).value;
  const ValueId count = graph.Append("shape_of", {tokens}, "count", {{"start", -1}});
  const ValueId start = graph.Append("neg", {count}, "start");
  const ValueId end = AppendIntegers(graph, {INT64_MAX});
  for (const Cache& cache : text.caches) {
    ValueId rows = OutputNamed(graph, cache.output);
    if (decoding.caching != Caching::kInPlace && !cache.is_state()) {
      const ValueId axis = AppendIntegers(graph, {cache.token_axis});
      rows = graph.Append("slice", {rows, start, end, axis}, cache.output);
    }
    const DType dtype = HeldAs(cache.empty.dtype);
    InputNamed(graph, cache.input).dtype = dtype;
    decoding.caches.push_back(graph.Append("cast", {rows}, cache.output, {{"dtype", dtype}}));
  }
}

}  // namespace

Decoding MakeDecoding(Graph& graph, bool has_past) {
  const std::shared_ptr<const TextInput> text = graph.signature().preparation.text;
  Require(text != nullptr && !text->next_token.empty(),
          "this is no language model: it must take token ids, such as \"input_ids\", and give the "
          "logits of each next token. `flatgrad inspect` shows what it has.");
  for (const Cache& cache : text->caches) InputNamed(graph, cache.input);
  if (!text->has_past.empty()) {
    Leaf& flag = InputNamed(graph, text->has_past);
    flag.kind = LeafKind::kConstant;
    flag.data = Tensor::FromInts({flag.dtype.value_or(kBool), {1}}, {has_past ? 1 : 0});
  }
  Decoding decoding;
  ChooseCaching(graph, *text, decoding);
  decoding.last_position = AppendInput(graph, "last_position");
  decoding.sharpness = AppendInput(graph, "sharpness");
  if (decoding.caching == Caching::kInPlace) TellLengths(graph, decoding.last_position);
  AppendScores(graph, *text, decoding);
  AppendCaches(graph, *text, decoding);
  return decoding;
}

}  // namespace flatgrad::runtime

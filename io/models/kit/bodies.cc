#include "io/models/onnx/rules/flow_draft.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/refusal.h"
#include "graph/metadata.h"

namespace flatgrad::importers::onnx_format {
namespace {

using Values = std::vector<ValueId>;
using ValueSet = absl::flat_hash_set<ValueId>;

// The part of the draft that becomes one graph.
struct Piece {
  const char* attribute = "";
  int body = 0;
  Values inputs;
  Values outputs;
  Values leaves;
  std::vector<const Node*> nodes;
};

class Outliner {
 public:
  Outliner(const FlowDraft& flow, Graph flat)
      : flat_(std::move(flat)),
        body_of_(flat_.value_count()),
        producers_(flat_.Producers()),
        leaves_(flat_.value_count()),
        nodes_of_(flow.body_count + 1) {
    for (const auto& [name, body] : flow.body_of) {
      if (const ValueId value = flat_.Find(name); value != kNoValue) body_of_[value] = body;
    }
    if (const auto key = flat_.metadata.find(metadata::kRandomKey); key != flat_.metadata.end()) {
      random_key_ = flat_.Find(key->second);
    }
    for (Leaf& leaf : flat_.leaves) {
      leaves_[leaf.value] = &leaf;
      if (leaf.kind == LeafKind::kParameter || leaf.value == random_key_) body_of_[leaf.value] = 0;
    }
    for (const Node& node : flat_.nodes) {
      const ValueId output = std::ranges::max(node.outputs);
      nodes_of_[output == kNoValue ? 0 : body_of_[output]].push_back(&node);
    }
  }

  void Add(const Control& control) {
    Node& node = flat_.nodes[producers_[flat_.Find(control.last_output)]];
    std::vector<Piece> pieces;
    const ValueId* outputs = node.inputs.data() + control.operand_count;
    for (const Body& body : control.bodies) {
      Piece& piece = pieces.emplace_back(Piece{body.attribute, body.number});
      for (const std::string& input : body.inputs) piece.inputs.push_back(flat_.Find(input));
      piece.outputs.assign(outputs, outputs + body.outputs.size());
      Require(std::ranges::count(piece.outputs, kNoValue) == 0, Describe(node),
              ": its subgraph gives a value that is left out");
      outputs += body.outputs.size();
    }
    node.inputs.resize(control.operand_count);
    if (node.op == "while") SettleCondition(node, pieces);

    Values captured;
    ValueSet used;
    for (Piece& piece : pieces) Gather(piece, used, captured);
    node.inputs.insert(node.inputs.end(), captured.begin(), captured.end());
    const bool loops = node.op != "if";
    const bool draws = loops && used.contains(random_key_);
    const bool counts = loops && (draws || used.contains(pieces[0].inputs[0]));
    if (loops) node.attrs.Set("captured", std::ssize(captured));
    if (counts) node.attrs.Set("counter", true);
    for (Piece& piece : pieces) {
      if (loops && !counts) piece.inputs.erase(piece.inputs.begin());
      piece.inputs.insert(piece.inputs.end(), captured.begin(), captured.end());
      Graph& function = functions_.emplace_back(Extract(piece));
      if (draws) VaryKey(function);
      // No op's name has a slash, and no two nodes have one last output.
      function.name = absl::StrCat(control.last_output, "/", piece.attribute);
      node.attrs.Set(piece.attribute, function.name);
    }
  }

  Graph Finish() && {
    Piece main{.outputs = flat_.outputs, .nodes = nodes_of_[0]};
    for (const Leaf& leaf : flat_.leaves) {
      if (body_of_[leaf.value] == 0) main.leaves.push_back(leaf.value);
    }
    ValueSet used(main.outputs.begin(), main.outputs.end());
    for (const Node* node : main.nodes) used.insert(node->inputs.begin(), node->inputs.end());
    std::erase_if(main.nodes, [&](const Node* node) {
      return node->op == kNoTensor && !used.contains(node->outputs[0]);
    });
    Graph graph = Extract(main);
    graph.functions = std::move(functions_);
    graph.metadata = std::move(flat_.metadata);
    return graph;
  }

 private:
  // Looks through nodes that leave a condition as it is.
  ValueId SourceOf(ValueId value) const {
    constexpr int kMaxHops = 64;  // Or many loops behind one long chain would take quadratic time.
    for (int hop = 0; hop < kMaxHops && producers_[value] >= 0; ++hop) {
      const Node& node = flat_.nodes[producers_[value]];
      if (node.op != "identity" && node.op != "reshape") break;
      if (node.inputs.empty() || node.inputs[0] == kNoValue) break;
      value = node.inputs[0];
    }
    return value;
  }

  bool IsTrue(ValueId value) const {
    const Leaf* leaf = leaves_[SourceOf(value)];
    return leaf != nullptr && leaf->kind == LeafKind::kConstant && leaf->data.size() == 1 &&
           leaf->data.IntAt(0) != 0;
  }

  // ONNX's Loop carries its condition. One that stays true is dropped, which leaves a counted loop.
  void SettleCondition(Node& node, std::vector<Piece>& pieces) {
    Piece& body = pieces[0];
    const ValueId inside = body.inputs[1];
    if (node.inputs[0] == kNoValue || !IsTrue(node.inputs[1]) || body.outputs.size() == 1 ||
        !(IsTrue(body.outputs[0]) || SourceOf(body.outputs[0]) == inside)) {
      pieces.push_back({"cond", body.body, body.inputs, {inside}});
      return;
    }
    *leaves_[inside] = {LeafKind::kConstant, inside, kBool, Shape(), Tensor::Scalar(kBool, 1)};
    node.inputs.erase(node.inputs.begin() + 1);
    body.inputs.erase(body.inputs.begin() + 1);
    body.outputs.erase(body.outputs.begin());
    node.outputs.erase(node.outputs.begin());
  }

  // Finds the nodes and constants that a body's outputs need, and what it uses from outside.
  void Gather(Piece& piece, ValueSet& used, Values& captured) const {
    ValueSet needed;
    const auto need = [&](ValueId value) {
      if (value == kNoValue || !needed.insert(value).second) return;
      const bool is_new = used.insert(value).second;
      if (body_of_[value] != piece.body) {
        if (is_new) captured.push_back(value);
      } else if (leaves_[value] != nullptr && leaves_[value]->kind == LeafKind::kConstant) {
        piece.leaves.push_back(value);
      }
    };
    std::ranges::for_each(piece.outputs, need);
    const std::vector<const Node*>& nodes = nodes_of_[piece.body];
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      if (std::ranges::none_of((*node)->outputs, [&](ValueId x) { return needed.contains(x); })) {
        continue;
      }
      piece.nodes.push_back(*node);
      std::ranges::for_each((*node)->inputs, need);
    }
    std::ranges::reverse(piece.nodes);
  }

  Graph Extract(const Piece& piece) const {
    Graph graph;
    const auto define = [&](ValueId value) {
      return value == kNoValue ? value : graph.Intern(flat_.NameOf(value));
    };
    const auto use = [&](ValueId value) {
      if (value == kNoValue) return value;
      const ValueId found = graph.Find(flat_.NameOf(value));
      if (found == kNoValue) {
        Refuse(Quoted(flat_.NameOf(value)), " is used outside the subgraph that defines it");
      }
      return found;
    };
    for (const ValueId input : piece.inputs) graph.leaves.push_back({.value = define(input)});
    for (const ValueId leaf : piece.leaves) {
      graph.leaves.emplace_back(*leaves_[leaf]).value = define(leaf);
    }
    for (const Node* source : piece.nodes) {
      Node& node = graph.nodes.emplace_back(*source);
      std::ranges::transform(node.inputs, node.inputs.begin(), use);
      std::ranges::transform(node.outputs, node.outputs.begin(), define);
    }
    for (const ValueId output : piece.outputs) graph.outputs.push_back(use(output));
    return graph;
  }

  // Makes the random nodes of a loop's body draw new numbers on each iteration.
  void VaryKey(Graph& function) const {
    constexpr int64_t kOddMultiplier = 0x5851F42D4C957F2D;  // Of Knuth's 64-bit congruence.
    const ValueId key = function.Find(flat_.NameOf(random_key_));
    const ValueId outer = function.FindLeaf(key)->value = function.AddUnique("outer_key");
    const ValueId multiplier = function.AppendLeaf(
        LeafKind::kConstant, "key_multiplier", Tensor::FromInts({kInt64, {}}, {kOddMultiplier}));
    const ValueId step = function.AddUnique("key_step");
    function.nodes.insert(function.nodes.begin(),
                          {{"key_step", "add", {outer, function.leaves[0].value}, {step}},
                           {function.NameOf(key), "muladd", {step, multiplier, outer}, {key}}});
  }

  Graph flat_;
  std::vector<int> body_of_;
  const std::vector<int> producers_;
  std::vector<Leaf*> leaves_;
  std::vector<std::vector<const Node*>> nodes_of_;  // For each body.
  ValueId random_key_ = kNoValue;
  std::vector<Graph> functions_;
};

}  // namespace

void Outline(const FlowDraft& flow, Graph& graph) {
  if (flow.body_count == 0 && flow.parts.empty()) return;
  Outliner outliner(flow, std::move(graph));
  for (const Control& control : flow.controls) outliner.Add(control);
  graph = std::move(outliner).Finish();
}

}  // namespace flatgrad::importers::onnx_format

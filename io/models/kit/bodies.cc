// Moves a draft's bodies out into functions, and passes each what it reads from around it.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/refusal.h"
#include "io/models/kit/draft.h"
#include "io/models/kit/outline.h"

namespace flatgrad::importers {
namespace {

using ValueSet = absl::flat_hash_set<ValueId>;

struct BodyPiece : Piece {
  const char* attribute;
  int body;
};

class Outliner {
 public:
  Outliner(const Draft& draft, Graph flat)
      : flat_(std::move(flat)),
        body_of_(flat_.value_count()),
        producers_(flat_.Producers()),
        leaves_(flat_.value_count()),
        random_key_(flat_.Find(draft.random_key.name())) {
    for (const auto& [name, body] : draft.body_of) {
      if (const ValueId value = flat_.Find(name); value != kNoValue) body_of_[value] = body;
    }
    for (Leaf& leaf : flat_.leaves) {
      leaves_[leaf.value] = &leaf;
      if (leaf.kind == LeafKind::kParameter) body_of_[leaf.value] = 0;
    }
  }

  void Add(const Control& control) {
    Node& node = flat_.nodes[producers_[flat_.Find(control.last_output.name())]];
    std::vector<BodyPiece> pieces;
    const ValueId* outputs = node.inputs.data() + control.operand_count;
    for (const Body& body : control.bodies) {
      Piece& piece = pieces.emplace_back(BodyPiece{{}, body.attribute, body.number});
      for (const Value input : body.inputs) piece.inputs.push_back(flat_.Find(input.name()));
      piece.outputs.assign(outputs, outputs + body.outputs.size());
      Require(std::ranges::count(piece.outputs, kNoValue) == 0, Describe(node),
              ": its subgraph gives a value that is left out");
      outputs += body.outputs.size();
    }
    node.inputs.resize(control.operand_count);
    if (node.op == "while" && pieces.size() == 1) SettleCondition(node, pieces);

    ValueIds captured;
    ValueSet used;
    for (BodyPiece& piece : pieces) Complete(piece, used, captured);
    node.inputs.insert(node.inputs.end(), captured.begin(), captured.end());
    const bool loops = node.op != "if";
    const bool draws = loops && used.contains(random_key_);
    const auto reads_counter = [&](const Piece& piece) { return used.contains(piece.inputs[0]); };
    const bool counts = loops && (draws || std::ranges::any_of(pieces, reads_counter));
    if (loops) node.attrs.Set("captured", std::ssize(captured));
    if (counts) node.attrs.Set("counter", true);
    for (BodyPiece& piece : pieces) {
      if (loops && !counts) piece.inputs.erase(piece.inputs.begin());
      piece.inputs.insert(piece.inputs.end(), captured.begin(), captured.end());
      Graph& function = flat_.functions.emplace_back(Extract(flat_, piece));
      if (draws) VaryKey(function);
      // No op's name has a slash, and no two nodes have one last output.
      function.name = absl::StrCat(control.last_output.name(), "/", piece.attribute);
      node.attrs.Set(piece.attribute, function.name);
    }
  }

  Graph Finish() && {
    Piece main = {.outputs = {flat_.outputs.begin(), flat_.outputs.end()}};
    for (const Leaf& leaf : flat_.leaves) {
      if (body_of_[leaf.value] == 0) main.leaves.push_back(leaf);
    }
    for (int index = 0; index < std::ssize(flat_.nodes); ++index) {
      const ValueId output = std::ranges::max(flat_.nodes[index].outputs);
      if (output == kNoValue || body_of_[output] == 0) main.nodes.push_back(index);
    }
    Graph graph = Extract(flat_, main);
    for (const ValueId loss : flat_.losses) graph.losses.push_back(graph.Find(flat_.NameOf(loss)));
    graph.functions = std::move(flat_.functions);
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

  // A carried condition gets a function that reads it. One that stays true is dropped instead,
  // which leaves a counted loop.
  void SettleCondition(Node& node, std::vector<BodyPiece>& pieces) {
    BodyPiece& body = pieces[0];
    const ValueId inside = body.inputs[1];
    if (node.inputs[0] == kNoValue || !IsTrue(node.inputs[1]) || body.outputs.size() == 1 ||
        !(IsTrue(body.outputs[0]) || SourceOf(body.outputs[0]) == inside)) {
      pieces.push_back({{body.inputs, {inside}}, "cond", body.body});
      return;
    }
    *leaves_[inside] = {LeafKind::kConstant, inside, kBool, Shape(), Tensor::Scalar(kBool, 1)};
    node.inputs.erase(node.inputs.begin() + 1);
    body.inputs.erase(body.inputs.begin() + 1);
    body.outputs.erase(body.outputs.begin());
    node.outputs.erase(node.outputs.begin());
  }

  // Finds a body's nodes and constants, and what it reads from around it, from the last node back.
  void Complete(BodyPiece& piece, ValueSet& used, ValueIds& captured) const {
    const auto inside = [&](ValueId x) { return body_of_[x] == piece.body && producers_[x] >= 0; };
    Gather(flat_, producers_, inside, piece);
    const auto need = [&](ValueId value) {
      if (value == kNoValue || !used.insert(value).second) return;
      if (body_of_[value] != piece.body) {
        captured.push_back(value);
      } else if (leaves_[value] != nullptr && leaves_[value]->kind == LeafKind::kConstant) {
        piece.leaves.push_back(*leaves_[value]);
      }
    };
    std::ranges::for_each(piece.outputs, need);
    for (auto node = piece.nodes.rbegin(); node != piece.nodes.rend(); ++node) {
      std::ranges::for_each(flat_.nodes[*node].inputs, need);
    }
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
  const ValueId random_key_;
};

}  // namespace

Graph Draft::OutlineBodies(Graph flat) const {
  Outliner outliner(*this, std::move(flat));
  for (const Control& control : controls) outliner.Add(control);
  return std::move(outliner).Finish();
}

}  // namespace flatgrad::importers

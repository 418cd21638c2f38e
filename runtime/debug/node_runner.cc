#include "runtime/debug/node_runner.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/strip.h"
#include "runtime/compile/plan.h"
#include "runtime/debug/numbers.h"
#include "runtime/execute/sessions/reference.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/values/widen.h"

namespace flatgrad::debug {
namespace {

// A session keeps the memory that it works in, which is about that of its operands.
constexpr int64_t kMostCachedBytes = int64_t{32} << 20;

// The node that a use stands for. Its values only tell which are there.
Node NodeOf(const Use& use, absl::Span<const Tensor> operands) {
  Node node = *use.node;
  node.inputs.clear();
  for (const Tensor& operand : operands) node.inputs.push_back(operand ? 0 : kNoValue);
  if (use.gradients.empty()) return node;
  absl::StrAppend(&node.op, ops::kPartnerSuffix);
  node.outputs.clear();
  for (const bool wanted : use.gradients) node.outputs.push_back(wanted ? 0 : kNoValue);
  return node;
}

// A graph of one node, which has no name, and whose inputs are its operands.
void AddOnlyNode(Graph& graph, Node node) {
  node.name.clear();
  node.origin = nullptr;
  for (ValueId& input : node.inputs) {
    if (input == kNoValue) continue;
    input = graph.Intern(absl::StrCat(graph.value_count()));
    graph.leaves.push_back({.value = input});
  }
  for (ValueId& output : node.outputs) {
    if (output == kNoValue) continue;
    output = graph.Intern(absl::StrCat(graph.value_count()));
    graph.outputs.push_back(output);
  }
  graph.nodes = {std::move(node)};
}

std::unique_ptr<runtime::Session> SessionOf(Graph graph, const runtime::Backend& backend) {
  std::vector<ValueId> outputs = graph.outputs;
  return OrRefuse(runtime::Session::Create(std::make_shared<Graph>(std::move(graph)),
                                           std::move(outputs), {}, 0, backend));
}

Tensors Present(absl::Span<const Tensor> operands) {
  Tensors present(operands.begin(), operands.end());
  std::erase_if(present, [](const Tensor& operand) { return !operand; });
  return present;
}

absl::StatusOr<Tensors> RunSession(const runtime::Session& session, const Node& named,
                                   absl::Span<const Tensor> operands,
                                   const ops::RunControl& control) {
  const Node& node = session.graph().nodes.front();
  Tensors outputs;
  const absl::Status status = session.Run(Present(operands), outputs, control);
  if (!status.ok()) {  // Many nodes share the session, so its node has no name.
    const absl::string_view cause = absl::StripPrefix(status.message(), Describe(node) + ": ");
    return Within(Describe({.name = named.name, .op = node.op, .origin = named.origin}),
                  absl::Status(status.code(), cause));
  }
  Tensors results;
  auto next = outputs.begin();
  for (const ValueId output : node.outputs) {
    results.push_back(output == kNoValue ? Tensor() : std::move(*next++));
  }
  return results;
}

}  // namespace

struct NodeRunner::Cache {
  // The first node that was seen with this one's op, attributes and outputs.
  const Node* Representative(const Node* node) {
    const Node*& known = representatives[node];
    if (known != nullptr) return known;
    std::string key = absl::StrCat(node->op, " ", node->attrs.ToString(), " ");
    for (const ValueId output : node->outputs) key += output == kNoValue ? '_' : 'y';
    const Node* first = firsts.try_emplace(key, node).first->second;
    known = first->op == node->op && first->attrs == node->attrs ? first : node;
    return known;
  }

  std::mutex mutex;
  std::deque<Node> kept;
  absl::flat_hash_map<const Node*, const Node*> representatives;
  absl::flat_hash_map<std::string, const Node*> firsts;
  absl::flat_hash_map<std::pair<const Node*, std::string>, std::shared_ptr<const runtime::Session>>
      compiled;
  int64_t operand_bytes = 0;  // Of those.
};

NodeRunner::NodeRunner(const Graph& graph, ops::RunControl control, const runtime::Backend& backend)
    : graph_(graph),
      control_(control),
      backend_(backend),
      vocabulary_(graph),
      cache_(std::make_unique<Cache>()) {}

NodeRunner::~NodeRunner() = default;

const Node& NodeRunner::Keep(Node node) const {
  const std::lock_guard lock(cache_->mutex);
  return cache_->kept.emplace_back(std::move(node));
}

const Graph* NodeRunner::OwnPartner(const Node& node) const {
  if (Function(node.op) == nullptr) return nullptr;
  return Function(absl::StrCat(node.op, ops::kPartnerSuffix));
}

bool NodeRunner::IsUserWritten(const Node& node) const {
  const ops::Op* op = vocabulary_.Resolve(node.op).value().op;
  return ops::BuiltinOps().Find(op->name) != op || !Callees(node).empty();
}

bool NodeRunner::IsJudged(const Node& node) const {
  const ops::Op* op = ops::BuiltinOps().Find(node.op);
  return op == nullptr || !op->departs_from_slope;
}

bool NodeRunner::Carries(const Node& node, size_t input) const {
  return runtime::Carries(vocabulary_.Resolve(node.op).value(), input);
}

ops::Flat NodeRunner::FlatOf(const Node& node) const {
  const ops::OpUse use = vocabulary_.Resolve(node.op).value();
  return use.order > 0 ? ops::Flat::kUnstated : use.op->flat;
}

std::vector<const Graph*> NodeRunner::Callees(const Node& node) const {
  std::vector<const Graph*> callees;
  if (graph_.functions.empty()) return callees;
  absl::flat_hash_set<const Graph*> seen;
  const auto visit = [&](const Node& caller) {
    const Node partner{.op = absl::StrCat(caller.op, ops::kPartnerSuffix), .attrs = caller.attrs};
    for (const Graph* function : vocabulary_.Callees(partner)) {
      if (seen.insert(function).second) callees.push_back(function);
    }
  };
  visit(node);
  for (size_t next = 0; next < callees.size();) {
    for (const Node& inner : callees[next++]->nodes) visit(inner);
  }
  return callees;
}

Graph NodeRunner::GraphOf(const Use& use, absl::Span<const Tensor> operands) const {
  Graph graph;
  graph.custom_ops = graph_.custom_ops;
  AddOnlyNode(graph, NodeOf(use, operands));
  for (const Graph* function : Callees(*use.node)) {
    if (!use.derived || function != OwnPartner(*use.node)) graph.functions.push_back(*function);
  }
  if (use.wide) runtime::WidenFloats(graph);
  return graph;
}

std::shared_ptr<const runtime::Session> NodeRunner::Compile(
    const Use& use, absl::Span<const Tensor> operands) const {
  std::string key = {use.wide ? 'w' : '_', use.derived ? 'd' : '_'};
  for (const bool wanted : use.gradients) key += wanted ? 'g' : '_';
  for (const Tensor& operand : operands) {
    key += operand ? static_cast<char>('A' + static_cast<int>(operand.dtype())) : ' ';
    for (const int64_t size : operand.shape()) absl::StrAppend(&key, size, ",");
  }
  const std::lock_guard lock(cache_->mutex);
  const std::pair place(cache_->Representative(use.node), key);
  if (const auto known = cache_->compiled.find(place); known != cache_->compiled.end())
    return known->second;
  if (cache_->operand_bytes > kMostCachedBytes) {
    cache_->compiled.clear();
    cache_->operand_bytes = 0;
  }
  for (const Tensor& operand : operands) cache_->operand_bytes += operand ? operand.bytes() : 0;
  return cache_->compiled[place] = SessionOf(GraphOf(use, operands), backend_);
}

Tensors NodeRunner::Run(const Use& use, absl::Span<const Tensor> operands) const {
  absl::StatusOr<Tensors> results =
      RunSession(*Compile(use, operands), *use.node, operands, control_);
  if (results.ok() || use.gradients.empty()) return OrRefuse(std::move(results));
  Tensors gradients = RunOwnPartner(*use.node, operands);
  if (gradients.size() != use.gradients.size()) OrRefuse(results.status());
  const Node sum{.op = "sum_like", .inputs = {0, 0}, .outputs = {0}};
  for (size_t index = 0; index < gradients.size(); ++index) {
    Tensor& gradient = gradients[index];
    const Tensor& operand = operands[index];
    if (!use.gradients[index]) {
      gradient = {};
    } else if (BroadcastShapes(gradient.shape(), operand.shape()) == gradient.shape()) {
      gradient =
          runtime::EvaluateNode(vocabulary_, sum, {gradient.Cast(operand.dtype()), operand})[0];
    } else {
      gradient = Tensor::Zeros(operand.type());
    }
  }
  return gradients;
}

Tensors NodeRunner::RunOwnPartner(const Node& node, absl::Span<const Tensor> operands) const {
  const Graph* partner = OwnPartner(node);
  if (partner == nullptr) return {};
  // Under its own name it would be reached through the function, which refuses a wrong shape.
  Graph graph = GraphOf({&node, std::vector<bool>(partner->outputs.size(), true)}, operands);
  graph.functions.push_back(*partner);
  graph.functions.back().name = graph.nodes.front().op = partner->name + " alone";
  return Guarded([&] {
           return OrRefuse(
               RunSession(*SessionOf(std::move(graph), backend_), node, operands, control_));
         })
      .value_or(Tensors());
}

Tensors NodeRunner::RunReference(const Use& use, absl::Span<const Tensor> operands) const {
  return runtime::EvaluateNode(vocabulary_, NodeOf(use, operands), operands);
}

NodeRunner::Facts NodeRunner::FactsOf(const Use& use, absl::Span<const Tensor> operands) const {
  const auto session = Compile(use, operands);
  const auto plan = OrRefuse(session->PlanFor(Present(operands)));
  Facts facts;
  facts.flops = plan->executable->flops;
  int fed = 0;
  for (const Tensor& operand : operands) {
    const int index = operand ? fed++ : -1;
    facts.settings.push_back(std::ranges::any_of(
        plan->input_guards, [&](const auto& guard) { return guard.first == index; }));
  }
  return facts;
}

Tensors Widened(absl::Span<const Tensor> tensors) {
  Tensors wide;
  for (const Tensor& tensor : tensors) {
    wide.push_back(HoldsFloats(tensor) ? tensor.Cast(kFloat64) : tensor);
  }
  return wide;
}

}  // namespace flatgrad::debug

#include "runtime/explain/probe.h"

#include <algorithm>
#include <bit>

#include "base/joined.h"
#include "graph/topological_order.h"
#include "ops/support/axes.h"
#include "runtime/execute/mapping/map.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/values/variables.h"

namespace flatgrad::explaining {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;
using runtime::AppendFormula;
using runtime::AppendInput;

// From the output, the class that is asked for, and any last position: the output's upstream
// gradient, the score and its class.
Exprs Choose(const Scoring& scoring, ExprSpan given) {
  const Expr output = Cast(given[0], kFloat64);
  const Expr asked = given[1];
  const auto places = [&](int axis) {
    return ArangeAlong(output, output.dim(axis), axis, output.rank());
  };
  Expr counts = Full(output, {kBool, output.shape()}, 1);
  if (scoring.position_axis) counts = And(counts, Equal(places(*scoring.position_axis), given[2]));
  if (!scoring.class_axis) {
    const Expr score = SumAll(Where(counts, output, 0));
    const Expr upstream = Cast(counts, given[0].dtype());
    if (!scoring.both) return {upstream, score, ZerosLike(asked)};
    const double half = *scoring.both / 2;
    const Expr is_one = Or(asked > 0, And(asked<0, score> half));
    return {Where(is_one, upstream, -upstream), Where(is_one, score, *scoring.both - score),
            Cast(is_one, kInt64)};
  }
  const int axis = *scoring.class_axis;

  const Expr scores = Sum(Where(counts, output, 0), OtherAxes(output, {axis}));
  const Expr classes = Arange(output, scores.size());
  const Expr first_best =
      Min(Where(Wins(scores, Max(scores, {0})), classes, static_cast<double>(scores.size())), {0});
  const Expr chosen = Where(asked < 0, first_best, asked);
  return {Cast(And(counts, Equal(places(axis), chosen)), given[0].dtype()),
          SumAll(Where(Equal(classes, chosen), scores, 0)), chosen};
}

Expr Narrowed(Expr x) { return Cast(x, kFloat32); }

// From a layer and its gradient.
Exprs MapOf(bool channels_last, ExprSpan given) {
  const auto arranged = [&](Expr x) {
    return channels_last ? MoveAxis(Narrowed(x), -1, 1) : Narrowed(x);
  };
  const Expr layer = arranged(given[0]);
  Ints grid = Iota(layer.rank());
  grid.erase(grid.begin(), grid.begin() + 2);
  const Expr map = Relu(Sum(Mean(arranged(given[1]), grid, /*keep_dims=*/true) * layer, {1}));
  return {map.dim(0) == 1 ? Squeeze(map, 0) : map};
}

// From each subject's gradient and then, for terms, from each one's way.
Exprs WeightsOf(const std::vector<bool>& are_embedded, ExprSpan given) {
  const bool gives_terms = given.size() > are_embedded.size();
  Exprs weights;
  for (size_t at = 0; at < are_embedded.size(); ++at) {
    Expr x = Narrowed(given[at]);
    if (gives_terms) {
      x = Chain(Narrowed(given[are_embedded.size() + at]), x);
      if (are_embedded[at]) x = Sum(x, {-1});
    } else {
      x = are_embedded[at] ? ops::Apply("reduce_norm2", {x}, {{"axes", Ints{-1}}}) : Abs(x);
    }
    weights.push_back(Reshape(x, {x.size()}));
  }
  return {Concat(weights, 0)};
}

// The subject's floats for `input` in the place of its own.
ValueId AppendSteps(Graph& graph, const Anatomy::Subject& subject, ValueId input) {
  ValueId old = subject.input;
  for (Node node : subject.steps) {
    std::ranges::replace(node.inputs, old, input);
    old = node.outputs[0];
    input = graph.AddUnique(graph.NameOf(old) + ".baseline");
    node.outputs = {input};
    graph.nodes.push_back(std::move(node));
  }
  return input;
}

}  // namespace

std::shared_ptr<const Probe> Probe::Of(const Graph& graph, const Design& design,
                                       const Batch& example, int64_t memory_limit,
                                       const runtime::Evaluator& evaluator) {
  const Scoring& scoring = design.scoring;
  std::string question =
      absl::StrCat("probe ", static_cast<int>(design.gives), " ", memory_limit, " ", scoring.output,
                   " ", scoring.class_axis.value_or(-1), " ", scoring.both.value_or(-1), " ",
                   scoring.position_axis.value_or(-1));
  if (design.gives == Gives::kMap)
    absl::StrAppend(&question, " layer ", design.layer.value, " ",
                    design.layer.channels_last ? 1 : 0);
  for (const Anatomy::Subject& subject : design.subjects)
    absl::StrAppend(&question, " subject ", subject.input, " ", subject.value);
  for (const NamedTensors* arrays : {&example.inputs, &example.baselines, &example.unmoved}) {
    question += " arrays";
    for (const auto& [name, stack] : *arrays) absl::StrAppend(&question, " ", graph.Find(name));
  }
  return evaluator.Recall<Probe>(graph, question, [&](const std::shared_ptr<const Graph>& same) {
    return std::make_shared<Probe>(*same, design, example, memory_limit, evaluator);
  });
}

Probe::Probe(Graph graph, const Design& design, const Batch& example, int64_t memory_limit,
             const runtime::Evaluator& evaluator) {
  std::vector<runtime::Mapping> mappings;
  const auto map = [&](ValueId item) {
    mappings.push_back({item, AppendInput(graph, graph.NameOf(item) + ".items")});
    return graph.NameOf(mappings.back().stack);
  };
  const auto take = [&](ValueId item, NamedTensors Batch::*arrays, const std::string& name) {
    stacks_.push_back({map(item), [=](const Batch& batch) { return (batch.*arrays).at(name); }});
    return item;
  };
  const ValueId share = AppendInput(graph, "share");
  shares_ = map(share);
  for (const auto& [name, stack] : example.inputs) take(graph.Find(name), &Batch::inputs, name);

  const size_t own_nodes = graph.nodes.size();
  const auto apply = [&](const char* op, ValueIds operands, Attrs attrs = {}) {
    return graph.Append(op, std::move(operands), "path", std::move(attrs));
  };
  std::vector<ValueId> wrt;
  std::vector<ValueId> ways;
  std::vector<bool> are_embedded;
  for (const Anatomy::Subject& subject : design.subjects) {
    const ValueId end = wrt.emplace_back(subject.value);
    are_embedded.push_back(subject.is_embedded);
    if (design.gives != Gives::kTerms) continue;
    const std::string name = graph.NameOf(subject.input);
    ValueId start = apply("zeros_like", {end});
    if (example.baselines.contains(name)) {
      start = AppendSteps(graph, subject,
                          take(AppendInput(graph, "baseline"), &Batch::baselines, name));
    } else if (example.unmoved.contains(name)) {
      const ValueId unmoved = take(AppendInput(graph, "unmoved"), &Batch::unmoved, name);
      const ValueId rows = apply("narrow", {end}, {{"axis", -1}, {"count", 1}});
      start = apply("where", {apply("reshape", {unmoved, apply("shape_of", {rows})}), end, start});
    }
    // This form is exact at both ends.
    const ValueId done = apply("cast_like", {share, end});
    const ValueId left = apply("subtract", {apply("ones_like", {done}), done});
    wrt.back() = apply("add", {apply("multiply", {done, end}), apply("multiply", {left, start})});
    ways.push_back(apply("subtract", {end, start}));
    for (Node& node : absl::MakeSpan(graph.nodes).first(own_nodes))
      std::ranges::replace(node.inputs, end, wrt.back());
  }
  SortTopologically(graph);
  if (design.gives == Gives::kMap) wrt = {design.layer.value};

  const Scoring& scoring = design.scoring;
  runtime::Recognise(graph, {scoring.output}, wrt);
  ValueIds operands = {scoring.output, AppendInput(graph, "class")};
  targets_ = map(operands[1]);
  if (scoring.position_axis) {
    operands.push_back(AppendInput(graph, "last_position"));
    stacks_.push_back({map(operands[2]), [](const Batch& batch) { return batch.last_positions; }});
  }
  std::vector<ValueId> results = AppendFormula(
      graph, "choice", operands, 3, [=](ExprSpan given) { return Choose(scoring, given); });
  const std::vector<ValueId> gradients =
      runtime::AppendGradients(graph, {{scoring.output, results[0]}}, wrt, &warnings_);
  if (design.gives == Gives::kMap) {
    results[0] = AppendFormula(graph, "gradcam", {wrt[0], gradients[0]}, 1,
                               std::bind_front(MapOf, design.layer.channels_last))[0];
  } else {
    results[0] = AppendFormula(graph, "weights", Joined(Joined(ValueIds(), gradients), ways), 1,
                               std::bind_front(WeightsOf, are_embedded))[0];
  }
  results = runtime::AppendMap(graph, mappings, results, memory_limit);
  trial_ = evaluator.Prepare(std::move(graph), std::move(results));
}

Probed Probe::Run(const Batch& batch, absl::Span<const Item> items) const {
  // The last item repeats up to a power of two, so that a few plans serve every count.
  const auto count = static_cast<int64_t>(std::bit_ceil(items.size()));
  Tensor shares = Tensor::Uninitialized({kFloat32, {count}});
  Tensor targets = Tensor::Uninitialized({kInt64, {count}});
  Ints samples(count);
  for (int64_t at = 0; at < count; ++at) {
    const Item& item = items[std::min(at, std::ssize(items) - 1)];
    samples[at] = item.sample;
    shares.mutable_data<float>()[at] = item.share;
    targets.mutable_data<int64_t>()[at] = item.target;
  }
  NamedTensors arrays = batch.shared;
  arrays[shares_] = std::move(shares);
  arrays[targets_] = std::move(targets);
  for (const Stack& stack : stacks_)
    arrays[stack.name] = runtime::TakeAlong(stack.in(batch), 0, samples);
  std::vector<Tensor> results = trial_(arrays);
  return {std::move(results[1]), std::move(results[2]), std::move(results[0])};
}

}  // namespace flatgrad::explaining

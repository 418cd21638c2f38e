#include "runtime/transform/training/forward_pass.h"

#include "base/refusal.h"
#include "base/wording.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/peers/peers.h"
#include "runtime/transform/batches/fixed_batch.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/modes/body_modes.h"
#include "runtime/transform/modes/running_statistics.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/descendants.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// The graph with inputs that take any batch in any dtype, and with float32 copies of the 16-bit
// weights, since small steps would round away in those. Every leaf keeps its name.
Graph Loosened(Graph graph, absl::Span<const ValueId> trained) {
  const std::vector<bool> is_trained = Marked(graph, trained);
  std::vector<Node> casts;
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kInput) {
      if (leaf.dtype) casts.push_back(PutAfter(graph, leaf, "cast", {{"dtype", *leaf.dtype}}));
      leaf.dtype.reset();
      leaf.shape.reset();
    } else if (is_trained[leaf.value] && IsHalf(*leaf.dtype)) {
      casts.push_back(PutAfter(graph, leaf, "cast", {{"dtype", *leaf.dtype}}));
      leaf.dtype = kFloat32;
      leaf.data = leaf.data.Cast(kFloat32);
    }
  }
  graph.nodes.insert(graph.nodes.begin(), casts.begin(), casts.end());
  return graph;
}

std::vector<ValueId> ChooseWeights(const Graph& graph, absl::Span<const ValueId> losses,
                                   const TrainOptions& options,
                                   absl::Span<const ValueId> statistics) {
  std::vector<ValueId> trained = ChooseTrainable(graph, options.train, options.freeze);
  Require(!trained.empty(), "there is no float parameter to train.");
  const std::string names = QuotedList(NamesOf(graph, trained));
  std::vector<bool> needed = graph.Ancestors(losses);
  for (const ValueId value : statistics) needed[value] = false;
  std::erase_if(trained, [&](ValueId value) { return !needed[value]; });
  Require(!trained.empty(), "the loss depends on none of the parameters to train: ", names);
  return trained;
}

// Where declared shapes may be wrong, the nodes decide.
int64_t NeededBatch(const Graph& graph, absl::Span<const ValueId> losses, const Dataset& data) {
  const int64_t fixed = FixedBatchOf(graph, NeededInputs(graph, losses), data.first_sample());
  const bool is_free = fixed != kAnySize && graph.metadata.contains(metadata::kLooseShapes) &&
                       Guarded([&] { TypesOf(graph, losses, data.Spread(fixed + 1)); }).ok();
  return is_free ? kAnySize : fixed;
}

// A model's only output is a loss only if it says how wrong the model is, and nothing tells that
// from a prediction but its size.
void RequireScalar(const Graph& graph, ValueId output, const Dataset& data, int64_t fixed) {
  const TensorType type = TypesOf(graph, {output}, data.Spread(fixed > 0 ? fixed : 2))[0];
  Require(type.size() == 1 && (fixed != 1 || type.shape.empty()), "the graph stores no loss, and ",
          "its output ", Quoted(graph.NameOf(output)), " is no scalar. Add a loss with --attach, ",
          "or name one with --loss.");
}

// Gives the pass a value that does the work of each of the model's losses, under its name.
void TakeLosses(absl::Span<const ValueId> values, ForwardPass& pass) {
  Graph& graph = pass.inference;
  for (size_t index = 0; index < values.size(); ++index) {
    const ValueId old = std::exchange(pass.losses[index], values[index]);
    if (old == values[index] || graph.FindLeaf(old) != nullptr) continue;
    const std::string name = graph.NameOf(old);
    graph.Rename(old, UnusedName(graph, name + ".plain"));
    graph.Rename(values[index], name);
  }
}

void WarnOfLoneValues(const ForwardPass& pass, const Dataset& data, Warnings* warnings) {
  const std::vector<TensorType> types = TypesOf(
      pass.inference, pass.batch_norms, pass.inputs.Feed(pass.inference, data.Spread(1), 0, 1));
  const Walk walk(pass.inference);
  for (size_t index = 0; index < types.size(); ++index) {
    const Node& node = pass.inference.nodes[walk.IndexOf(pass.batch_norms[index])];
    if (std::ranges::count_if(types[index].shape, [](int64_t size) { return size > 1; }) > 1)
      continue;
    warnings->push_back(absl::StrCat(
        Describe(node), " gets one value for each channel from a batch of one sample, so it keeps ",
        "and uses its stored mean and variance. A larger batch would let it learn them."));
    return;
  }
}

// Attention may take [steps, samples, ...] in a form that the signature does not know. It shows in
// heads that are cut by a reshape and then moved to the front, before anything else has moved
// there.
bool MayBeTimeMajor(const Graph& graph, const Dataset& data) {
  const Ports& ports = graph.signature().ports;
  const bool is_guessed = std::ranges::all_of(ports.inputs, [](const auto& named) {
    const auto& axis = named.second.batch_axis;
    return !axis || named.second.labels_of || axis->basis.authority == Authority::kGuess;
  });
  const std::vector<bool> sampled = SampledValues(graph, data.first_sample());
  const Walk reader(graph);
  const auto first = std::ranges::find_if(graph.nodes, [&](const Node& node) {
    return reader.Is(node, {"transpose"}) && sampled[node.inputs[0]] &&
           IntSpan(reader.ListOf(node, "permutation").value_or(Ints())).subspan(0, 1) == Ints{1};
  });
  return is_guessed && first != graph.nodes.end() &&
         reader.MadeBy(first->inputs[0], {"reshape"}) != nullptr;
}

void RequireSamplesApart(const ForwardPass& pass, PooledLoss loss, int64_t batch,
                         const Dataset& data) {
  if (batch == 1 || !MayBeTimeMajor(pass.inference, data)) return;
  Require(FixedBatch(loss, pass.inputs, {}, kNoValue, data, std::max<int64_t>(batch, 2)).splits(),
          "the model mixes its inputs along their first axis, as it would the steps of a ",
          "sequence. Say which axis holds the samples: --batch-axis 1 for [steps, samples, ...], ",
          "or --batch-axis 0 if they are meant to mix.");
}

// Settles whether a step runs in parts, and how those add up. The result is for a model that runs
// in slices.
std::optional<FixedBatch> SplitLoss(ForwardPass& pass, PooledLoss& loss, int64_t batch,
                                    bool wants_parts, const Dataset& data, Warnings* warnings) {
  std::optional<FixedBatch> slices;
  const ValueId scores = pass.classifier ? pass.classifier->scores : kNoValue;
  if (batch != kAnySize) slices.emplace(loss, pass.inputs, pass.batch_norms, scores, data, batch);
  if (slices && slices->Free(pass.weights)) slices.reset();
  TakeLosses(loss.losses(), pass);
  if (slices) {
    pass.ties_samples = !slices->splits() && batch > 1;
    if (pass.classifier) pass.classifier->outer = slices->OuterOfScores();
    slices->MaskPadding();
    pass.slice_size = batch;
  } else if (!wants_parts) {
    return std::nullopt;
  } else if (!PoolsAddUp(loss, pass.inputs, pass.weights, data)) {
    warnings->emplace_back(
        "the loss ties the samples of a batch together, so it cannot be computed in parts. Each "
        "process runs all of a step's samples at once, which takes more memory.");
    return std::nullopt;
  }
  const int64_t samples = slices ? batch : 2;
  pass.parts = AppendPartLoss(loss, pass.inputs,
                              pass.inputs.Feed(pass.inference, data.Spread(samples), 0, samples));
  return slices;
}

}  // namespace

ForwardPass PrepareForwardPass(const Graph& given, const TrainOptions& options, const Dataset& data,
                               Warnings* warnings) {
  const Graph model = SamplesFirst(given);
  ForwardPass pass{.losses = ChooseLosses(given, options.losses)};
  Vocabulary(model).Check(model.Ancestors(pass.losses));
  const int64_t fixed = NeededBatch(model, pass.losses, data);
  if (options.losses.empty() && model.losses.empty()) {
    RequireScalar(model, pass.losses[0], data, fixed);
  }

  Graph graph = model;
  RestoreTrainingModes(graph);
  InlineModalCalls(graph);
  DescribeLoss(graph, pass.losses, SampledInputs(graph, data.first_sample()));
  const std::vector<ValueId> trained = ChooseWeights(
      graph, pass.losses, options, Modes(graph, pass.losses, options.training_mode).Statistics());
  pass.inference = Loosened(std::move(graph), trained);
  for (const ValueId value : trained)
    pass.weights.push_back(pass.inference.Find(model.NameOf(value)));
  const Modes modes(pass.inference, pass.losses, options.training_mode, warnings);
  const std::vector<Graph> functions = pass.inference.functions;
  SwitchOffTrainingModes(pass.inference);
  modes.SetInference(pass.inference);
  pass.batch_norms = modes.BatchNorms();
  pass.classifier = FindClassifier(pass.inference, pass.losses);

  pass.inputs = PartInputs::AppendTo(pass.inference);
  const auto named = model.metadata.find(metadata::kRandomKey);
  const ValueId key = named == model.metadata.end() ? kNoValue : model.Find(named->second);
  modes.SetKeys(pass.inference, pass.inputs.keys, key, data);
  PooledLoss loss(pass.inference, pass.losses, SampledValues(pass.inference, data.first_sample()),
                  pass.weights);
  RequireSamplesApart(pass, loss, fixed, data);
  const bool has_peers = options.peers != nullptr && options.peers->size() > 1;
  const std::optional<FixedBatch> slices =
      SplitLoss(pass, loss, fixed, options.accumulate > 1 || has_peers, data, warnings);
  pass.count = loss.AppendCount();
  if (!pass.batch_norms.empty() && pass.slice_size <= 1 &&
      (options.batch == 1 || data.size() == 1 || pass.slice_size == 1)) {
    WarnOfLoneValues(pass, data, warnings);
  }

  pass.training = pass.inference;
  pass.training.functions = functions;
  modes.SetTraining(pass.training);
  modes.SetKeys(pass.training, pass.inputs.keys, key, data);
  if (slices && fixed > 1 && !pass.ties_samples &&
      (!slices->HidePaddingFromNorms(pass.training) || modes.HasInnerBatchNorms())) {
    warnings->push_back(absl::StrCat("the model takes exactly ", fixed, " samples, and a batch ",
                                     "norm also counts those that fill up a shorter batch."));
  }
  SetTrainingInBodies(pass.training, pass.losses, pass.inputs.keys.part, options.training_mode,
                      warnings);
  pass.statistics = TrackStatistics(pass.training, pass.losses);
  return pass;
}

}  // namespace flatgrad::runtime

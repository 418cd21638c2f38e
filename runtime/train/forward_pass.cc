#include "flatgrad/runtime/train/forward_pass.h"

#include "flatgrad/graph/metadata.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/choose_values.h"
#include "flatgrad/runtime/train/body_modes.h"
#include "flatgrad/runtime/train/fixed_batch.h"
#include "flatgrad/runtime/train/optimizer.h"
#include "flatgrad/runtime/train/peers.h"
#include "flatgrad/runtime/train/samples_first.h"
#include "flatgrad/runtime/value_names.h"
#include "flatgrad/runtime/vocabulary.h"
#include "flatgrad/runtime/wording.h"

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

void AdaptFixedBatch(ForwardPass& pass, const Dataset& data, int64_t batch, Warnings* warnings) {
  const std::optional<LossTerms> terms = AppendLossTerms(pass.inference, pass.losses, data, batch);
  if (terms && FreeBatch(pass.inference, *terms, pass.weights, data, batch)) return;
  if (!terms && batch > 1) {
    warnings->push_back(absl::StrCat(
        "the model takes exactly ", batch, " samples, and its loss does not split by sample. A ",
        "batch that is no multiple of ", batch, " is filled up with repeated samples."));
  }
  const SliceLoss slice = AppendSliceLoss(pass.inference, pass.losses, terms, batch);
  pass.parts = PartLoss{slice.total, slice.count, terms && terms->summed};
  pass.slice_size = batch;
  pass.mask = slice.mask;
}

}  // namespace

ForwardPass PrepareForwardPass(const Graph& given, const TrainOptions& options, const Dataset& data,
                               Warnings* warnings) {
  const Graph model = SamplesFirst(given);
  ForwardPass pass{.losses = ChooseLosses(model, options.losses)};
  Vocabulary(model).Check(model.Ancestors(pass.losses));
  const int64_t fixed = NeededBatch(model, pass.losses, data);
  if (options.losses.empty() && model.losses.empty()) {
    RequireScalar(model, pass.losses[0], data, fixed);
  }

  Graph graph = model;
  RestoreTrainingModes(graph);
  InlineModalCalls(graph);
  const std::vector<ValueId> trained = ChooseWeights(
      graph, pass.losses, options, Modes(graph, pass.losses, options.training_mode).Statistics());
  pass.inference = Loosened(std::move(graph), trained);
  for (const ValueId value : trained)
    pass.weights.push_back(pass.inference.Find(model.NameOf(value)));
  const Modes modes(pass.inference, pass.losses, options.training_mode, warnings);
  modes.SetInference(pass.inference);

  pass.classifier = FindClassifier(pass.inference, pass.losses);
  pass.samples = AppendInput(pass.inference, "loss/samples");
  if (fixed != kAnySize) AdaptFixedBatch(pass, data, fixed, warnings);
  const bool has_peers = options.peers != nullptr && options.peers->size() > 1;
  if (!pass.parts && (options.accumulate > 1 || has_peers)) {
    pass.parts =
        AppendPartLoss(pass.inference, pass.losses, pass.samples, pass.weights, data, warnings);
  }
  pass.batch_norms = modes.BatchNorms();

  pass.training = pass.inference;
  pass.statistics = modes.SetTraining(pass.training);
  pass.keys = {AppendInput(pass.training, "random/step"),
               AppendInput(pass.training, "random/placed"),
               AppendInput(pass.training, "random/part")};
  const auto key = model.metadata.find(metadata::kRandomKey);
  modes.SetKeys(pass.training, pass.keys,
                key == model.metadata.end() ? kNoValue : model.Find(key->second), data);
  SetTrainingInBodies(pass.training, pass.losses, pass.keys.part, options.training_mode, warnings);
  return pass;
}

}  // namespace flatgrad::runtime

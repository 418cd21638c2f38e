#include "runtime/transform/training/forward_pass.h"

#include "base/refusal.h"
#include "base/wording.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "runtime/transform/batches/fixed_batch.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/modes/running_statistics.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/training/adapter_sizes.h"
#include "runtime/transform/values/choose_values.h"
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
                                   const PassOptions& options,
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

// Attention may take [steps, samples, ...] in a form that the signature does not know. It shows in
// heads that are cut by a reshape and then moved to the front, before anything else has moved
// there.
bool MayBeTimeMajor(const Graph& graph, const SampleSource& data) {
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

class PassMaker {
 public:
  PassMaker(const PassOptions& options, const SampleSource& data, const Evaluator& evaluator,
            Warnings* warnings)
      : options_(options), data_(data), evaluator_(evaluator), warnings_(warnings) {}

  ForwardPass Make(const Graph& given) && {
    const Graph model = ForSamplesOf(given, data_);
    pass_.losses = ChooseLosses(given, options_.losses);
    evaluator_.Check(model, pass_.losses);
    const int64_t fixed = options_.as_given ? kAnySize : NeededBatch(model);
    if (options_.losses.empty() && model.losses.empty()) {
      RequireScalar(model, pass_.losses[0], fixed);
    }

    Graph graph = model;
    RestoreTrainingModes(graph);
    InlineModalCalls(graph);
    DescribeLoss(graph, pass_.losses, SampledInputs(graph, data_.first_sample()));
    if (options_.saves_memory && RunsInParts(graph, pass_.losses)) {
      pass_.tokens_at_once = TokensAtOnce(graph);
      const ValueId labels = FindNextTokenLoss(graph, pass_.losses[0])->inputs[1];
      for (const Leaf* input : NeededInputs(graph, {labels})) {
        if (data_.first_sample().contains(graph.NameOf(input->value)))
          pass_.tokens = graph.NameOf(input->value);
      }
    }
    const std::vector<ValueId> trained =
        ChooseWeights(graph, pass_.losses, options_,
                      Modes(graph, pass_.losses, options_.training_mode).Statistics());
    pass_.inference = Loosened(std::move(graph), trained);
    for (const ValueId value : trained)
      pass_.weights.push_back(pass_.inference.Find(model.NameOf(value)));
    const Modes modes(pass_.inference, pass_.losses, options_.training_mode, warnings_);
    const std::vector<Graph> functions = pass_.inference.functions;
    SwitchOffTrainingModes(pass_.inference);
    modes.SetInference(pass_.inference);
    pass_.batch_norms = modes.BatchNorms();
    pass_.terms = FindLossTerms(pass_.inference, pass_.losses);
    if (pass_.terms.size() == 1) pass_.classifier = pass_.terms[0].classifier;

    pass_.inputs = PartInputs::AppendTo(pass_.inference);
    const ValueId key = GraphKey(model);
    const std::vector<ValueId> sampled = SampledInputs(pass_.inference, data_.first_sample());
    modes.SetKeys(pass_.inference, pass_.inputs.keys, key, sampled);
    PooledLoss loss(pass_.inference, pass_.losses, Descendants(pass_.inference, sampled),
                    pass_.weights);
    if (!options_.as_given) RequireSamplesApart(loss, fixed);

    pass_.adds_up = loss.IsSum(evaluator_, [&] { return Batch(fixed > 0 ? fixed : 2); });
    const ValueId terms = AppendTermsOfOneMean(loss);
    const std::optional<FixedBatch> slices = SplitLoss(loss, fixed);
    pass_.count = loss.AppendCount();
    if (pass_.count == kNoValue) pass_.count = CountWithoutPadding(terms);
    if (!pass_.batch_norms.empty() && pass_.slice_size <= 1 &&
        (options_.batch == 1 || data_.size() == 1 || pass_.slice_size == 1)) {
      WarnOfLoneValues();
    }

    pass_.training = pass_.inference;
    pass_.training.functions = functions;
    modes.SetTraining(pass_.training);
    modes.SetKeys(pass_.training, pass_.inputs.keys, key, sampled);
    if (slices && fixed > 1 && !pass_.ties_samples &&
        (!slices->HidePaddingFromNorms(pass_.training) || modes.HasInnerBatchNorms())) {
      warnings_->push_back(absl::StrCat("the model takes exactly ", fixed, " samples, and a batch ",
                                        "norm also counts those that fill up a shorter batch."));
    }
    SetTrainingInBodies(pass_.training, pass_.losses, pass_.inputs.keys.part,
                        options_.training_mode, warnings_);
    pass_.statistics = TrackStatistics(pass_.training, pass_.losses);
    return std::move(pass_);
  }

 private:
  // Where declared shapes may be wrong, the nodes decide.
  int64_t NeededBatch(const Graph& graph) const {
    const int64_t fixed =
        FixedBatchOf(graph, NeededInputs(graph, pass_.losses), data_.first_sample());
    const bool is_free =
        fixed != kAnySize && graph.metadata.contains(metadata::kLooseShapes) &&
        Guarded([&] { evaluator_.TypesOf(graph, pass_.losses, data_.Spread(fixed + 1)); }).ok();
    return is_free ? kAnySize : fixed;
  }

  // A model's only output is a loss only if it says how wrong the model is, and nothing tells that
  // from a prediction but its size.
  void RequireScalar(const Graph& graph, ValueId output, int64_t fixed) const {
    const TensorType type =
        evaluator_.TypesOf(graph, {output}, data_.Spread(fixed > 0 ? fixed : 2))[0];
    const bool has_one_sample = fixed == 1 || (options_.as_given && data_.size() == 1 &&
                                               graph.signature().ports.reductions.empty());
    Require(type.size() == 1 && (!has_one_sample || type.shape.empty()),
            "the graph stores no loss, and ", "its output ", Quoted(graph.NameOf(output)),
            " is no scalar. Add a loss with --attach, ", "or name one with --loss.");
  }

  // In proportion to the number of terms, which grows with the samples' lengths too. Else kNoValue.
  ValueId AppendTermsOfOneMean(const PooledLoss& loss) {
    if (loss.pools().size() != 1) return kNoValue;
    const Pool& pool = loss.pools()[0];
    if (pool.reduction != Reduction::kMean || IsBakedMean(pool)) return kNoValue;
    return pass_.inference.Append("size", {pool.node.inputs[0]}, "loss/terms");
  }

  ValueId CountWithoutPadding(ValueId terms) {
    if (terms == kNoValue) return pass_.inputs.samples;
    if (pass_.slice_size == 0) return terms;
    Graph& graph = pass_.inference;
    const ValueId all =
        graph.Append("multiply", {AppendWide(graph, terms), pass_.inputs.samples}, "loss/terms");
    return AppendQuotient(graph, all, AppendNumber(graph, static_cast<double>(pass_.slice_size)));
  }

  // Gives the pass a value that does the work of each of the model's losses, under its name.
  void TakeLosses(absl::Span<const ValueId> values) {
    Graph& graph = pass_.inference;
    for (size_t index = 0; index < values.size(); ++index) {
      const ValueId old = std::exchange(pass_.losses[index], values[index]);
      if (old == values[index] || graph.FindLeaf(old) != nullptr) continue;
      const std::string name = graph.NameOf(old);
      graph.Rename(old, UnusedName(graph, name + ".plain"));
      graph.Rename(values[index], name);
    }
  }

  // All of a batch of so many samples, as the pass takes them.
  NamedTensors Batch(int64_t samples) const {
    NamedTensors batch = data_.Spread(samples);
    batch.merge(pass_.inputs.Feed(pass_.inference, {}, 0, samples));
    return batch;
  }

  void WarnOfLoneValues() const {
    const std::vector<TensorType> types =
        evaluator_.TypesOf(pass_.inference, pass_.batch_norms, Batch(1));
    const Walk walk(pass_.inference);
    for (size_t index = 0; index < types.size(); ++index) {
      const Node& node = pass_.inference.nodes[walk.IndexOf(pass_.batch_norms[index])];
      if (std::ranges::count_if(types[index].shape, [](int64_t size) { return size > 1; }) > 1)
        continue;
      warnings_->push_back(absl::StrCat(
          Describe(node),
          " gets one value for each channel from a batch of one sample, so it keeps ",
          "and uses its stored mean and variance. A larger batch would let it learn them."));
      return;
    }
  }

  void RequireSamplesApart(PooledLoss loss, int64_t batch) const {
    if (batch == 1 || !MayBeTimeMajor(pass_.inference, data_)) return;
    Require(
        FixedBatch(loss, pass_.inputs, {}, {}, data_, evaluator_, std::max<int64_t>(batch, 2))
            .splits(),
        "the model mixes its inputs along their first axis, as it would the steps of a ",
        "sequence. Say which axis holds the samples: --batch-axis 1 for [steps, samples, ...], ",
        "or --batch-axis 0 if they are meant to mix.");
  }

  // Settles whether a step runs in parts, and how those add up. The result is for a model that runs
  // in slices.
  std::optional<FixedBatch> SplitLoss(PooledLoss& loss, int64_t batch) {
    std::optional<FixedBatch> slices;
    std::vector<ValueId> scores;
    for (const LossTerm& term : pass_.terms)
      scores.push_back(term.Operands().empty() ? kNoValue : term.Operands()[0]);
    if (batch != kAnySize)
      slices.emplace(loss, pass_.inputs, pass_.batch_norms, scores, data_, evaluator_, batch);
    if (slices && slices->Free(pass_.weights)) slices.reset();
    TakeLosses(loss.losses());
    if (slices) {
      pass_.ties_samples = !slices->splits() && batch > 1;
      for (size_t at = 0; at < scores.size(); ++at)
        pass_.terms[at].outer = slices->OuterOfScores(at);
      slices->MaskPadding();
      pass_.slice_size = batch;
    } else if (!options_.wants_parts && pass_.tokens.empty()) {
      return std::nullopt;
    } else if (pass_.tokens.empty() &&
               !PoolsAddUp(loss, pass_.inputs, pass_.weights, data_, evaluator_)) {
      warnings_->emplace_back(
          "the loss ties the samples of a batch together, so it cannot be computed in parts. Each "
          "process runs all of a step's samples at once, which takes more memory.");
      return std::nullopt;
    }

    pass_.parts = AppendPartLoss(loss, pass_.inputs, Batch(slices ? batch : 2), evaluator_);
    if (loss.losses().size() < pass_.losses.size())  // They have become one mean.
      pass_.parts->terms = AppendShares(pass_.inference, pass_.losses, pass_.inputs.share);
    return slices;
  }

  const PassOptions& options_;
  const SampleSource& data_;
  const Evaluator& evaluator_;
  Warnings* const warnings_;
  ForwardPass pass_;
};

}  // namespace

bool RunsInParts(const Graph& model, absl::Span<const ValueId> losses) {
  return model.signature().tensors.adapter && losses.size() == 1 &&
         FindNextTokenLoss(model, losses[0]) != nullptr && BatchNormStatistics(model).empty();
}

ForwardPass PrepareForwardPass(const Graph& model, const PassOptions& options,
                               const SampleSource& data, const Evaluator& evaluator,
                               Warnings* warnings) {
  return PassMaker(options, data, evaluator, warnings).Make(model);
}

}  // namespace flatgrad::runtime

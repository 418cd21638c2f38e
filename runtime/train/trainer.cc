#include "flatgrad/runtime/train/trainer.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "flatgrad/runtime/autodiff/differentiate.h"
#include "flatgrad/runtime/train/accuracy.h"
#include "flatgrad/runtime/train/fixed_batch.h"
#include "flatgrad/runtime/train/optimizer.h"
#include "flatgrad/runtime/value_names.h"
#include "flatgrad/runtime/vocabulary.h"

namespace flatgrad::runtime {
namespace {

// Hands the leaf's name to a new value, from which a cast gives the old value in its old dtype.
Node PutCastAfter(Graph& graph, Leaf& leaf) {
  const std::string name = graph.NameOf(leaf.value);
  const ValueId old = leaf.value;
  std::string unused = name + ".cast";
  while (graph.Find(unused) != kNoValue) unused += '_';
  graph.Rename(old, unused);
  leaf.value = graph.Intern(name);
  return {name, "cast", {leaf.value}, {old}, {{"dtype", *leaf.dtype}}};
}

// The graph with inputs that take any batch in any dtype, and with float32 copies of the 16-bit
// weights, since small steps would round away in those. Every leaf keeps its name.
Graph Loosened(Graph graph, absl::Span<const ValueId> trained) {
  std::vector<bool> is_trained(graph.value_count());
  for (const ValueId value : trained) is_trained[value] = true;
  std::vector<Node> casts;
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kInput) {
      if (leaf.dtype) casts.push_back(PutCastAfter(graph, leaf));
      leaf.dtype.reset();
      leaf.shape.reset();
    } else if (is_trained[leaf.value] && IsHalf(*leaf.dtype)) {
      casts.push_back(PutCastAfter(graph, leaf));
      leaf.dtype = kFloat32;
      leaf.data = leaf.data.Cast(kFloat32);
    }
  }
  graph.nodes.insert(graph.nodes.begin(), casts.begin(), casts.end());
  return graph;
}

bool AllFinite(const Tensor& tensor) {
  if (tensor.dtype() == kFloat64) {
    return std::all_of(tensor.data<double>(), tensor.data<double>() + tensor.size(),
                       [](double x) { return std::isfinite(x); });
  }
  const Tensor floats = tensor.Cast(kFloat32);
  return std::all_of(floats.data<float>(), floats.data<float>() + floats.size(),
                     [](float x) { return std::isfinite(x); });
}

}  // namespace

class Trainer::State {
 public:
  State(Graph graph, TrainingSetup setup, const Dataset& data, Warnings* warnings)
      : original_(std::move(graph)), setup_(std::move(setup)) {
    KeepReachedWeights();
    graph_ = std::make_shared<Graph>(Loosened(original_, setup_.trained));
    for (const ValueId value : setup_.trained) {
      weights_.push_back(graph_->Find(original_.NameOf(value)));
    }
    classifier_ = FindClassifier(*graph_, setup_.losses);
    ends_ = setup_.losses;
    const int64_t fixed =
        FixedBatchOf(original_, NeededInputs(original_, setup_.losses), data.first_sample());
    if (fixed != kAnySize) AdaptFixedBatch(data, fixed, warnings);
    AppendTraining(warnings);
  }

  double Step(const Dataset& data, IntSpan samples, double rate) {
    if (samples.empty()) Refuse("a step needs at least one sample.");
    for (const int64_t sample : samples) {
      if (sample < 0 || sample >= data.size()) Refuse("the data has no sample ", sample, ".");
    }
    if (!feeder_ || &feeder_->data() != &data) feeder_.emplace(*graph_, data, leaves_);
    leaves_[optimizer_.rate].Set(0, rate);
    leaves_[optimizer_.step].mutable_data<int64_t>()[0] = steps_ + 1;
    const double loss = slices_ ? AccumulateAndUpdate(samples) : RunWhole(samples);
    if (!std::isfinite(loss)) RefuseLoss(loss);
    update_->Commit();
    ++steps_;
    return loss;
  }

  Evaluation Evaluate(const Dataset& data, int64_t batch) {
    Require(batch > 0, "a batch needs at least one sample.");
    if (!evaluate_) {
      std::vector<ValueId> results = ends_;
      if (classifier_) results.insert(results.end(), {classifier_->scores, classifier_->labels});
      evaluate_.emplace(graph_, results, std::vector<Update>(), weights_, leaves_);
    }
    BatchFeeder feeder(*graph_, data, leaves_);
    std::vector<int64_t> order(data.size());
    std::iota(order.begin(), order.end(), 0);
    double weighted = 0;
    Tally tally;
    for (int64_t begin = 0; begin < data.size(); begin += batch) {
      const IntSpan samples = IntSpan(order).subspan(begin, batch);
      const auto count = [&](absl::Span<const Tensor> results, int64_t real, int64_t all) {
        if (classifier_) classifier_->Count(results.end()[-2], results.back(), real, all, tally);
      };
      weighted += LossOf(*evaluate_, feeder, samples, count) * static_cast<double>(samples.size());
    }
    Evaluation evaluation{weighted / static_cast<double>(data.size())};
    if (tally.all > 0) evaluation.accuracy = static_cast<double>(tally.right) / tally.all;
    return evaluation;
  }

  Graph Trained() const {
    Graph graph = original_;
    std::vector<Tensor> values(graph.value_count());
    for (size_t index = 0; index < weights_.size(); ++index) {
      values[setup_.trained[index]] = leaves_[weights_[index]];
    }
    for (Leaf& leaf : graph.leaves) {
      const Tensor& value = values[leaf.value];
      if (!value) continue;
      leaf.data = value.dtype() == leaf.dtype ? value.Clone() : value.Cast(*leaf.dtype);
      if (AllFinite(leaf.data)) continue;
      RefuseWith(absl::StatusCode::kFailedPrecondition,
                 absl::StrCat("parameter ", Quoted(graph.NameOf(leaf.value)), " is not finite as ",
                              NameOf(*leaf.dtype), " after step ", steps_, ". Try a lower rate."));
    }
    return graph;
  }

  int64_t steps() const { return steps_; }
  absl::Span<const ValueId> trained() const { return setup_.trained; }
  int64_t slice_size() const { return slices_ ? std::ssize(slices_->padded) : 0; }

 private:
  // For a model that runs only at its own batch size.
  struct Slices {
    SliceLoss loss;
    bool summed;
    std::vector<int64_t> padded;  // The samples of one slice.
    std::vector<ValueId> sums;    // Of each weight's gradient, over a batch's slices.
    ValueId scale = kNoValue;     // An input that turns those into the batch's gradients.
    double divisor = 1;           // Of the last batch.
    std::unique_ptr<Loop> accumulate;
  };
  // Sees one run's results, and how many of its samples are not padding.
  using AfterRun = absl::FunctionRef<void(absl::Span<const Tensor>, int64_t real, int64_t all)>;

  void KeepReachedWeights() {
    Require(!setup_.losses.empty(), "there is no loss to train on.");
    const std::vector<bool> needed = original_.Ancestors(setup_.losses);
    Vocabulary(original_).Check(needed);
    const std::vector<const Leaf*> leaves = IndexLeaves(original_);
    setup_.trained = Distinct(setup_.trained);
    for (const ValueId value : setup_.trained) {
      const Leaf* leaf = leaves[value];
      Require(leaf != nullptr && leaf->kind == LeafKind::kParameter && leaf->data &&
                  IsFloat(leaf->data.dtype()),
              Quoted(original_.NameOf(value)), " is not a float parameter with values.");
    }
    Require(!setup_.trained.empty(), "there is no float parameter to train.");
    const std::string names = QuotedList(NamesOf(original_, setup_.trained));
    std::erase_if(setup_.trained, [&](ValueId value) { return !needed[value]; });
    Require(!setup_.trained.empty(),
            "the loss depends on none of the parameters to train: ", names);
  }

  void AdaptFixedBatch(const Dataset& data, int64_t batch, Warnings* warnings) {
    const std::optional<LossTerms> terms = AppendLossTerms(*graph_, setup_.losses, data, batch);
    if (terms && FreeBatch(*graph_, *terms, weights_, data, batch)) return;
    if (!terms && batch > 1 && warnings != nullptr) {
      warnings->push_back(absl::StrCat(
          "the model takes exactly ", batch, " samples, and its loss does not split by sample. A ",
          "batch that is no multiple of ", batch, " is filled up with repeated samples."));
    }
    slices_.emplace(Slices{AppendSliceLoss(*graph_, setup_.losses, terms, batch),
                           terms && terms->summed, std::vector<int64_t>(batch)});
    ends_ = {slices_->loss.total, slices_->loss.count};
  }

  void AppendTraining(Warnings* warnings) {
    Graph& graph = *graph_;
    const std::vector<Seed> seeds = SeedsFor(slices_ ? std::vector{slices_->loss.total} : ends_);
    std::vector<ValueId> gradients = AppendGradients(graph, seeds, weights_, warnings);
    const std::vector<Update> sums = slices_ ? AppendSums(gradients) : std::vector<Update>();
    optimizer_ = AppendOptimizer(graph, FindOptimizer(setup_.optimizer), setup_.settings, weights_,
                                 gradients);
    std::vector<ValueId> variables = slices_ ? slices_->sums : std::vector<ValueId>();
    for (const Update& update : optimizer_.updates) variables.push_back(update.variable);
    StartLeaves(variables);
    update_.emplace(graph_, slices_ ? std::vector<ValueId>() : ends_, optimizer_.updates, variables,
                    leaves_);
    if (!slices_) return;
    slices_->accumulate = std::make_unique<Loop>(graph_, ends_, sums, variables, leaves_);
  }

  // Makes `gradients`, which are one slice's, those of the whole batch.
  std::vector<Update> AppendSums(std::vector<ValueId>& gradients) {
    slices_->scale = AppendInput(*graph_, "loss/scale");
    slices_->sums = AppendZerosLike(*graph_, weights_, ".sum");
    std::vector<Update> updates;
    for (size_t index = 0; index < gradients.size(); ++index) {
      const ValueId sum = slices_->sums[index];
      const std::string name = graph_->NameOf(sum);
      updates.push_back({sum, graph_->Append("add", {sum, gradients[index]}, name + ".next")});
      const ValueId scale = graph_->Append("cast_like", {slices_->scale, sum}, name + ".scale");
      gradients[index] = graph_->Append("multiply", {sum, scale}, name + ".scaled");
    }
    return updates;
  }

  // Moves the variables out of the graph. The weights are copied, since they may lie in a file.
  void StartLeaves(absl::Span<const ValueId> variables) {
    leaves_.resize(graph_->value_count());
    std::vector<bool> is_variable(graph_->value_count());
    for (const ValueId value : variables) is_variable[value] = true;
    for (Leaf& leaf : graph_->leaves) {
      if (!is_variable[leaf.value]) continue;
      const Tensor start = std::exchange(leaf.data, Tensor());
      leaves_[leaf.value] = leaf.kind == LeafKind::kParameter ? start.Clone() : start;
    }
    leaves_[optimizer_.rate] = Tensor::Zeros({kFloat64, {}});
    leaves_[optimizer_.step] = Tensor::Zeros({kInt64, {}});
    if (!slices_) return;
    leaves_[slices_->scale] = Tensor::Zeros({kFloat64, {}});
    leaves_[slices_->loss.mask] = Tensor::Zeros({kFloat32, {slice_size(), 1}});
  }

  double RunWhole(IntSpan samples) {
    return LossOf(*update_, *feeder_, samples, [](absl::Span<const Tensor>, int64_t, int64_t) {});
  }

  double AccumulateAndUpdate(IntSpan samples) {
    for (const ValueId sum : slices_->sums) {
      std::memset(leaves_[sum].mutable_data(), 0, leaves_[sum].bytes());
    }
    Loop& accumulate = *slices_->accumulate;
    const double loss =
        LossOf(accumulate, *feeder_, samples,
               [&](absl::Span<const Tensor>, int64_t, int64_t) { accumulate.Commit(); });
    leaves_[slices_->scale].Set(0, 1 / slices_->divisor);
    update_->Run();
    return loss;
  }

  // Runs a loop whose first results are `ends_` over one batch.
  double LossOf(Loop& loop, BatchFeeder& feeder, IntSpan samples, AfterRun after) {
    if (!slices_) {
      feeder.Feed(samples);
      const absl::Span<const Tensor> results = loop.Run();
      after(results, std::ssize(samples), std::ssize(samples));
      return SumOfLosses(results);
    }
    double total = 0;
    double count = 0;
    for (int64_t begin = 0; begin < std::ssize(samples); begin += slice_size()) {
      const IntSpan real = samples.subspan(begin, slice_size());
      // Padding repeats real samples, so that it is finite wherever they are.
      for (size_t row = 0; row < slices_->padded.size(); ++row) {
        slices_->padded[row] = real[row % real.size()];
        leaves_[slices_->loss.mask].mutable_data<float>()[row] = row < real.size() ? 1 : 0;
      }
      feeder.Feed(slices_->padded);
      const absl::Span<const Tensor> results = loop.Run();
      total += results[0].DoubleAt(0);
      count += results[1].DoubleAt(0);
      after(results, std::ssize(real), slice_size());
    }
    slices_->divisor = slices_->summed ? 1 : count;
    return total / slices_->divisor;
  }

  double SumOfLosses(absl::Span<const Tensor> results) const {
    double sum = 0;
    for (size_t index = 0; index < ends_.size(); ++index) {
      const Tensor& loss = results[index];
      if (!IsFloat(loss.dtype())) {
        Refuse("the loss ", Quoted(graph_->NameOf(ends_[index])), " is ", ToString(loss.type()),
               ", and only floats have gradients.");
      }
      for (int64_t i = 0; i < loss.size(); ++i) sum += loss.DoubleAt(i);
    }
    return sum;
  }

  [[noreturn]] void RefuseLoss(double loss) const {
    std::string cause = steps_ == 0
                            ? "No weight has changed yet, so look at the model and the data."
                            : "Try a lower rate, or scale the data.";
    for (const auto& [name, array] : feeder_->data().first_sample()) {
      const Tensor& batch = leaves_[graph_->Find(name)];
      if (IsFloat(batch.dtype()) && !AllFinite(batch)) {
        cause = absl::StrCat("This batch of ", Quoted(name), " holds a NaN or an infinity.");
      }
    }
    RefuseWith(absl::StatusCode::kFailedPrecondition,
               absl::StrCat("the loss ", Quoted(original_.NameOf(setup_.losses[0])), " is ",
                            std::isnan(loss) ? "NaN" : "infinite", " at step ", steps_ + 1,
                            ", so training stops. ", cause));
  }

  const Graph original_;
  TrainingSetup setup_;
  std::shared_ptr<Graph> graph_;  // Loosened, with the gradients and the updates.
  std::vector<ValueId> weights_;  // In graph_, one for each of setup_.trained.
  std::vector<ValueId> ends_;     // The losses, or a slice's total and count.
  std::optional<Classifier> classifier_;
  std::optional<Slices> slices_;
  OptimizerStep optimizer_;
  LeafTensors leaves_;
  std::optional<Loop> update_;
  std::optional<Loop> evaluate_;
  std::optional<BatchFeeder> feeder_;
  int64_t steps_ = 0;
};

Trainer::Trainer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Trainer::~Trainer() = default;

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(Graph graph, TrainingSetup setup,
                                                         const Dataset& data, Warnings* warnings) {
  return Guarded([&] {
    return std::unique_ptr<Trainer>(
        new Trainer(std::make_unique<State>(std::move(graph), std::move(setup), data, warnings)));
  });
}

absl::StatusOr<double> Trainer::Step(const Dataset& data, IntSpan samples, double rate) {
  return Guarded([&] { return state_->Step(data, samples, rate); });
}

absl::StatusOr<Evaluation> Trainer::Evaluate(const Dataset& data, int64_t batch) {
  return Guarded([&] { return state_->Evaluate(data, batch); });
}

absl::StatusOr<Graph> Trainer::Trained() const {
  return Guarded([&] { return state_->Trained(); });
}

int64_t Trainer::steps() const { return state_->steps(); }
absl::Span<const ValueId> Trainer::trained() const { return state_->trained(); }
int64_t Trainer::slice_size() const { return state_->slice_size(); }

}  // namespace flatgrad::runtime

#include "runtime/train/step/trainer.h"

#include <numeric>

#include "api/cpp/messages.h"
#include "api/cpp/model_state.h"
#include "api/options/reader.h"
#include "flatgrad/training.h"
#include "graph/elements.h"
#include "runtime/train/step/learning_rate.h"
#include "runtime/train/tuning/fine_tuning.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/training/trained_graph.h"
#include "runtime/transform/values/choose_values.h"

namespace flatgrad {
namespace {

using runtime::BatchType;

constexpr int64_t kMaxBatch = int64_t{1} << 24;
constexpr char kNeedsPeriod[] =
    "a trainer knows of no epochs and no end, so its schedule needs decay_steps.";

// The engine's trainer reads one dataset all its life. This one repeats the present batch.
class PresentBatch : public runtime::Samples {
 public:
  explicit PresentBatch(const Tensor& first)
      : Samples(BatchType(first.type(), kMaxBatch)), array_(first) {}

  void Set(const std::string& name, const Tensor& array) {
    Require(BatchType(array.type(), kMaxBatch) == type(), "input ", Quoted(name), " is ",
            ToString(array.type()), ", but in the trainer's first batch it was ",
            ToString(BatchType(type(), kAnySize)), ".");
    array_ = array;
  }

  void Read(IntSpan samples, std::byte* rows) const override { CopyRows(array_, samples, rows); }
  bool in_memory() const override { return true; }

 private:
  Tensor array_;  // The caller's, and so valid only during a step.
};

int64_t CountSamples(const NamedTensors& batch) {
  const NamedTensors::value_type* first = nullptr;
  for (const auto& entry : batch) {
    if (entry.second.rank() == 0) continue;
    if (first == nullptr) first = &entry;
    if (entry.second.shape()[0] == first->second.shape()[0]) continue;
    Refuse(Quoted(first->first), " has ", first->second.shape()[0], " samples, but ",
           Quoted(entry.first), " has ", entry.second.shape()[0], ".");
  }
  const int64_t count = first == nullptr ? 0 : first->second.shape()[0];
  if (count >= 1 && count <= kMaxBatch) return count;
  Refuse("the batch has ", count, " samples along its first axes, but needs from 1 to ", kMaxBatch,
         ".");
}

Graph GraphToTrain(const Model& model, const TrainOptions& options) {
  Graph graph = api::ModelState::Of(model).graph;
  runtime::KeepTrainable(graph, options.train);
  return graph;
}

}  // namespace

class Trainer::State {
 public:
  State(const Model& model, const TrainOptions& options, int64_t threads)
      : model_(model),
        threads_(threads),
        graph_(GraphToTrain(model, options)),
        options_(options),
        losses_(runtime::ChooseLosses(graph_, options.losses)),
        inputs_(runtime::NeededInputs(graph_, losses_)),
        setup_(runtime::ChooseOptimizer(StoredTrainingOf(graph_), options.optimizer)),
        start_(runtime::ContinuesSchedule(options.optimizer)
                   ? runtime::Elapsed{setup_.steps, setup_.epochs}
                   : runtime::Elapsed{}),
        rate_(setup_.optimizer, {start_}) {
    const RateSchedule& schedule = setup_.optimizer.schedule;
    Require(options.optimizer.schedule.kind.empty() || schedule.kind == "constant" ||
                (schedule.period && !schedule.counts_epochs),
            kNeedsPeriod);
    runtime::ChooseTrainable(graph_, options.train, options.freeze);  // To refuse bad names now.
    options_.batch = kMaxBatch;
  }

  double Step(const Arrays& arrays, std::optional<double> rate) {
    const std::lock_guard lock(mutex_);
    const NamedTensors batch = runtime::SamplesFirst(graph_, Needed(arrays));
    order_.resize(CountSamples(batch));
    std::iota(order_.begin(), order_.end(), 0);
    if (steps_ == 0) Start(batch);  // A first step that failed settles nothing.
    Require(batch.size() == columns_.size(), "the batch lacks or adds an input of the first one.");
    for (const auto& [name, column] : columns_) {
      if (!batch.contains(name)) Refuse("no array is given for input ", Quoted(name), ".");
      column->Set(name, batch.at(name));
    }
    const double loss = trainer_->Step(steps_ + 1, rate ? *rate : NextRate(), order_);
    ++steps_;
    return loss;
  }

  int64_t threads() const { return threads_; }

  Model Snapshot() {
    const std::lock_guard lock(mutex_);
    if (steps_ == 0) return model_;
    runtime::TrainedState state = trainer_->State();
    state.weights = runtime::Cloned(std::move(state.weights));
    if (!StoredTrainingOf(graph_)) state.optimizer.clear();
    for (auto& [name, tensors] : state.optimizer) tensors = runtime::Cloned(std::move(tensors));
    const api::ModelState& start = api::ModelState::Of(model_);
    return api::MakeSnapshot(
        {runtime::TrainedGraph(graph_, setup_, state, steps_, /*epochs=*/0), start.heritage}, start,
        state.weights, snapshot_calls_);
  }

  runtime::Warnings TakeWarnings() {
    const std::lock_guard lock(mutex_);
    return api::InOptionWords(std::exchange(warnings_, {}));
  }

 private:
  double NextRate() {
    if (runtime::SpansTheRun(setup_.optimizer.schedule)) Refuse(kNeedsPeriod);
    if (measures_rate_) {
      const runtime::FineTuning tuning = runtime::ChooseFineTuning(
          graph_, data_->Subset(order_), options_, /*may_fit_head=*/false, warnings_);
      OptimizerSettings settings = setup_.optimizer;
      if (tuning.rate > 0) settings.rate = tuning.rate;
      rate_ = runtime::LearningRate(settings, {start_});
      measures_rate_ = false;
    }
    return rate_.After({start_.steps + steps_, start_.epochs});
  }

  NamedTensors Needed(const Arrays& arrays) const {
    NamedTensors batch;
    for (const Leaf* input : inputs_) {
      const auto found = arrays.find(graph_.NameOf(input->value));
      if (found == arrays.end()) continue;
      batch[found->first] = api::Borrowed(found->second, "input", found->first);
    }
    runtime::RequireFed(graph_, inputs_, batch);
    return batch;
  }

  void Start(const NamedTensors& batch) {
    trainer_.reset();
    columns_.clear();
    runtime::NamedSamples samples;
    for (const auto& [name, array] : batch) {
      samples[name] = columns_[name] = std::make_shared<PresentBatch>(array);
    }
    warnings_.clear();
    measures_rate_ = runtime::MayFineTune(graph_, options_);
    data_ = runtime::Dataset::Of(runtime::SamplesFirst(graph_), losses_, samples, &warnings_);
    trainer_.emplace(graph_, setup_, options_, *data_, &warnings_);
  }

  const Model model_;
  const int64_t threads_;
  const Graph graph_;
  TrainOptions options_;
  const std::vector<ValueId> losses_;
  const std::vector<const Leaf*> inputs_;
  const StoredTraining setup_;
  const runtime::Elapsed start_;  // Of the schedule.
  const std::shared_ptr<api::PreparedCalls> snapshot_calls_ =
      std::make_shared<api::PreparedCalls>();

  runtime::LearningRate rate_;
  bool measures_rate_ = false;  // On the first batch that comes without one.
  std::mutex mutex_;
  int64_t steps_ = 0;
  std::vector<int64_t> order_;
  std::map<std::string, std::shared_ptr<PresentBatch>> columns_;
  runtime::Warnings warnings_;
  std::optional<runtime::Dataset> data_;
  std::optional<runtime::Trainer> trainer_;
};

absl::StatusOr<Trainer> Trainer::Create(const Model& model, const Options& options) {
  return api::Entry([&] {
    const api::Settings settings(options, api::kTrainer);
    return Trainer(std::make_shared<State>(model, settings.train, settings.call.threads));
  });
}

absl::StatusOr<double> Trainer::Step(const Arrays& batch, const Options& options) {
  return api::Entry([&] {
    OptimizerSettings given;
    api::ReadOptions(options, api::kStep, {&given});
    return api::OnThreads(state_->threads(), [&] { return state_->Step(batch, given.rate); });
  });
}

absl::StatusOr<Model> Trainer::model() const {
  return api::Entry([&] { return state_->Snapshot(); });
}

std::vector<std::string> Trainer::TakeWarnings() { return state_->TakeWarnings(); }

}  // namespace flatgrad

#include "flatgrad/runtime/train/trainer.h"

#include <cstring>
#include <numeric>

#include "flatgrad/api/model_state.h"
#include "flatgrad/api/train_options.h"
#include "flatgrad/runtime/choose_values.h"
#include "flatgrad/runtime/train/learning_rate.h"
#include "flatgrad/training.h"

namespace flatgrad {
namespace {

using runtime::BatchType;

constexpr int64_t kMaxBatch = int64_t{1} << 24;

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

  void Read(IntSpan samples, std::byte* rows) const override {
    if (array_.rank() == 0) {
      std::memcpy(rows, array_.data(), array_.bytes());
      return;
    }
    const int64_t count = array_.shape()[0];
    const int64_t bytes = array_.bytes() / count;
    for (const int64_t sample : samples) {
      std::memcpy(rows, array_.data() + sample % count * bytes, bytes);
      rows += bytes;
    }
  }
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

}  // namespace

class Trainer::State {
 public:
  State(const Model& model, const TrainOptions& options)
      : model_(model),
        options_(options),
        losses_(runtime::ChooseLosses(graph(), options.losses)),
        inputs_(runtime::NeededInputs(graph(), losses_)),
        setup_(runtime::ChooseOptimizer(StoredTrainingOf(graph()), options.optimizer)),
        rate_(setup_.optimizer, 1, 1) {
    const RateSchedule& schedule = setup_.optimizer.schedule;
    Require(options.optimizer.schedule.kind.empty() || schedule.kind == "constant" ||
                (schedule.period && !schedule.counts_epochs),
            "a trainer knows of no epochs and no end, so its schedule needs decay_steps.");
    runtime::ChooseTrainable(graph(), options.train, options.freeze);  // To refuse bad names now.
    options_.batch = kMaxBatch;
  }

  double Step(const Arrays& arrays, std::optional<double> rate) {
    const std::lock_guard lock(mutex_);
    const NamedTensors batch = Needed(arrays);
    order_.resize(CountSamples(batch));
    std::iota(order_.begin(), order_.end(), 0);
    if (steps_ == 0) Start(batch);  // A first step that failed settles nothing.
    Require(batch.size() == columns_.size(), "the batch lacks or adds an input of the first one.");
    for (const auto& [name, column] : columns_) {
      if (!batch.contains(name)) Refuse("no array is given for input ", Quoted(name), ".");
      column->Set(name, batch.at(name));
    }
    const bool stored_schedule =
        options_.optimizer.schedule.kind.empty() && !options_.optimizer.warmup_steps;
    if (!rate) rate = rate_.After(steps_ + (stored_schedule ? setup_.steps : 0), setup_.epochs);
    const double loss = trainer_->Step(steps_ + 1, *rate, order_);
    ++steps_;
    return loss;
  }

  Model Snapshot() {
    const std::lock_guard lock(mutex_);
    if (steps_ == 0) return model_;
    NamedTensors weights = trainer_->State().weights;
    for (auto& [name, tensor] : weights) tensor = tensor.Clone();
    Graph trained = graph();
    runtime::SetWeights(trained, weights);
    return api::WithNewWeights(api::ModelState::Of(model_), std::move(trained));
  }

 private:
  const Graph& graph() const { return api::ModelState::Of(model_).graph; }

  NamedTensors Needed(const Arrays& arrays) const {
    NamedTensors batch;
    for (const Leaf* input : inputs_) {
      const auto found = arrays.find(graph().NameOf(input->value));
      if (found == arrays.end()) continue;
      batch[found->first] = api::Borrowed(found->second, "input", found->first);
    }
    runtime::RequireFed(graph(), inputs_, batch);
    return batch;
  }

  void Start(const NamedTensors& batch) {
    trainer_.reset();
    columns_.clear();
    runtime::NamedSamples samples;
    for (const auto& [name, array] : batch) {
      samples[name] = columns_[name] = std::make_shared<PresentBatch>(array);
    }
    data_ = runtime::Dataset::Of(graph(), losses_, samples);
    trainer_.emplace(graph(), setup_, options_, *data_, &warnings_);
  }

  const Model model_;
  TrainOptions options_;
  const std::vector<ValueId> losses_;
  const std::vector<const Leaf*> inputs_;
  const StoredTraining setup_;
  const runtime::LearningRate rate_;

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
    TrainOptions settings;
    api::OptionReader reader(options);
    api::ReadStepOptions(reader, settings);
    reader.Finish();
    return Trainer(std::make_shared<State>(model, settings));
  });
}

absl::StatusOr<double> Trainer::Step(const Arrays& batch, const Options& options) {
  return api::Entry([&] {
    std::optional<double> rate;
    api::OptionReader reader(options);
    reader.Read("lr", rate);
    reader.Finish();
    return state_->Step(batch, rate);
  });
}

absl::StatusOr<Model> Trainer::model() const {
  return api::Entry([&] { return state_->Snapshot(); });
}

}  // namespace flatgrad

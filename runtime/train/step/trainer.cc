#include "runtime/train/step/trainer.h"

#include <cmath>
#include <cstring>

#include "base/joined.h"
#include "base/random.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "runtime/train/data/trials.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

bool IsFiniteScalar(const Tensor& scalar) { return std::isfinite(scalar.DoubleAt(0)); }

double ShareOf(int64_t count, size_t all) {
  return static_cast<double>(count) / static_cast<double>(all);
}

}  // namespace

// A GPU needs large batches, and has memory of its own.
bool SavesMemory(const TrainOptions& options) { return options.backend->device() == nullptr; }

ForwardPass PassFor(const Graph& model, const TrainOptions& options, const SampleSource& data,
                    Warnings* warnings, bool as_given) {
  const bool wants_parts = options.accumulate > 1 || OrAlone(options.peers).size() > 1;
  return PrepareForwardPass(
      model,
      {options.losses, options.train, options.freeze, options.training_mode, options.batch,
       wants_parts, as_given, !as_given && SavesMemory(options)},
      data, TrialsFor(options), warnings);
}

Trainer::Trainer(const Graph& model, const StoredTraining& setup, const TrainOptions& options,
                 const Dataset& data, Warnings* warnings)
    : Trainer(setup, options, PassFor(model, options, data, warnings), warnings) {
  Use(data);
}

Trainer::Trainer(const StoredTraining& setup, const TrainOptions& options, ForwardPass pass,
                 Warnings* warnings)
    : options_(options),
      peers_(OrAlone(options.peers)),
      earlier_steps_(setup.steps),
      pass_(std::move(pass)),
      graph_(std::make_shared<Graph>(pass_.training)) {
  StartGraph(setup, warnings);
  for (const Update& update :
       Joined(Joined(step_.optimizer.updates, pass_.statistics), step_.sums)) {
    variables_.push_back(update.variable);
  }
  StartLeaves();

  const auto start = [&](std::optional<Stepper>& stepper, std::vector<ValueId> results,
                         std::vector<Update> updates) {
    stepper.emplace(graph_, std::move(results), std::move(updates), variables_, leaves_, options);
  };
  const std::vector<ValueId> checks =
      Joined(step_.optimizer.update_sums, step_.optimizer.clipped_sums);
  if (!pass_.parts) {
    start(update_, Joined(Joined(pass_.losses, {pass_.count}), checks),
          Joined(step_.optimizer.updates, pass_.statistics));
    return;
  }
  const std::vector<ValueId> ends =
      Joined(Joined(std::vector{pass_.parts->loss}, pass_.parts->terms), {pass_.count});
  if (pass_.parts->totals != kNoValue) start(total_, {pass_.parts->own_totals}, {});
  start(update_, checks, step_.optimizer.updates);
  if (!step_.sums.empty()) start(accumulate_, ends, Joined(step_.sums, pass_.statistics));
  if (exchange_) start(offer_, Joined(ends, step_.offers), pass_.statistics);
}

void Trainer::StartGraph(const StoredTraining& setup, Warnings* warnings) {
  const bool has_peers = pass_.parts && peers_.size() > 1;
  // A slice is a batch of its own to a model of that size, on any number of peers.
  if (has_peers && !pass_.batch_norms.empty() && slice_size() == 0) {
    moments_ = std::make_unique<PeerMoments>(peers_, *graph_, pass_.batch_norms.size());
  }
  const StepOptions wanted = {.clipping = {options_.clip_value, options_.clip_norm},
                              .accumulates = options_.accumulate > 1,
                              .has_peers = has_peers,
                              .shares_moments = moments_ != nullptr};
  step_ = AppendStep(*graph_, pass_, setup, wanted, warnings);
  if (!has_peers) return;
  std::vector<TensorType> types;
  for (const ValueId weight : pass_.weights) types.push_back(graph_->FindLeaf(weight)->data.type());
  exchange_ = std::make_unique<GradientExchange>(peers_, *graph_, step_.offer_order, types);
}

// Moves the variables out of the graph. The model's own are copied, since they may lie in a file.
void Trainer::StartLeaves() {
  leaves_.resize(graph_->value_count());
  const std::vector<bool> is_variable = Marked(*graph_, variables_);
  for (Leaf& leaf : graph_->leaves) {
    if (!is_variable[leaf.value]) continue;
    const Tensor start = std::exchange(leaf.data, Tensor());
    leaves_[leaf.value] = leaf.value < pass_.training.value_count() ? start.Clone() : start;
  }
  for (const ValueId input : {step_.optimizer.rate, step_.present}) {
    if (input != kNoValue) leaves_[input] = Tensor::Zeros({kFloat64, {}});
  }
  leaves_[step_.optimizer.steps[0]] = Tensor::Zeros({kInt64, {}});
  for (const auto& [input, zeros] : pass_.inputs.Zeros()) leaves_[input] = zeros;
  if (pass_.parts && pass_.parts->totals != kNoValue) {
    leaves_[pass_.parts->totals] = Tensor::Zeros({kFloat64, {pass_.parts->total_count}});
  }
  for (size_t index = 0; index < step_.totals.size(); ++index) {
    leaves_[step_.totals[index]] = exchange_->total(index);
  }
  for (const Leaf& leaf : pass_.inference.leaves) {
    if (leaf.kind == LeafKind::kInput && !leaves_[leaf.value]) inputs_.push_back(&leaf);
  }
  int64_t tallied = 2 + std::ssize(terms_);
  for (const Update& update : pass_.statistics) {
    tallied += leaves_[update.variable].size();
    if (pass_.parts) old_statistics_.push_back(leaves_[update.variable].Clone());
  }
  tally_ = Tensor::Zeros({kFloat64, {tallied}});
  vote_ = Tensor::Zeros({kFloat64, {}});
}

void Trainer::Use(const Dataset& data) {
  const Device* device = options_.backend->device();
  feeder_.emplace(*graph_, data, leaves_, device);
  if (!total_) return;
  totalled_feeder_.emplace(*graph_, data.For(*graph_, pass_.parts->own_totals), leaves_, device);
}

void Trainer::StartStep(int64_t step, int64_t first) {
  first_ = first;
  std::ranges::fill(terms_, 0);
  *leaves_[step_.optimizer.steps[0]].mutable_data<int64_t>() = earlier_steps_ + step;
  *leaves_[pass_.inputs.keys.step].mutable_data<uint64_t>() =
      RandomBits(RandomKey(options_.seed, "step"), earlier_steps_ + step);
}

double Trainer::Step(int64_t step, double rate, IntSpan samples, IntSpan next) {
  StartStep(step, /*first=*/0);
  leaves_[step_.optimizer.rate].Set(0, rate);
  if (!pass_.parts) {
    FeedPart(*feeder_, samples, {0, std::ssize(samples)}, next);
    return EndStep(step, RunWhole(), samples);
  }
  const auto copy_statistics = [&](bool back) {
    for (size_t index = 0; index < old_statistics_.size(); ++index) {
      Tensor& now = leaves_[pass_.statistics[index].variable];
      Tensor& old = old_statistics_[index];
      std::memcpy((back ? now : old).mutable_data(), (back ? old : now).data(), old.bytes());
    }
  };
  copy_statistics(/*back=*/false);
  try {
    const double loss = RunParts(samples, next);
    checks_ = update_->Run();
    return EndStep(step, loss, samples);
  } catch (const Refusal&) {
    copy_statistics(/*back=*/true);
    throw;
  }
}

double Trainer::Step(int64_t step, double rate, const Batch& batch) {
  if (pass_.parts) {
    Use(feeder_->data().With(batch.arrays));
    return Step(step, rate, Iota(feeder_->data().size()));
  }
  StartStep(step, /*first=*/0);
  leaves_[step_.optimizer.rate].Set(0, rate);
  Feed(batch);
  return EndStep(step, RunWhole(), {});
}

double Trainer::EndStep(int64_t step, double loss, IntSpan samples) {
  if (!std::isfinite(loss) || !UpdateIsFinite()) RefuseStep(step, samples);
  update_->Commit();
  return loss;
}

Trainer::Gradients Trainer::GradientsOf(int64_t step, const Batch& batch, int64_t first) {
  StartStep(step, first);
  Gradients found{.adds_up = pass_.adds_up};
  std::vector<Tensor> gradients;
  if (pass_.parts) {
    Use(feeder_->data().With(batch.arrays));
    found.loss = RunParts(Iota(feeder_->data().size()), {});
    for (const ValueId sum : step_.gradients) gradients.push_back(leaves_[sum]);
  } else {
    if (!differentiate_) {
      differentiate_.emplace(graph_, Joined(Joined(pass_.losses, {pass_.count}), step_.gradients),
                             pass_.statistics, variables_, leaves_, options_);
    }
    Feed(batch);
    const absl::Span<const Tensor> results = differentiate_->Run();
    found.loss = SumOfLosses(results);
    count_ = results[pass_.losses.size()].DoubleAt(0);
    gradients.assign(results.end() - step_.gradients.size(), results.end());
  }
  if (!std::isfinite(found.loss)) RefuseGradients(step);
  if (!pass_.parts) differentiate_->Commit();
  found.weight = count_;
  for (size_t index = 0; index < gradients.size(); ++index) {
    found.arrays[graph_->NameOf(pass_.weights[index])] = gradients[index];
  }
  for (const Update& update : pass_.statistics) {
    found.statistics[graph_->NameOf(update.variable)] = leaves_[update.variable];
  }
  return found;
}

// Batch norms that share their moments need every peer in every batch.
void Trainer::CutShare(IntSpan samples, int rank, std::vector<BatchPart>& parts) const {
  cutter_.CutShare(feeder_->data(), samples, rank, /*stands_in=*/moments_ != nullptr, parts);
}

void Trainer::FeedPart(BatchFeeder& feeder, IntSpan samples, BatchPart part, IntSpan next) {
  const IntSpan rows =
      cutter_.Padded(feeder.data(), samples.subspan(part.first, part.count), rows_);
  feeder.Feed(rows, cutter_.Padded(feeder.data(), next, next_rows_));
  Place(part, std::ssize(rows), std::ssize(samples));
}

void Trainer::Feed(const Batch& batch) {
  // A pass that has freed a fixed batch takes only arrays that line up.
  if (feeder_ && !batch.disagreement.empty()) feeder_->data().With(batch.arrays);
  for (const Leaf* input : inputs_) {
    const auto found = batch.arrays.find(pass_.inference.NameOf(input->value));
    leaves_[input->value] = found != batch.arrays.end() ? found->second : input->data;
  }
  Place({0, batch.samples}, batch.samples, batch.samples);
}

// Tells the pass of a part that has so many `rows`, padding included, in a batch of `samples`.
void Trainer::Place(BatchPart part, int64_t rows, int64_t samples) {
  leaves_[pass_.inputs.samples].Set(0, static_cast<double>(part.count));
  leaves_[pass_.inputs.share].Set(0, ShareOf(part.count, samples));
  const uint64_t key = *leaves_[pass_.inputs.keys.step].data<uint64_t>();
  auto* placed = leaves_[pass_.inputs.keys.placed].mutable_data<uint64_t>();
  placed[0] = key;
  placed[1] = first_ + part.first;
  placed[2] = rows;
  *leaves_[pass_.inputs.keys.part].mutable_data<uint64_t>() = RandomBits(key, placed[1]);
}

double Trainer::RunWhole() {
  const absl::Span<const Tensor> results = update_->Run();
  count_ = results[pass_.losses.size()].DoubleAt(0);
  checks_ = results.subspan(pass_.losses.size() + 1);
  return SumOfLosses(results);
}

// Sums the gradients over the parts and the peers, with no update, and returns the loss.
double Trainer::RunParts(IntSpan samples, IntSpan next) {
  cutter_.CheckStep(std::ssize(samples));
  CutShare(samples, peers_.rank(), parts_);
  CutShare(next, peers_.rank(), next_parts_);
  next = next_parts_.empty() ? IntSpan() : next.subspan(next_parts_[0].first, next_parts_[0].count);
  if (total_) {
    FindTotals(*total_, *totalled_feeder_, samples, /*trains=*/true);
    OrRefuse(peers_.Sum(leaves_[pass_.parts->totals]));
  }
  for (const auto& [sum, with_part] : step_.sums) leaves_[sum].SetToZero();
  double loss = 0;
  double share = 0;
  count_ = 0;
  for (const BatchPart& part : parts_) {
    FeedPart(*feeder_, samples, part, After(part, samples, next));
    const bool offers = exchange_ && &part == &parts_.back();
    Stepper& stepper = offers ? *offer_ : *accumulate_;
    StartPeers(stepper, part, offers);
    const absl::Span<const Tensor> results = stepper.Run();
    if (part.present) {
      loss += LossOfPart(results);
      count_ += results[1 + pass_.parts->terms.size()].DoubleAt(0);
      share += ShareOf(part.count, samples.size());
    }
    stepper.Commit();
  }
  if (exchange_) {
    if (parts_.empty()) exchange_->OfferZeros();
    exchange_->Finish();
    SumOverPeers(loss, share);
  }
  return loss;
}

// The samples that run after those of `part`, which is one of parts_.
IntSpan Trainer::After(const BatchPart& part, IntSpan samples, IntSpan next) const {
  return &part == &parts_.back() ? next : samples.subspan((&part)[1].first, (&part)[1].count);
}

// Sums over parts_ what the loss needs of the whole batch before any gradient; see part_loss.h.
void Trainer::FindTotals(Stepper& stepper, BatchFeeder& feeder, IntSpan samples, bool trains) {
  Tensor& totals = leaves_[pass_.parts->totals];
  std::fill_n(totals.mutable_data<double>(), totals.size(), 0);
  for (const BatchPart& part : parts_) {
    FeedPart(feeder, samples, part, After(part, samples, {}));
    if (trains) StartPeers(stepper, part, /*offers=*/false);
    const Tensor& own = stepper.Run()[0];
    for (int64_t i = 0; part.present && i < totals.size(); ++i) {
      totals.mutable_data<double>()[i] += own.data<double>()[i];
    }
  }
}

void Trainer::StartPeers(Stepper& stepper, const BatchPart& part, bool offers) {
  if (moments_) {
    leaves_[step_.present].Set(0, part.present ? 1 : 0);
    moments_->Start(/*shared=*/false);  // Compiling may run a piece of the graph.
    moments_->Start(/*shared=*/!AnyPeer(stepper.MayRepeat()));
  }
  // Buckets must not come between the batch norms' sums.
  if (offers) exchange_->Start(/*overlap=*/!moments_ && !stepper.MayRepeat());
}

// Also averages the batch norms' statistics, by each peer's share of the samples.
void Trainer::SumOverPeers(double& loss, double share) {
  double* next = tally_.mutable_data<double>();
  *next++ = loss;
  *next++ = count_;
  next = std::ranges::copy(terms_, next).out;
  for (const Update& update : pass_.statistics) {
    const Tensor& statistic = leaves_[update.variable];
    for (int64_t i = 0; i < statistic.size(); ++i) *next++ = share * statistic.DoubleAt(i);
  }
  OrRefuse(peers_.Sum(tally_));
  next = tally_.mutable_data<double>();
  loss = *next++;
  count_ = *next++;
  for (double& term : terms_) term = *next++;
  for (const Update& update : pass_.statistics) {
    Tensor& statistic = leaves_[update.variable];
    for (int64_t i = 0; i < statistic.size(); ++i) statistic.Set(i, *next++);
  }
}

bool Trainer::AnyPeer(bool says) {
  if (peers_.size() == 1) return says;
  vote_.Set(0, says ? 1 : 0);
  OrRefuse(peers_.Sum(vote_));
  return vote_.DoubleAt(0) > 0;
}

double Trainer::SumOfLosses(absl::Span<const Tensor> results) {
  double sum = 0;
  for (size_t index = 0; index < pass_.losses.size(); ++index) {
    const Tensor& loss = results[index];
    RequireFloatLoss(*graph_, pass_.losses[index], loss);
    for (int64_t i = 0; i < loss.size(); ++i) {
      sum += loss.DoubleAt(i);
      terms_[index] += loss.DoubleAt(i);
    }
  }
  return sum;
}

// The results start with PartLoss::loss and PartLoss::terms.
double Trainer::LossOfPart(absl::Span<const Tensor> results) {
  for (size_t index = 0; index < pass_.parts->terms.size(); ++index)
    terms_[index] += results[1 + index].DoubleAt(0);
  return results[0].DoubleAt(0);
}

Metrics Trainer::Terms() const {
  Metrics terms;
  for (size_t index = 0; terms_.size() > 1 && index < terms_.size(); ++index)
    terms[pass_.terms[index].name] += terms_[index];
  return terms;
}

bool Trainer::UpdateIsFinite() const {
  const size_t updates = step_.optimizer.update_sums.size();
  // A sum may also overflow by itself.
  return std::ranges::all_of(checks_.subspan(updates), IsFiniteScalar) &&
         (std::ranges::all_of(checks_.first(updates), IsFiniteScalar) ||
          std::ranges::all_of(update_->pending(), AllFinite));
}

void Trainer::Report(TrainedState& state) const {
  for (const ValueId weight : pass_.weights)
    state.weights[graph_->NameOf(weight)] = leaves_[weight];
  for (const Update& update : pass_.statistics) {
    state.weights[graph_->NameOf(update.variable)] = leaves_[update.variable];
  }
  for (const auto& [name, parameter, variable] : step_.optimizer.states) {
    state.optimizer[name][parameter] = leaves_[variable];
  }
}

bool Trainer::Adopt(const TrainedState& state, bool copies_statistics) {
  size_t weights = 0;
  const auto take = [&](ValueId variable, const NamedTensors& tensors, const std::string& name) {
    if (const auto found = tensors.find(name); found != tensors.end()) {
      leaves_[variable] = found->second;
      weights += &tensors == &state.weights ? 1 : 0;
    }
  };
  for (const ValueId weight : pass_.weights) take(weight, state.weights, graph_->NameOf(weight));
  for (const auto& [variable, next] : pass_.statistics) {
    take(variable, state.weights, graph_->NameOf(variable));
    if (copies_statistics) leaves_[variable] = leaves_[variable].Clone();
  }
  for (const auto& [name, parameter, variable] : step_.optimizer.states) {
    if (state.optimizer.contains(name)) take(variable, state.optimizer.at(name), parameter);
  }
  return weights == state.weights.size() &&
         weights == pass_.weights.size() + pass_.statistics.size();
}

int64_t Trainer::weight_count() const {
  int64_t count = 0;
  for (const ValueId weight : pass_.weights) count += leaves_[weight].size();
  return count;
}

}  // namespace flatgrad::runtime

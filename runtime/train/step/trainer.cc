#include "runtime/train/step/trainer.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "base/joined.h"
#include "base/random.h"
#include "base/refusal.h"
#include "runtime/train/step/non_finite.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

bool IsFiniteScalar(const Tensor& scalar) { return std::isfinite(scalar.DoubleAt(0)); }

double ShareOf(int64_t count, size_t all) {
  return static_cast<double>(count) / static_cast<double>(all);
}

}  // namespace

Trainer::Trainer(const Graph& model, const StoredTraining& setup, const TrainOptions& options,
                 const Dataset& data, Warnings* warnings)
    : options_(options),
      peers_(options.peers != nullptr && options.peers->size() > 1 ? options.peers : nullptr),
      earlier_steps_(setup.steps),
      pass_(PrepareForwardPass(model, options, data, warnings)),
      graph_(std::make_shared<Graph>(pass_.training)) {
  const std::vector<Seed> seeds = AppendSeeds();
  std::vector<ValueId> kept = Joined(pass_.losses, std::vector{Count()});
  if (pass_.parts) kept.push_back(pass_.parts->loss);
  Recognise(*graph_, kept, pass_.weights);
  std::vector<ValueId> gradients = AppendGradients(*graph_, seeds, pass_.weights, warnings);
  std::vector<Update> sums;
  if (pass_.parts) gradients = AppendJoinedGradients(gradients, sums);
  optimizer_ = AppendOptimizer(*graph_, setup, options, pass_.weights, gradients);
  for (const Update& update : Joined(Joined(optimizer_.updates, pass_.statistics), sums)) {
    variables_.push_back(update.variable);
  }
  StartLeaves();
  feeder_.emplace(*graph_, data, leaves_);

  const auto start = [&](std::optional<Stepper>& stepper, std::vector<ValueId> results,
                         std::vector<Update> updates) {
    stepper.emplace(graph_, std::move(results), std::move(updates), variables_, leaves_, options);
  };
  const std::vector<ValueId> checks = Joined(optimizer_.update_sums, optimizer_.clipped_sums);
  if (!pass_.parts) {
    start(update_, Joined(kept, checks), Joined(optimizer_.updates, pass_.statistics));
    return;
  }
  const std::vector<ValueId> ends = {pass_.parts->loss, Count()};
  if (pass_.parts->totals != kNoValue) {
    start(total_, {pass_.parts->own_totals}, {});
    totalled_data_ = data.For(*graph_, pass_.parts->own_totals);
    totalled_feeder_.emplace(*graph_, *totalled_data_, leaves_);
  }
  start(update_, checks, optimizer_.updates);
  if (!sums.empty()) start(accumulate_, ends, Joined(sums, pass_.statistics));
  if (exchange_) start(offer_, Joined(ends, exchange_->offers()), pass_.statistics);
}

std::vector<Seed> Trainer::AppendSeeds() {
  if (!pass_.parts) return SeedsFor(pass_.losses);
  // A slice is a batch of its own to a model of that size, on any number of peers.
  if (peers_ == nullptr || pass_.batch_norms.empty() || slice_size() > 0)
    return {{pass_.parts->loss}};
  present_ = AppendInput(*graph_, "loss/present");
  moments_ = std::make_unique<PeerMoments>(*peers_, *graph_, pass_.batch_norms, present_);
  return {{graph_->Append("multiply", {pass_.parts->loss, present_}, "loss/counted")}};
}

// From the gradients of one part, makes those of the whole batch.
std::vector<ValueId> Trainer::AppendJoinedGradients(const std::vector<ValueId>& gradients,
                                                    std::vector<Update>& sums) {
  Graph& graph = *graph_;
  if (options_.accumulate > 1 || slice_size() > 0)
    sums_ = AppendZerosLike(graph, pass_.weights, ".sum");
  for (size_t index = 0; index < sums_.size(); ++index) {
    const ValueId sum = sums_[index];
    sums.push_back(
        {sum, graph.Append("add", {sum, gradients[index]}, graph.NameOf(sum) + ".next")});
  }
  if (peers_ != nullptr) {
    const Walk walk(graph);
    std::vector<ValueId> sources;  // Where the backward pass has them, before they get their names.
    std::vector<TensorType> types;
    for (size_t index = 0; index < gradients.size(); ++index) {
      sources.push_back(walk.Skip(gradients[index], {"identity"}));
      types.push_back(graph.FindLeaf(pass_.weights[index])->data.type());
      totals_.push_back(AppendInput(graph, graph.NameOf(gradients[index]) + ".total"));
    }
    exchange_ = std::make_unique<GradientExchange>(*peers_, graph, sources, sums_, types,
                                                   pass_.inputs.samples);
  }
  return exchange_ ? totals_ : sums_;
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
  for (const ValueId input : {optimizer_.rate, present_}) {
    if (input != kNoValue) leaves_[input] = Tensor::Zeros({kFloat64, {}});
  }
  leaves_[optimizer_.step] = Tensor::Zeros({kInt64, {}});
  for (const auto& [input, zeros] : pass_.inputs.Zeros()) leaves_[input] = zeros;
  if (pass_.parts && pass_.parts->totals != kNoValue) {
    leaves_[pass_.parts->totals] = Tensor::Zeros({kFloat64, {pass_.parts->total_count}});
  }
  for (size_t index = 0; index < totals_.size(); ++index) {
    leaves_[totals_[index]] = exchange_->total(index);
  }
  int64_t tallied = 2;
  for (const Update& update : pass_.statistics) tallied += leaves_[update.variable].size();
  tally_ = Tensor::Zeros({kFloat64, {tallied}});
  vote_ = Tensor::Zeros({kFloat64, {}});
}

double Trainer::Step(int64_t step, double rate, IntSpan samples, IntSpan next) {
  if (pass_.ties_samples && options_.batch != only_batch() && std::ssize(samples) != only_batch()) {
    Refuse("the model takes exactly ", only_batch(), " samples, and its loss ties them together, ",
           "so it has no value for a batch of ", std::min(options_.batch, std::ssize(samples)),
           ". Give --batch ", only_batch(), ", or export the model with a free batch axis.");
  }
  leaves_[optimizer_.rate].Set(0, rate);
  *leaves_[optimizer_.step].mutable_data<int64_t>() = earlier_steps_ + step;
  *leaves_[pass_.inputs.keys.step].mutable_data<uint64_t>() =
      RandomBits(RandomKey(options_.seed, "step"), earlier_steps_ + step);
  const double loss = pass_.parts ? RunParts(samples, next) : RunWhole(samples, next);
  if (!std::isfinite(loss) || !UpdateIsFinite()) RefuseStep(step, samples);
  update_->Commit();
  return loss;
}

void Trainer::CutSlices(Part whole, std::vector<Part>& parts) const {
  const int64_t size = slice_size() > 0 ? slice_size() : whole.count;
  for (int64_t done = 0; done < whole.count; done += size) {
    parts.push_back({whole.first + done, std::min(size, whole.count - done)});
  }
}

// What one peer runs of a step's samples: its share of each batch.
void Trainer::CutShare(int64_t samples, int rank, std::vector<Part>& parts) const {
  const int ranks = peers_ != nullptr ? peers_->size() : 1;
  parts.clear();
  for (int64_t first = 0; first < samples; first += options_.batch) {
    const int64_t batch = std::min(options_.batch, samples - first);
    if (pass_.ties_samples) {  // Peers take whole batches in turn.
      if (first / options_.batch % ranks == rank) parts.push_back({first, batch});
      continue;
    }
    const int64_t begin = batch * rank / ranks;
    const int64_t count = batch * (rank + 1) / ranks - begin;
    CutSlices({first + begin, count}, parts);
    if (count == 0 && moments_) parts.push_back({first, 1, /*present=*/false});
  }
}

// Padding repeats real samples, so that it is finite wherever they are. A loss that ties the
// samples sees the padding, and so gets other samples of the data.
IntSpan Trainer::Padded(IntSpan samples, const Dataset& data, std::vector<int64_t>& rows) const {
  if (slice_size() == 0 || samples.empty()) return samples;
  if (data.size() < only_batch()) {
    Refuse("the model takes exactly ", only_batch(), " samples, and its loss ties them together, ",
           "but there are only ", data.size(), ".");
  }
  rows.assign(samples.begin(), samples.end());
  for (uint64_t draw = 0; std::ssize(rows) < only_batch(); ++draw) {
    const auto other = static_cast<int64_t>(RandomBits(samples[0], draw) % data.size());
    if (std::ranges::count(rows, other) == 0) rows.push_back(other);
  }
  while (std::ssize(rows) < slice_size()) rows.push_back(samples[rows.size() % samples.size()]);
  return rows;
}

void Trainer::FeedPart(BatchFeeder& feeder, IntSpan samples, Part part, IntSpan next) {
  const IntSpan rows = Padded(samples.subspan(part.first, part.count), feeder.data(), rows_);
  feeder.Feed(rows, Padded(next, feeder.data(), next_rows_));
  leaves_[pass_.inputs.samples].Set(0, static_cast<double>(part.count));
  leaves_[pass_.inputs.share].Set(0, ShareOf(part.count, samples.size()));
  const uint64_t key = *leaves_[pass_.inputs.keys.step].data<uint64_t>();
  auto* placed = leaves_[pass_.inputs.keys.placed].mutable_data<uint64_t>();
  placed[0] = key;
  placed[1] = part.first;
  placed[2] = rows.size();
  *leaves_[pass_.inputs.keys.part].mutable_data<uint64_t>() = RandomBits(key, part.first);
}

double Trainer::RunWhole(IntSpan samples, IntSpan next) {
  FeedPart(*feeder_, samples, {0, std::ssize(samples)}, next);
  const absl::Span<const Tensor> results = update_->Run();
  count_ = results[pass_.losses.size()].DoubleAt(0);
  checks_ = results.subspan(pass_.losses.size() + 1);
  return SumOfLosses(results);
}

double Trainer::RunParts(IntSpan samples, IntSpan next) {
  const int rank = peers_ != nullptr ? peers_->rank() : 0;
  CutShare(std::ssize(samples), rank, parts_);
  CutShare(std::ssize(next), rank, next_parts_);
  next = next_parts_.empty() ? IntSpan() : next.subspan(next_parts_[0].first, next_parts_[0].count);
  if (total_) {
    FindTotals(*total_, *totalled_feeder_, samples, /*trains=*/true);
    if (peers_ != nullptr) OrRefuse(peers_->Sum(leaves_[pass_.parts->totals]));
  }
  for (const ValueId sum : sums_) std::memset(leaves_[sum].mutable_data(), 0, leaves_[sum].bytes());
  double loss = 0;
  double share = 0;
  count_ = 0;
  for (const Part& part : parts_) {
    FeedPart(*feeder_, samples, part, After(part, samples, next));
    const bool offers = exchange_ && &part == &parts_.back();
    Stepper& stepper = offers ? *offer_ : *accumulate_;
    StartPeers(stepper, part, offers);
    const absl::Span<const Tensor> results = stepper.Run();
    if (part.present) {
      loss += results[0].DoubleAt(0);
      count_ += results[1].DoubleAt(0);
      share += ShareOf(part.count, samples.size());
    }
    stepper.Commit();
  }
  if (exchange_) {
    if (parts_.empty()) exchange_->OfferZeros();
    exchange_->Finish();
    SumOverPeers(loss, share);
  }
  checks_ = update_->Run();
  return loss;
}

// The samples that run after those of `part`, which is one of parts_.
IntSpan Trainer::After(const Part& part, IntSpan samples, IntSpan next) const {
  return &part == &parts_.back() ? next : samples.subspan((&part)[1].first, (&part)[1].count);
}

// The first pass over parts_; see part_loss.h.
void Trainer::FindTotals(Stepper& stepper, BatchFeeder& feeder, IntSpan samples, bool trains) {
  Tensor& totals = leaves_[pass_.parts->totals];
  std::fill_n(totals.mutable_data<double>(), totals.size(), 0);
  for (const Part& part : parts_) {
    FeedPart(feeder, samples, part, After(part, samples, {}));
    if (trains) StartPeers(stepper, part, /*offers=*/false);
    const Tensor& own = stepper.Run()[0];
    for (int64_t i = 0; part.present && i < totals.size(); ++i) {
      totals.mutable_data<double>()[i] += own.data<double>()[i];
    }
  }
}

void Trainer::StartPeers(Stepper& stepper, const Part& part, bool offers) {
  if (moments_) {
    leaves_[present_].Set(0, part.present ? 1 : 0);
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
  for (const Update& update : pass_.statistics) {
    const Tensor& statistic = leaves_[update.variable];
    for (int64_t i = 0; i < statistic.size(); ++i) *next++ = share * statistic.DoubleAt(i);
  }
  OrRefuse(peers_->Sum(tally_));
  next = tally_.mutable_data<double>();
  loss = *next++;
  count_ = *next++;
  for (const Update& update : pass_.statistics) {
    Tensor& statistic = leaves_[update.variable];
    for (int64_t i = 0; i < statistic.size(); ++i) statistic.Set(i, *next++);
  }
}

bool Trainer::AnyPeer(bool says) {
  if (peers_ == nullptr) return says;
  vote_.Set(0, says ? 1 : 0);
  OrRefuse(peers_->Sum(vote_));
  return vote_.DoubleAt(0) > 0;
}

double Trainer::SumOfLosses(absl::Span<const Tensor> results) const {
  double sum = 0;
  for (size_t index = 0; index < pass_.losses.size(); ++index) {
    const Tensor& loss = results[index];
    RequireFloatLoss(*graph_, pass_.losses[index], loss);
    for (int64_t i = 0; i < loss.size(); ++i) sum += loss.DoubleAt(i);
  }
  return sum;
}

bool Trainer::UpdateIsFinite() const {
  const size_t updates = optimizer_.update_sums.size();
  // A sum may also overflow by itself.
  return std::ranges::all_of(checks_.subspan(updates), IsFiniteScalar) &&
         (std::ranges::all_of(checks_.first(updates), IsFiniteScalar) ||
          std::ranges::all_of(update_->pending(), AllFinite));
}

// Runs each part of each peer again, to find the one to blame.
void Trainer::RefuseStep(int64_t step, IntSpan samples) {
  std::vector<Part> parts;
  if (!pass_.parts) parts = {{0, std::ssize(samples)}};
  for (int rank = 0; pass_.parts && rank < (peers_ != nullptr ? peers_->size() : 1); ++rank) {
    CutShare(std::ssize(samples), rank, parts_);
    parts = Joined(std::move(parts), parts_);
  }
  Graph replay;
  NamedTensors batch;
  std::optional<NonFinite> found;
  for (auto part = parts.begin(); part != parts.end() && !found; ++part) {
    FeedPart(*feeder_, samples, *part, {});
    replay = ReplayGraph(pass_, leaves_);
    batch = feeder_->data().Take(
        Padded(samples.subspan(part->first, part->count), feeder_->data(), rows_));
    found = FindNonFinite(replay, batch, options_.memory_limit);
  }
  std::string cause = "Try a lower rate, or scale the data.";
  if (!found) {
    const absl::Span<const Tensor> pending = update_->pending();
    const size_t bad = std::ranges::find_if_not(pending, AllFinite) - pending.begin();
    found = {"the sum of the losses or gradients is not finite"};
    if (bad < optimizer_.updates.size()) {
      const std::string& name = graph_->NameOf(optimizer_.updates[bad].variable);
      found = {absl::StrCat("the update of ", Quoted(name), " is not finite")};
    }
  } else if (!found->data.empty()) {
    cause = absl::StrCat("This batch of ", Quoted(found->data), " holds a NaN or an infinity.");
  } else if (step == 1) {
    cause = "No weight has changed yet, so look at the model and the data.";
  }
  if (options_.on_non_finite) options_.on_non_finite(replay, batch);
  AnyPeer(true);  // No peer ends the job while another still saves.
  RefuseWith(absl::StatusCode::kFailedPrecondition,
             absl::StrCat(found->what, " at step ", step, ", so training stops. ", cause));
}

void Trainer::StartEvaluation() {
  std::vector<ValueId> results = slice_size() > 0 ? std::vector{pass_.parts->loss} : pass_.losses;
  results.push_back(Count());
  if (pass_.classifier)
    results.insert(results.end(), {pass_.classifier->scores, pass_.classifier->labels});
  std::vector<ValueId> variables = variables_;
  std::erase_if(variables, [&](ValueId value) { return value >= pass_.inference.value_count(); });
  const auto graph = std::make_shared<Graph>(pass_.inference);
  Recognise(*graph, results, pass_.weights);
  evaluate_.emplace(graph, results, std::vector<Update>(), variables, leaves_, options_);
  if (slice_size() == 0 || !total_) return;
  evaluate_total_.emplace(graph, std::vector{pass_.parts->own_totals}, std::vector<Update>(),
                          variables, leaves_, options_);
}

std::optional<Evaluation> Trainer::Evaluate(const Dataset& data) {
  if (!evaluate_) StartEvaluation();
  BatchFeeder feeder(pass_.inference, data, leaves_);
  const Dataset totalled =
      evaluate_total_ ? data.For(pass_.inference, pass_.parts->own_totals) : data;
  BatchFeeder totalled_feeder(pass_.inference, totalled, leaves_);
  std::vector<int64_t> order(data.size());
  std::iota(order.begin(), order.end(), 0);
  // Peers take whole batches in turn.
  const int64_t stride = options_.batch * (peers_ != nullptr ? peers_->size() : 1);
  double weighted = 0;
  double weight = 0;
  Tally tally;
  int64_t first = options_.batch * (peers_ != nullptr ? peers_->rank() : 0);
  for (; first < data.size(); first += stride) {
    if (options_.cancelled != nullptr && *options_.cancelled) break;
    const IntSpan samples = IntSpan(order).subspan(first, options_.batch);
    parts_.clear();
    CutSlices({0, std::ssize(samples)}, parts_);
    const IntSpan next =
        IntSpan(order).subspan(std::min(first + stride, data.size()), parts_[0].count);
    *leaves_[pass_.inputs.keys.step].mutable_data<uint64_t>() =
        RandomBits(RandomKey(options_.seed, "validation"), first);
    if (evaluate_total_) FindTotals(*evaluate_total_, totalled_feeder, samples, /*trains=*/false);
    double loss = 0;
    bool counts = false;
    for (const Part& part : parts_) {
      FeedPart(feeder, samples, part, After(part, samples, next));
      const absl::Span<const Tensor> results = evaluate_->Run();
      loss += slice_size() > 0 ? results[0].DoubleAt(0) : SumOfLosses(results);
      counts |= results.end()[pass_.classifier ? -3 : -1].DoubleAt(0) != 0;
      if (!pass_.classifier) continue;
      pass_.classifier->Count(results.end()[-2], results.back(), part.count,
                              std::max(slice_size(), part.count), tally);
    }
    if (!counts) continue;
    weighted += loss * static_cast<double>(samples.size());
    weight += static_cast<double>(samples.size());
  }
  if (AnyPeer(first < data.size())) return std::nullopt;
  Tensor sums = Tensor::FromDoubles(
      {kFloat64, {4}},
      {weighted, weight, static_cast<double>(tally.right), static_cast<double>(tally.all)});
  if (peers_ != nullptr) OrRefuse(peers_->Sum(sums));
  Evaluation evaluation{sums.DoubleAt(0) / sums.DoubleAt(1)};
  if (sums.DoubleAt(3) > 0) evaluation.accuracy = sums.DoubleAt(2) / sums.DoubleAt(3);
  return evaluation;
}

TrainerState Trainer::State() const {
  TrainerState state;
  for (const ValueId weight : pass_.weights)
    state.weights[graph_->NameOf(weight)] = leaves_[weight];
  for (const Update& update : pass_.statistics) {
    state.weights[graph_->NameOf(update.variable)] = leaves_[update.variable];
  }
  for (const auto& [name, parameter, variable] : optimizer_.states) {
    state.optimizer[name][parameter] = leaves_[variable];
  }
  return state;
}

void Trainer::Restore(const TrainerState& state) {
  for (const auto& [name, tensor] : state.weights) leaves_[graph_->Find(name)] = tensor.Clone();
  for (const auto& [name, parameter, variable] : optimizer_.states) {
    leaves_[variable] = state.optimizer.at(name).at(parameter).Clone();
  }
}

int64_t Trainer::weight_count() const {
  int64_t count = 0;
  for (const ValueId weight : pass_.weights) count += leaves_[weight].size();
  return count;
}

}  // namespace flatgrad::runtime

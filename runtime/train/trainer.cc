#include "flatgrad/runtime/train/trainer.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "flatgrad/graph/joined.h"
#include "flatgrad/graph/random.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/choose_values.h"
#include "flatgrad/runtime/recognise/recognise.h"
#include "flatgrad/runtime/train/non_finite.h"
#include "flatgrad/runtime/value_names.h"
#include "flatgrad/runtime/walk.h"

namespace flatgrad::runtime {
namespace {

bool IsFiniteScalar(const Tensor& scalar) { return std::isfinite(scalar.DoubleAt(0)); }

}  // namespace

Trainer::Trainer(const Graph& model, const StoredTraining& setup, const TrainOptions& options,
                 const Dataset& data, Warnings* warnings)
    : options_(options),
      peers_(options.peers != nullptr && options.peers->size() > 1 ? options.peers : nullptr),
      earlier_steps_(setup.steps),
      pass_(PrepareForwardPass(model, options, data, warnings)),
      graph_(std::make_shared<Graph>(pass_.training)) {
  const std::vector<Seed> seeds = AppendSeeds();
  Recognise(*graph_, pass_.losses, pass_.weights);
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
    start(update_, Joined(pass_.losses, checks), Joined(optimizer_.updates, pass_.statistics));
    return;
  }
  const std::vector<ValueId> ends = {pass_.parts->total, pass_.parts->count};
  start(update_, checks, optimizer_.updates);
  if (!sums.empty()) start(accumulate_, ends, Joined(sums, pass_.statistics));
  if (exchange_) start(offer_, Joined(ends, exchange_->offers()), pass_.statistics);
}

std::vector<Seed> Trainer::AppendSeeds() {
  if (!pass_.parts) return SeedsFor(pass_.losses);
  // A slice is a batch of its own to a model of that size, on any number of peers.
  if (peers_ == nullptr || pass_.batch_norms.empty() || slice_size() > 0)
    return {{pass_.parts->total}};
  present_ = AppendInput(*graph_, "loss/present");
  moments_ = std::make_unique<PeerMoments>(*peers_, *graph_, pass_.batch_norms, present_);
  return {{graph_->Append("multiply", {pass_.parts->total, present_}, "loss/counted")}};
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
    exchange_ =
        std::make_unique<GradientExchange>(*peers_, graph, sources, sums_, types, pass_.samples);
  }
  scale_ = AppendInput(graph, "loss/scale");
  std::vector<ValueId> joined;
  for (const ValueId total : exchange_ ? totals_ : sums_) {
    const std::string name = graph.NameOf(total);
    const ValueId scale = graph.Append("cast_like", {scale_, total}, name + ".scale");
    joined.push_back(graph.Append("multiply", {total, scale}, name + ".scaled"));
  }
  return joined;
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
  for (const ValueId input : {optimizer_.rate, pass_.samples, scale_, present_}) {
    if (input != kNoValue) leaves_[input] = Tensor::Zeros({kFloat64, {}});
  }
  for (const ValueId input : {optimizer_.step, pass_.keys.step, pass_.keys.part}) {
    leaves_[input] = Tensor::Zeros({kInt64, {}});
  }
  leaves_[pass_.keys.placed] = Tensor::Zeros({kInt64, {3}});
  if (slice_size() > 0) leaves_[pass_.mask] = Tensor::Zeros({kFloat32, {slice_size(), 1}});
  for (size_t index = 0; index < totals_.size(); ++index) {
    leaves_[totals_[index]] = exchange_->total(index);
  }
  int64_t tallied = 2;
  for (const Update& update : pass_.statistics) tallied += leaves_[update.variable].size();
  tally_ = Tensor::Zeros({kFloat64, {tallied}});
  vote_ = Tensor::Zeros({kFloat64, {}});
}

double Trainer::Step(int64_t step, double rate, IntSpan samples, IntSpan next) {
  leaves_[optimizer_.rate].Set(0, rate);
  *leaves_[optimizer_.step].mutable_data<int64_t>() = earlier_steps_ + step;
  *leaves_[pass_.keys.step].mutable_data<uint64_t>() =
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
    const int64_t begin = batch * rank / ranks;
    const int64_t count = batch * (rank + 1) / ranks - begin;
    CutSlices({first + begin, count}, parts);
    if (count == 0 && moments_) parts.push_back({first, 1, /*present=*/false});
  }
}

// Padding repeats real samples, so that it is finite wherever they are.
IntSpan Trainer::Padded(IntSpan samples, std::vector<int64_t>& rows) const {
  if (slice_size() == 0 || samples.empty()) return samples;
  rows.resize(slice_size());
  for (size_t row = 0; row < rows.size(); ++row) rows[row] = samples[row % samples.size()];
  return rows;
}

void Trainer::FeedPart(BatchFeeder& feeder, IntSpan samples, Part part, IntSpan next) {
  const IntSpan rows = Padded(samples.subspan(part.first, part.count), rows_);
  feeder.Feed(rows, Padded(next, next_rows_));
  leaves_[pass_.samples].Set(0, static_cast<double>(part.count));
  for (int64_t row = 0; row < slice_size(); ++row) {
    leaves_[pass_.mask].mutable_data<float>()[row] = row < part.count ? 1 : 0;
  }
  const uint64_t key = *leaves_[pass_.keys.step].data<uint64_t>();
  auto* placed = leaves_[pass_.keys.placed].mutable_data<uint64_t>();
  placed[0] = key;
  placed[1] = part.first;
  placed[2] = rows.size();
  *leaves_[pass_.keys.part].mutable_data<uint64_t>() = RandomBits(key, part.first);
}

double Trainer::RunWhole(IntSpan samples, IntSpan next) {
  FeedPart(*feeder_, samples, {0, std::ssize(samples)}, next);
  const absl::Span<const Tensor> results = update_->Run();
  checks_ = results.subspan(pass_.losses.size());
  return SumOfLosses(results);
}

double Trainer::RunParts(IntSpan samples, IntSpan next) {
  const int rank = peers_ != nullptr ? peers_->rank() : 0;
  CutShare(std::ssize(samples), rank, parts_);
  CutShare(std::ssize(next), rank, next_parts_);
  next = next_parts_.empty() ? IntSpan() : next.subspan(next_parts_[0].first, next_parts_[0].count);
  for (const ValueId sum : sums_) std::memset(leaves_[sum].mutable_data(), 0, leaves_[sum].bytes());
  double total = 0;
  double count = 0;
  double share = 0;
  for (const Part& part : parts_) {
    const bool is_last = &part == &parts_.back();
    FeedPart(*feeder_, samples, part,
             is_last ? next : samples.subspan((&part)[1].first, (&part)[1].count));
    const bool offers = exchange_ && is_last;
    Stepper& stepper = offers ? *offer_ : *accumulate_;
    StartPeers(stepper, part, offers);
    const absl::Span<const Tensor> results = stepper.Run();
    if (part.present) {
      total += results[0].DoubleAt(0);
      count += results[1].DoubleAt(0);
      share += static_cast<double>(part.count) / static_cast<double>(samples.size());
    }
    stepper.Commit();
  }
  if (exchange_) {
    if (parts_.empty()) exchange_->OfferZeros();
    exchange_->Finish();
    SumOverPeers(total, count, share);
  }
  const double scale = pass_.parts->summed ? 1 : 1 / count;
  leaves_[scale_].Set(0, scale);
  checks_ = update_->Run();
  return total * scale;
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
void Trainer::SumOverPeers(double& total, double& count, double share) {
  double* next = tally_.mutable_data<double>();
  *next++ = total;
  *next++ = count;
  for (const Update& update : pass_.statistics) {
    const Tensor& statistic = leaves_[update.variable];
    for (int64_t i = 0; i < statistic.size(); ++i) *next++ = share * statistic.DoubleAt(i);
  }
  OrRefuse(peers_->Sum(tally_));
  next = tally_.mutable_data<double>();
  total = *next++;
  count = *next++;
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
  for (int rank = 0; rank < (peers_ != nullptr ? peers_->size() : 1); ++rank) {
    CutShare(std::ssize(samples), rank, parts_);
    parts = Joined(std::move(parts), parts_);
  }
  Graph replay;
  NamedTensors batch;
  std::optional<NonFinite> found;
  for (auto part = parts.begin(); part != parts.end() && !found; ++part) {
    FeedPart(*feeder_, samples, *part, {});
    replay = ReplayGraph(pass_, leaves_);
    batch = feeder_->data().Take(Padded(samples.subspan(part->first, part->count), rows_));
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

std::optional<Evaluation> Trainer::Evaluate(const Dataset& data) {
  if (!evaluate_) {
    std::vector<ValueId> results = pass_.losses;
    if (slice_size() > 0) results = {pass_.parts->total, pass_.parts->count};
    if (pass_.classifier)
      results.insert(results.end(), {pass_.classifier->scores, pass_.classifier->labels});
    std::vector<ValueId> variables = variables_;
    std::erase_if(variables, [&](ValueId value) { return value >= pass_.inference.value_count(); });
    const auto graph = std::make_shared<Graph>(pass_.inference);
    Recognise(*graph, results, pass_.weights);
    evaluate_.emplace(graph, results, std::vector<Update>(), variables, leaves_, options_);
  }
  BatchFeeder feeder(pass_.inference, data, leaves_);
  std::vector<int64_t> order(data.size());
  std::iota(order.begin(), order.end(), 0);
  // Peers take whole batches in turn.
  const int64_t stride = options_.batch * (peers_ != nullptr ? peers_->size() : 1);
  double weighted = 0;
  Tally tally;
  int64_t first = options_.batch * (peers_ != nullptr ? peers_->rank() : 0);
  for (; first < data.size(); first += stride) {
    if (options_.cancelled != nullptr && *options_.cancelled) break;
    const int64_t batch = std::min(options_.batch, data.size() - first);
    parts_.clear();
    CutSlices({first, batch}, parts_);
    double total = 0;
    double count = 0;
    for (const Part& part : parts_) {
      const int64_t ahead =
          &part == &parts_.back() ? std::min(first + stride, data.size()) : part.first + part.count;
      FeedPart(feeder, order, part, IntSpan(order).subspan(ahead, parts_[0].count));
      const absl::Span<const Tensor> results = evaluate_->Run();
      total += slice_size() > 0 ? results[0].DoubleAt(0) : SumOfLosses(results);
      count += slice_size() > 0 ? results[1].DoubleAt(0) : 1;
      if (!pass_.classifier) continue;
      pass_.classifier->Count(results.end()[-2], results.back(), part.count,
                              std::max(slice_size(), part.count), tally);
    }
    weighted +=
        total / (slice_size() > 0 && pass_.parts->summed ? 1 : count) * static_cast<double>(batch);
  }
  if (AnyPeer(first < data.size())) return std::nullopt;
  Tensor sums = Tensor::FromDoubles({kFloat64, {3}}, {weighted, static_cast<double>(tally.right),
                                                      static_cast<double>(tally.all)});
  if (peers_ != nullptr) OrRefuse(peers_->Sum(sums));
  Evaluation evaluation{sums.DoubleAt(0) / static_cast<double>(data.size())};
  if (sums.DoubleAt(2) > 0) evaluation.accuracy = sums.DoubleAt(1) / sums.DoubleAt(2);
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

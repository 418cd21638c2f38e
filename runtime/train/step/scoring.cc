// Runs a trainer's model in inference mode: Trainer::Evaluate and Trainer::Score, of trainer.h.
#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "base/random.h"
#include "runtime/train/step/trainer.h"
#include "runtime/transform/recognise/recognise.h"

namespace flatgrad::runtime {

void Trainer::StartEvaluation() {
  std::vector<ValueId> results =
      slice_size() > 0 ? Joined(std::vector{pass_.parts->loss}, pass_.parts->terms) : pass_.losses;
  for (const LossTerm& term : pass_.terms) results = Joined(results, term.Operands());
  results.push_back(pass_.count);
  std::vector<ValueId> variables = variables_;
  std::erase_if(variables, [&](ValueId value) { return value >= pass_.inference.value_count(); });
  const auto graph = std::make_shared<Graph>(pass_.inference);
  Recognise(*graph, results, pass_.weights);
  evaluate_.emplace(graph, results, std::vector<Update>(), variables, leaves_, options_);
  if (slice_size() == 0 || !total_) return;
  evaluate_total_.emplace(graph, std::vector{pass_.parts->own_totals}, std::vector<Update>(),
                          variables, leaves_, options_);
}

Evaluation ScoreSums::Mean() const {
  Evaluation evaluation{loss / weight};
  for (const auto& [term, own_loss, metric] : terms) {
    if (terms.size() > 1) evaluation.metrics[term->name + ".validation"] += own_loss / weight;
    if (term->gives_perplexity) {
      evaluation.metrics[terms.size() > 1 ? term->name + ".perplexity" : "perplexity"] =
          std::exp((terms.size() > 1 ? own_loss : loss) / weight);
    }
    if (metric.count == 0) continue;
    if (terms.size() == 1) {
      evaluation.accuracy = metric.total / metric.count;
    } else {
      evaluation.metrics[term->name + (term->classifier ? ".accuracy" : ".error")] =
          metric.total / metric.count;
    }
  }
  return evaluation;
}

void Trainer::AddBatch(double loss, int64_t samples, double count, ScoreSums& scores) const {
  if (count == 0) return;
  const bool by_tokens = pass_.terms.size() == 1 && pass_.terms[0].predicts_tokens;
  const double weight = by_tokens ? count : static_cast<double>(samples);
  scores.loss += weight * loss;
  scores.weight += weight;
  for (size_t index = 0; index < terms_.size(); ++index)
    scores.terms[index].loss += weight * terms_[index];
}

void Trainer::StartScoring(int64_t first, ScoreSums& scores) {
  std::ranges::fill(terms_, 0);
  scores.terms.resize(terms_.size());
  for (size_t index = 0; index < terms_.size(); ++index)
    scores.terms[index].term = &pass_.terms[index];
  if (!evaluate_) StartEvaluation();
  first_ = 0;
  *leaves_[pass_.inputs.keys.step].mutable_data<uint64_t>() =
      RandomBits(RandomKey(options_.seed, "validation"), first);
}

// Runs the part that is fed, and adds to `loss` and to the predictions. Gives ForwardPass::count.
double Trainer::ScorePart(int64_t samples, double& loss, ScoreSums& scores) {
  const absl::Span<const Tensor> results = evaluate_->Run();
  loss += slice_size() > 0 ? LossOfPart(results) : SumOfLosses(results);
  size_t next = slice_size() > 0 ? 1 + pass_.parts->terms.size() : pass_.losses.size();
  for (auto& [term, own_loss, metric] : scores.terms) {
    const size_t count = term->Operands().size();
    term->Measure(results.subspan(next, count), samples, std::max(slice_size(), samples), metric);
    next += count;
  }
  return results.back().DoubleAt(0);
}

// One batch, in as many slices as the model needs.
void Trainer::ScoreSamples(BatchFeeder& feeder, BatchFeeder& totalled_feeder, IntSpan samples,
                           IntSpan next, ScoreSums& scores) {
  cutter_.CutBatch(std::ssize(samples), parts_);
  if (evaluate_total_) FindTotals(*evaluate_total_, totalled_feeder, samples, /*trains=*/false);
  double loss = 0;
  double count = 0;
  for (const BatchPart& part : parts_) {
    FeedPart(feeder, samples, part, After(part, samples, next.subspan(0, parts_[0].count)));
    count += ScorePart(part.count, loss, scores);
  }
  AddBatch(loss, std::ssize(samples), count, scores);
}

void Trainer::Score(const Batch& batch, int64_t first, ScoreSums& scores) {
  StartScoring(first, scores);
  if (pass_.parts) {
    Use(feeder_->data().With(batch.arrays));
    return ScoreSamples(*feeder_, totalled_feeder_ ? *totalled_feeder_ : *feeder_,
                        Iota(feeder_->data().size()), {}, scores);
  }
  Feed(batch);
  double loss = 0;
  const double count = ScorePart(batch.samples, loss, scores);
  AddBatch(loss, batch.samples, count, scores);
}

std::optional<Evaluation> Trainer::Evaluate(const Dataset& data) {
  ScoreSums own;
  StartScoring(0, own);
  BatchFeeder feeder(pass_.inference, data, leaves_, options_.backend->device());
  BatchFeeder totalled_feeder(
      pass_.inference, evaluate_total_ ? data.For(pass_.inference, pass_.parts->own_totals) : data,
      leaves_, options_.backend->device());
  Ints order = Iota(data.size());
  data.SortByLength(absl::MakeSpan(order));
  // Peers take whole batches in turn.
  const int64_t stride = options_.batch * peers_.size();
  int64_t first = options_.batch * peers_.rank();
  for (; first < data.size(); first += stride) {
    if (options_.cancelled != nullptr && *options_.cancelled) break;
    StartScoring(first, own);
    ScoreSamples(feeder, totalled_feeder, IntSpan(order).subspan(first, options_.batch),
                 IntSpan(order).subspan(std::min(first + stride, data.size())), own);
  }
  if (AnyPeer(first < data.size())) return std::nullopt;
  std::vector<double*> numbers = {&own.loss, &own.weight};
  for (auto& [term, loss, metric] : own.terms)
    numbers.insert(numbers.end(), {&loss, &metric.total, &metric.count});
  Tensor sums = Tensor::Zeros({kFloat64, {std::ssize(numbers)}});
  for (int64_t at = 0; at < sums.size(); ++at) sums.Set(at, *numbers[at]);
  OrRefuse(peers_.Sum(sums));
  for (int64_t at = 0; at < sums.size(); ++at) *numbers[at] = sums.DoubleAt(at);
  return own.Mean();
}

}  // namespace flatgrad::runtime

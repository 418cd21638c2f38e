// The recurrence and attention kernels, against plain loops in double and their finite differences.
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/recurrence.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/targets.h"

namespace flatgrad::kernels {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr float kUnwritten = std::numeric_limits<float>::quiet_NaN();
constexpr double kHidden = -std::numeric_limits<double>::infinity();
constexpr double kTolerance = 2e-5;  // For values of order 1 after a few hundred roundings.

Floats Random(std::mt19937& random, int64_t count, float bound = 1) {
  Floats values(count);
  for (float& value : values) value = bound * (static_cast<float>(random() % 2001) / 1000 - 1);
  return values;
}

void WithWorkers(int threads, int64_t scratch_bytes, absl::FunctionRef<void(const Workers&)> body) {
  const auto scratch = AllocateAligned(threads * scratch_bytes);
  std::fill_n(scratch.get(), threads * scratch_bytes, std::byte{0xFF});  // NaN.
  const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, threads);
  tbb::task_arena(threads).execute([&] { body(Workers(threads, scratch.get(), scratch_bytes)); });
}

// The slope of `loss` in one element, by a central difference.
double Slope(float& element, absl::FunctionRef<double()> loss) {
  const float middle = element;
  const float high = element = middle + 0x1p-13F;
  const double above = loss();
  const float low = element = middle - 0x1p-13F;
  const double below = loss();
  element = middle;
  return (above - below) / (static_cast<double>(high) - low);
}

// Values that some elements of a kernel's results must have.
class Expectations {
 public:
  void Add(size_t result, int64_t index, double value) {
    entries_.push_back({result, index, value});
  }

  // `run` gives the results on a number of threads.
  void Check(absl::FunctionRef<std::vector<Floats>(int threads)> run) const {
    ForEachTarget([&] {
      const std::vector<Floats> results = run(1);
      for (const auto& [result, index, value] : entries_) {
        ASSERT_NEAR(results[result][index], value, kTolerance * (1 + std::abs(value)))
            << "element " << index << " of result " << result;
      }
    });
    // An element that was left unwritten equals nothing.
    const std::vector<Floats> alone = run(1);
    for (const int threads : {2, 3, 8}) EXPECT_TRUE(run(threads) == alone) << threads << " threads";
  }

 private:
  struct Entry {
    size_t result;
    int64_t index;
    double value;
  };
  std::vector<Entry> entries_;
};

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

class RecurrenceProblem {
 public:
  explicit RecurrenceProblem(const RecurrenceShape& shape)
      : shape_(shape),
        hidden_(shape.hidden),
        gates_(GateCount(shape.cell)),
        size_(shape.batch * hidden_),
        fed_(Random(random_, shape.steps * size_ * gates_)),
        r_(Random(random_, gates_ * hidden_ * hidden_, 1 / std::sqrt(static_cast<float>(hidden_)))),
        bias_(Random(random_, hidden_)),
        h_(Random(random_, size_)),
        c_(Random(random_, size_)),
        d_states_(Random(random_, shape.steps * size_)),
        d_last_(Random(random_, 2 * size_)),
        active_(std::make_unique<bool[]>(shape.steps * shape.batch)) {
    for (int64_t i = 0; i < shape.steps * shape.batch; ++i) active_[i] = i % 5 != 3;
    if (shape.features == 0) return;
    const int64_t width = gates_ * hidden_;
    x_ = Random(random_, shape.steps * shape.batch * shape.features);
    w_ = Random(random_, width * shape.features, 0.5F);
    input_bias_ = Random(random_, width);
    for (int64_t i = 0; i < std::ssize(fed_); ++i) {
      const float* x = &x_[i / width * shape.features];
      fed_[i] = std::inner_product(x, x + shape.features, &w_[i % width * shape.features],
                                   input_bias_[i % width]);
    }
  }

  void Check() {
    Expectations expected;
    for (int64_t row = 0; row < shape_.batch; ++row) Loss(row, &expected);
    for (int sample = 0; sample < 8; ++sample) {
      const auto slope = [&](size_t result, Floats& values, int64_t width) {
        const int64_t index = sample == 0 ? values.size() - 1 : random_() % values.size();
        expected.Add(result, index,
                     Slope(values[index], [&] { return Loss(index / width % shape_.batch); }));
      };
      slope(1, fed_, gates_ * hidden_);
      slope(2, h_, hidden_);
      if (shape_.cell == Cell::kLstm) slope(3, c_, hidden_);
    }
    expected.Check([&](int threads) { return Run(threads); });
  }

 private:
  double Product(int gate, int64_t unit, const Doubles& h) const {
    const float* weights = &r_[(gate * hidden_ + unit) * hidden_];
    const double* state = h.data();
    double sum = 0;
    for (int64_t k = 0; k < hidden_; ++k) sum += weights[k] * state[k];
    return sum;
  }

  void Step(const float* fed, Doubles& h, Doubles& c) const {
    const Doubles before = h;
    const auto input = [&](int gate, int64_t j) {
      return fed[gate * hidden_ + j] + Product(gate, j, before);
    };
    Doubles reset = h;
    for (int64_t j = 0; shape_.cell == Cell::kGru && j < hidden_; ++j)
      reset[j] *= Logistic(input(1, j));
    for (int64_t j = 0; j < hidden_; ++j) {
      if (gates_ == 1) {
        h[j] = shape_.cell == Cell::kTanh ? std::tanh(input(0, j)) : std::max(input(0, j), 0.0);
      } else if (gates_ == 3) {
        const double recurrent = shape_.cell == Cell::kGru
                                     ? Product(2, j, reset)
                                     : Logistic(input(1, j)) * (Product(2, j, before) + bias_[j]);
        h[j] = std::lerp(std::tanh(fed[2 * hidden_ + j] + recurrent), h[j], Logistic(input(0, j)));
      } else {
        c[j] = Logistic(input(2, j)) * c[j] + Logistic(input(0, j)) * std::tanh(input(3, j));
        h[j] = Logistic(input(1, j)) * std::tanh(c[j]);
      }
    }
  }

  // One row's results, weighted by their upstream gradients.
  double Loss(int64_t row, Expectations* states = nullptr) const {
    const int64_t first = row * hidden_;
    Doubles h(&h_[first], &h_[first] + hidden_);
    Doubles c(&c_[first], &c_[first] + hidden_);
    double loss = 0;
    for (int64_t step = 0; step < shape_.steps; ++step) {
      const int64_t time = shape_.reverse ? shape_.steps - 1 - step : step;
      const int64_t index = time * size_ + first;
      if (active_[time * shape_.batch + row]) Step(&fed_[index * gates_], h, c);
      for (int64_t j = 0; j < hidden_; ++j) {
        loss += h[j] * d_states_[index + j];
        if (states != nullptr) states->Add(0, index + j + (shape_.reverse ? 0 : size_), h[j]);
      }
    }
    for (int64_t j = 0; j < hidden_; ++j)
      loss += h[j] * d_last_[first + j] + c[j] * d_last_[size_ + first + j];
    return loss;
  }

  // The states, and the gradients of fed, h and c.
  std::vector<Floats> Run(int threads) const {
    const Recurrence recurrence(shape_);
    const auto scratch = AllocateAligned(recurrence.needs().scratch_bytes);
    Floats packed(gates_ * FindGemmBlocks<float>().PackedElements(hidden_, hidden_));
    Floats packed_w(gates_ * FindGemmBlocks<float>().PackedElements(shape_.features, hidden_));
    Floats states((shape_.steps + 1) * size_, kUnwritten);
    Floats cells = states;
    Floats unsaved_states = states;
    Floats saved(shape_.steps * size_ * shape_.saved(), kUnwritten);
    Floats d_fed(fed_.size(), kUnwritten);
    Floats d_recurrent = d_fed;
    Floats dh(size_, kUnwritten);
    Floats dc = dh;
    WithWorkers(threads, recurrence.needs().thread_scratch_bytes, [&](const Workers& workers) {
      PackGates({r_.data(), {1, hidden_}}, hidden_ * hidden_, gates_, hidden_, hidden_,
                packed.data(), workers);
      RecurrenceForward forward = {fed_.data(), packed.data(), bias_.data(),         h_.data(),
                                   c_.data(),   active_.get(), unsaved_states.data()};
      if (const int64_t features = shape_.features; features > 0) {
        PackGates({w_.data(), {1, features}}, hidden_ * features, gates_, features, hidden_,
                  packed_w.data(), workers);
        forward.fed = x_.data();
        forward.input_weights = packed_w.data();
        forward.input_bias = input_bias_.data();
      }
      recurrence.Forward(forward, scratch.get(), workers);
      forward.states = states.data();
      forward.cells = cells.data();
      forward.saved = saved.data();
      recurrence.Forward(forward, scratch.get(), workers);
      PackGates({r_.data(), {hidden_, 1}}, hidden_ * hidden_, gates_, hidden_, hidden_,
                packed.data(), workers);
      recurrence.Backward({packed.data(), states.data(), cells.data(), saved.data(), active_.get(),
                           d_states_.data(), d_last_.data(), d_last_.data() + size_, d_fed.data(),
                           d_recurrent.data(), dh.data(), dc.data()},
                          scratch.get(), workers);
    });
    EXPECT_TRUE(unsaved_states == states);
    return {states, d_fed, dh, dc};
  }

  std::mt19937 random_{3};
  RecurrenceShape shape_;
  int64_t hidden_, gates_, size_;
  Floats fed_, r_, bias_, h_, c_, d_states_, d_last_;
  Floats x_, w_, input_bias_;  // For a shape with features.
  std::unique_ptr<bool[]> active_;
};

TEST(Recurrence, MatchesPlainLoopsWhetherThreadsShareRowsOrUnits) {
  for (const Cell cell :
       {Cell::kTanh, Cell::kRelu, Cell::kGru, Cell::kGruResetAfter, Cell::kLstm}) {
    for (const RecurrenceShape& shape : {RecurrenceShape{cell, 5, 3, 5, true},
                                         {cell, 3, 53, 43, false},
                                         {cell, 2, 9, 165, true},
                                         {cell, 3, 50, 19, false, 5},
                                         {cell, 3, 1, 300, true, 7}}) {
      SCOPED_TRACE(absl::StrCat("cell ", cell, ", hidden ", shape.hidden));
      RecurrenceProblem(shape).Check();
    }
  }
  RecurrenceProblem({Cell::kTanh, 2, 1, 530, false}).Check();
}

enum class MaskKind : uint8_t { kNone, kAdditive, kBool };

// Two heads, interleaved as [position, head, depth], that share transposed keys.
class AttentionProblem {
 public:
  AttentionProblem(int64_t queries, int64_t keys, int64_t depth, int64_t value_depth, MaskKind mask,
                   bool causal)
      : q_(Random(random_, queries * kHeads * depth, 2)),
        k_(Random(random_, keys * depth, 2)),
        v_(Random(random_, keys * kHeads * value_depth)),
        upstream_(Random(random_, queries * kHeads * value_depth)),
        mask_(Random(random_, queries * keys, 3)),
        seen_(queries * keys),
        kind_(mask) {
    const HeadSteps narrow = {{depth}, {kHeads * depth, 1}};
    const HeadSteps wide = {{value_depth}, {kHeads * value_depth, 1}};
    const HeadSteps shared_keys = {{0}, causal ? Steps{depth, 1} : Steps{1, keys}};
    const HeadSteps pairs = {{0}, {keys, 1}};
    shape_ = {{kHeads},     queries, keys,  depth,  value_depth, 0.3F, causal,
              std::nullopt, true,    false, narrow, shared_keys, wide, pairs,
              pairs,        wide,    wide,  narrow, narrow,      wide};
    for (int64_t i = 0; i < queries * keys; ++i) {
      // Query 1 sees nothing, and query 2 only the last key.
      const bool seen = i / keys == 2 ? i % keys == keys - 1 : i / keys != 1 && random_() % 4 != 0;
      seen_[i] = seen ? 1 : 0;
      if (!seen) mask_[i] = static_cast<float>(kHidden);
    }
  }

  void Check() {
    Expectations expected;
    const int64_t queries = shape_.queries;
    for (int64_t row = 0; row < queries * kHeads; ++row) Loss(row, &expected);
    for (int sample = 0; sample < 8; ++sample) {
      const int64_t index = sample == 0 ? q_.size() - 1 : random_() % q_.size();
      expected.Add(1, index, Slope(q_[index], [&] { return Loss(index / shape_.depth); }));
      const int64_t pair = random_() % mask_.size();
      if (kind_ != MaskKind::kAdditive || seen_[pair] == 0) continue;
      expected.Add(4, pair, Slope(mask_[pair], [&] { return Loss(pair / shape_.keys * kHeads); }));
    }
    for (const int64_t key : {shape_.keys / 8, shape_.keys - 1}) {
      const int64_t head = key % kHeads;
      const auto loss = [&] {
        double sum = 0;
        for (int64_t query = 0; query < queries; ++query) sum += Loss(query * kHeads + head);
        return sum;
      };
      expected.Add(2, (key * kHeads + head) * shape_.depth,
                   Slope(k_[key * shape_.k.matrix.row], loss));
      const int64_t index = (key * kHeads + head + 1) * shape_.value_depth - 1;
      expected.Add(3, index, Slope(v_[index], loss));
    }
    expected.Check([&](int threads) { return Run(threads); });
  }

 private:
  static constexpr int64_t kHeads = 2;

  double Weight(int64_t row, int64_t key) const {
    const int64_t pair = row / kHeads * shape_.keys + key;
    if (shape_.causal && key > row / kHeads) return 0;
    if (kind_ != MaskKind::kNone && seen_[pair] == 0) return 0;
    const float* q = &q_[row * shape_.depth];
    const float* k = &k_[key * shape_.k.matrix.row];
    double score = 0;
    for (int64_t i = 0; i < shape_.depth; ++i)
      score += double{q[i]} * k[i * shape_.k.matrix.column];
    return std::exp(score * shape_.scale + (kind_ == MaskKind::kAdditive ? mask_[pair] : 0));
  }

  // One query's result in one head, weighted by its upstream gradient.
  double Loss(int64_t row, Expectations* results = nullptr) const {
    const int64_t width = shape_.value_depth;
    Doubles sums(width);
    double total = 0;
    for (int64_t key = 0; key < shape_.keys; ++key) {
      const double weight = Weight(row, key);
      const float* v = &v_[(key * kHeads + row % kHeads) * width];
      total += weight;
      for (int64_t i = 0; weight > 0 && i < width; ++i) sums[i] += weight * v[i];
    }
    double loss = 0;
    for (int64_t i = 0; i < width; ++i) {
      const double y = total > 0 ? sums[i] / total : 0;
      loss += y * upstream_[row * width + i];
      if (results != nullptr) results->Add(0, row * width + i, y);
    }
    return loss;
  }

  // y, and the gradients of q, k, v and the mask.
  std::vector<Floats> Run(int threads) const {
    const Attention attention(shape_);
    Floats y(upstream_.size(), kUnwritten);
    Floats dq(q_.size(), kUnwritten);
    Floats dk(kHeads * k_.size(), kUnwritten);
    Floats dv(v_.size(), kUnwritten);
    Floats d_mask(kHeads * mask_.size(), kUnwritten);
    std::vector<SoftmaxRow> softmax(kHeads * shape_.queries);
    const AttentionOperands operands = {q_.data(), k_.data(), v_.data(),
                                        kind_ == MaskKind::kAdditive ? mask_.data() : nullptr,
                                        kind_ == MaskKind::kBool ? seen_.data() : nullptr};
    WithWorkers(threads, attention.ForwardNeeds().thread_scratch_bytes,
                [&](const Workers& workers) {
                  attention.Forward(operands, y.data(), softmax.data(), nullptr, workers);
                });
    WithWorkers(
        threads, attention.BackwardNeeds().thread_scratch_bytes, [&](const Workers& workers) {
          attention.Backward(operands, y.data(), softmax.data(), upstream_.data(),
                             {dq.data(), dk.data(), dv.data(), d_mask.data()}, nullptr, workers);
        });
    return {y, dq, dk, dv, d_mask};
  }

  std::mt19937 random_{5};
  Floats q_, k_, v_, upstream_, mask_;
  std::vector<uint8_t> seen_;
  MaskKind kind_;
  AttentionShape shape_;
};

TEST(Attention, MatchesPlainLoopsWithEveryMask) {
  for (const MaskKind mask : {MaskKind::kNone, MaskKind::kAdditive, MaskKind::kBool}) {
    for (const bool causal : {false, true}) {
      SCOPED_TRACE(absl::StrCat("mask ", mask, ", causal ", causal));
      AttentionProblem(3, 301, 19, 17, mask, causal).Check();
      AttentionProblem(35, 21, 33, 70, mask, causal).Check();
      AttentionProblem(causal ? 290 : 135, 270, 3, 2, mask, causal).Check();
    }
  }
  AttentionProblem(130, 530, 2, 1, MaskKind::kAdditive, true).Check();
}

TEST(Attention, SpreadsEvenlyWhenTheLowestFloatMasksEveryKey) {
  const HeadSteps one_head = {{0}, {1, 1}};
  const Attention attention({.heads = {1},
                             .queries = 1,
                             .keys = 4,
                             .depth = 1,
                             .value_depth = 1,
                             .scale = 1,
                             .q = one_head,
                             .k = one_head,
                             .v = one_head,
                             .bias = {{0}, {0, 0}},
                             .y = one_head,
                             .upstream = one_head,
                             .dq = one_head,
                             .dk = one_head,
                             .dv = one_head});
  const Floats values = {1, 2, 3, 6};
  const float one = 1;
  const float mask = std::numeric_limits<float>::lowest();
  const AttentionOperands operands = {&one, values.data(), values.data(), &mask};
  float y = 0;
  SoftmaxRow softmax = {};
  Floats dv(4);
  const int64_t bytes = std::max(attention.ForwardNeeds().thread_scratch_bytes,
                                 attention.BackwardNeeds().thread_scratch_bytes);
  WithWorkers(1, bytes, [&](const Workers& workers) {
    attention.Forward(operands, &y, &softmax, nullptr, workers);
    attention.Backward(operands, &y, &softmax, &one, {.dv = dv.data()}, nullptr, workers);
  });
  EXPECT_EQ(y, 3);
  EXPECT_EQ(dv, Floats(4, 0.25F));
}

}  // namespace
}  // namespace flatgrad::kernels

#include "backends/cpu/kernels/recurrence.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/recurrence_cells.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kMaxRows = 48;    // Stepped together; bounds the scratch for their sums.
constexpr int64_t kMaxDepth = 512;  // Of one pass over a panel.
constexpr int64_t kCachedWeights = 192 << 10;  // So many floats stay in the L2 cache.
// These three are times, as the multiply-adds that would take as long.
constexpr int64_t kForkWork = 1'000'000;  // Less is not worth a second thread.
constexpr int64_t kMeetingWork = 60'000;  // For threads to meet between stages.
constexpr int64_t kMoveWork = 250;        // For one unit's state to move between cores then.
// Multiplying the input step by step is as fast as all at once if each step has so many rows and
// units, and its weights stay in the L3 cache. It matters from so many floats of the whole product.
constexpr int64_t kFewestFedRows = 12;
constexpr int64_t kFewestFedUnits = 64;
constexpr int64_t kMostFedWeights = 1 << 20;
constexpr int64_t kFewestFedElements = 1 << 19;
constexpr int64_t kRowPadding = 16;  // Keeps rows of sums out of each other's cache sets.

// Some rows of the batch, and some of their units.
struct Patch {
  int64_t row;
  int64_t rows;
  int64_t unit;
  int64_t units;
};

// c [rows, units] = a [rows, depth] x a patch's columns of one gate's packed weights.
struct Product {
  const float* a;
  int64_t a_step;
  int64_t depth;
  const float* weights;  // Of the first gate.
  int gate;
  float* c;
  int64_t c_step;
  bool accumulate;
};
using Products = absl::InlinedVector<Product, 8>;

void CopyOrZero(const float* from, float* to, int64_t count) {
  if (from == nullptr) {
    std::fill_n(to, count, 0.0F);
  } else if (from != to) {
    std::copy_n(from, count, to);
  }
}

// Of the shared scratch. Threads rewrite their rows at every step, so no two share a cache line.
int64_t ScratchRowStep(const RecurrenceShape& shape) {
  return (2 + shape.saved()) * RoundUp(shape.hidden, kRowPadding);
}

// What the two passes share. A pass is a sequence of stages, each of which may read all the units
// that earlier ones wrote in its rows.
class Stepper {
 public:
  Stepper(const RecurrenceShape& shape, const GemmBlocks<float>& blocks, float* scratch)
      : shape_(shape), blocks_(blocks), scratch_(scratch), scratch_step_(ScratchRowStep(shape)) {}

  // Rows never meet, so threads that share them out need no synchronisation. Only if there are too
  // few do they share out the units, and wait for each other after every stage. Neither changes a
  // sum.
  template <typename Stage>
  void RunStages(int64_t stages, const Workers& workers, Stage stage) const {
    const int64_t batch = shape_.batch;
    const int64_t hidden = shape_.hidden;
    const int64_t threads = workers.threads();
    // Reading the weights takes as long as multiplying a row by them, or two from the L3 cache.
    const auto work = [](int64_t rows, int64_t weights) {
      return (rows + (weights <= kCachedWeights ? 1 : 2)) * weights;
    };
    const int64_t weights = GateCount(shape_.cell) * hidden * (hidden + shape_.features);
    const int64_t step_work = work(batch, weights);
    const int64_t most_parts = std::min(threads, DivideRoundingUp(hidden, blocks_.panel_columns));
    const Cut cut = {hidden, blocks_.panel_columns,
                     std::clamp<int64_t>(step_work / (2 * kMeetingWork), 1, most_parts)};
    int64_t widest = 0;
    for (int64_t part = 0; part < cut.parts; ++part)
      widest = std::max(widest, cut.Part(part).size());
    if (work(batch, weights / hidden * widest) + kMeetingWork + kMoveWork * batch * hidden <
        work(DivideRoundingUp(batch, threads), weights)) {
      for (int64_t index = 0; index < stages; ++index) {
        workers.For(cut.parts, [&](int64_t part, std::byte* scratch) {
          const Interval units = cut.Part(part);
          for (int64_t row = 0; row < batch; row += kMaxRows) {
            stage(index, {row, std::min(kMaxRows, batch - row), units.begin, units.size()},
                  scratch);
          }
        });
      }
      return;
    }
    const bool splits = step_work >= DivideRoundingUp(kForkWork, stages);
    const int64_t parts =
        std::min(batch, RoundUp(DivideRoundingUp(batch, kMaxRows), splits ? threads : 1));
    workers.For(parts, [&](int64_t part, std::byte* scratch) {
      const int64_t row = batch * part / parts;
      const Patch patch = {row, batch * (part + 1) / parts - row, 0, hidden};
      for (int64_t index = 0; index < stages; ++index) stage(index, patch, scratch);
    });
  }

 protected:
  // Every other step goes through the weights backwards, and so starts with those still in cache.
  void Multiply(const Products& products, int64_t time, const Patch& patch,
                Errands& errands) const {
    const bool backwards = time % 2 != 0;
    const auto turned = [&](int64_t i, int64_t count) { return backwards ? count - 1 - i : i; };
    // Narrow enough to stay close to the core from one tile of rows to the next.
    const int64_t width = patch.rows <= blocks_.tile_rows ? patch.units : 2 * blocks_.panel_columns;
    const int64_t strips = DivideRoundingUp(patch.units, width);
    for (int64_t i = 0; i < std::ssize(products); ++i) {
      const auto& [a, a_step, depth, weights, gate, c, c_step, accumulate] =
          products[turned(i, std::ssize(products))];
      const Panels<float> packed = blocks_.Packed(
          weights + gate * blocks_.PackedElements(depth, shape_.hidden), depth, shape_.hidden);
      for (int64_t strip = 0; strip < strips; ++strip) {
        const int64_t column = turned(strip, strips) * width;
        for (int64_t k = 0; k < depth; k += kMaxDepth) {
          Panels<float> right = packed.From(k, (patch.unit + column) / blocks_.panel_columns);
          right.errands = &errands;
          blocks_.multiply({a + k, {a_step, 1}}, right, c + column, c_step, patch.rows,
                           std::min(width, patch.units - column), std::min(kMaxDepth, depth - k),
                           accumulate || k > 0);
        }
      }
    }
  }

  // Asks for the patch's rows of an array that may be null, or its units of them if it has only
  // some.
  void Fetch(Errands& errands, const float* array, int64_t first_row, int64_t width,
             const Patch& patch) const {
    if (array == nullptr) return;
    const int64_t hidden = shape_.hidden;
    const float* first = array + first_row * width + patch.unit;
    if (patch.units == hidden) return errands.Add(FootprintOf(first, patch.rows * width, 0), 1);
    errands.Add(FootprintOf(first, patch.units, hidden), patch.rows * width / hidden);
  }

  // A row's scratch has room for two states, and then for what a step saves.
  float* ScratchAt(int64_t row, int piece) const {
    return scratch_ + row * scratch_step_ + piece * RoundUp(shape_.hidden, kRowPadding);
  }

  const Variation* variation() const { return shape_.variation ? &*shape_.variation : nullptr; }
  int phases() const { return shape_.cell == Cell::kGru ? 2 : 1; }
  int64_t TimeOf(int64_t step) const { return shape_.reverse ? shape_.steps - 1 - step : step; }
  // Rows of `states` and `cells`.
  int64_t Before(int64_t time, int64_t row) const {
    return (time + shape_.reverse) * shape_.batch + row;
  }
  int64_t After(int64_t time, int64_t row) const {
    return (time + !shape_.reverse) * shape_.batch + row;
  }

  const RecurrenceShape& shape_;
  const GemmBlocks<float>& blocks_;
  float* scratch_;
  int64_t scratch_step_;
};

class ForwardStepper : public Stepper {
 public:
  // What the caller does not keep lives in `scratch`, and is overwritten at every step.
  ForwardStepper(const RecurrenceShape& shape, const GemmBlocks<float>& blocks,
                 const CellLoops& loops, const RecurrenceForward& buffers, float* scratch)
      : Stepper(shape, blocks, scratch), loops_(loops), buffers_(buffers) {}

  void Run(const Workers& workers) const {
    const int64_t count = shape_.batch * shape_.hidden;
    const int64_t first = Before(TimeOf(0), 0);
    CopyOrZero(buffers_.initial_h, buffers_.states + first * shape_.hidden, count);
    for (int64_t row = 0; shape_.cell == Cell::kLstm && row < shape_.batch; ++row) {
      CopyOrZero(Offset(buffers_.initial_c, row * shape_.hidden), CellAt(first + row, row),
                 shape_.hidden);
    }
    RunStages(shape_.steps * phases(), workers,
              [&](int64_t stage, const Patch& patch, std::byte* scratch) {
                Step(TimeOf(stage / phases()), static_cast<int>(stage % phases()), patch,
                     reinterpret_cast<float*>(scratch));
              });
  }

 private:
  float* CellAt(int64_t kept_row, int64_t row) const {
    return buffers_.cells != nullptr ? buffers_.cells + kept_row * shape_.hidden
                                     : ScratchAt(row, 0);
  }
  float* SavedAt(int64_t time, int64_t row) const {
    const int64_t width = shape_.saved() * shape_.hidden;
    return buffers_.saved != nullptr ? buffers_.saved + (time * shape_.batch + row) * width
                                     : ScratchAt(row, 2);
  }

  void Step(int64_t time, int phase, const Patch& patch, float* sums) const {
    const int64_t hidden = shape_.hidden;
    const int gates = GateCount(shape_.cell);
    const int64_t first_row = time * shape_.batch + patch.row;
    const int64_t sums_step = gates * patch.units + kRowPadding;
    const int64_t features = shape_.features;
    const int64_t fed_step = gates * hidden + (features > 0 ? kRowPadding : 0);
    float* own_fed = sums + patch.rows * sums_step;
    const float* fed = features > 0 ? own_fed : buffers_.fed + first_row * fed_step + patch.unit;
    // The second phase, if any, has the last gate.
    const float* h = phase == 0 ? buffers_.states + Before(time, patch.row) * hidden
                                : SavedAt(time, patch.row) + 3 * hidden;
    const int64_t saved_step = buffers_.saved != nullptr ? 4 * hidden : scratch_step_;
    const int64_t h_step = phase == 0 ? hidden : saved_step;
    Products products;
    for (int gate = phase == 0 ? 0 : 2; gate <= gates - phases() + phase; ++gate) {
      products.push_back(
          {h, h_step, hidden, buffers_.weights, gate, sums + gate * patch.units, sums_step, false});
      if (features == 0) continue;
      for (int64_t row = 0; row < patch.rows; ++row) {
        CopyOrZero(Offset(buffers_.input_bias, gate * hidden + patch.unit),
                   own_fed + row * fed_step + gate * hidden, patch.units);
      }
      products.push_back({buffers_.fed + first_row * features, features, features,
                          buffers_.input_weights, gate, own_fed + gate * hidden, fed_step, true});
    }
    Errands errands;
    if (phase == 0) {
      Fetch(errands, buffers_.states, After(time, patch.row), hidden, patch);
      Fetch(errands, buffers_.cells, After(time, patch.row), hidden, patch);
      Fetch(errands, buffers_.saved, first_row, shape_.saved() * hidden, patch);
      Fetch(errands, features > 0 ? nullptr : buffers_.fed, first_row, fed_step, patch);
    }
    Multiply(products, time, patch, errands);
    for (int64_t row = patch.row; row < patch.row + patch.rows;
         ++row, sums += sums_step, fed += fed_step) {
      const int64_t index = time * shape_.batch + row;
      const ForwardRow at = {.units = patch.units,
                             .hidden = hidden,
                             .fed = fed,
                             .sums = sums,
                             .bias = Offset(buffers_.bias, patch.unit),
                             .h_before = buffers_.states + Before(time, row) * hidden + patch.unit,
                             .c_before = CellAt(Before(time, row), row) + patch.unit,
                             .h_after = buffers_.states + After(time, row) * hidden + patch.unit,
                             .c_after = CellAt(After(time, row), row) + patch.unit,
                             .saved = SavedAt(time, row) + patch.unit,
                             .variation = variation()};
      if (buffers_.active == nullptr || buffers_.active[index]) {
        loops_.forward[phase](at);
      } else if (phase == 0) {
        Idle(at);
      }
    }
  }

  void Idle(const ForwardRow& at) const {
    CopyOrZero(at.h_before, at.h_after, at.units);
    if (shape_.cell == Cell::kLstm) CopyOrZero(at.c_before, at.c_after, at.units);
    for (int i = 0; i < shape_.saved(); ++i) std::fill_n(at.saved + i * at.hidden, at.units, 0.0F);
  }

  const CellLoops& loops_;
  const RecurrenceForward& buffers_;
};

class BackwardStepper : public Stepper {
 public:
  // The states' gradients are carried in `scratch`.
  BackwardStepper(const RecurrenceShape& shape, const GemmBlocks<float>& blocks,
                  const CellLoops& loops, const RecurrenceBackward& buffers, float* scratch)
      : Stepper(shape, blocks, scratch), loops_(loops), buffers_(buffers) {}

  void Run(const Workers& workers) const {
    const int64_t hidden = shape_.hidden;
    for (int64_t row = 0; row < shape_.batch; ++row) {
      CopyOrZero(Offset(buffers_.d_last_h, row * hidden), dh(row), hidden);
      CopyOrZero(Offset(buffers_.d_last_c, row * hidden), dc(row), hidden);
    }
    const int64_t stages = shape_.steps * phases() + (buffers_.d_initial_h != nullptr ? 1 : 0);
    RunStages(stages, workers, [&](int64_t stage, const Patch& patch, std::byte* scratch) {
      const int64_t step = shape_.steps - 1 - stage / phases();
      const int phase = static_cast<int>(stage % phases());
      if (phase == 0 && stage > 0) {
        Errands errands;
        if (step >= 0) FetchForStep(errands, TimeOf(step), patch);
        PassThroughWeights(TimeOf(step + 1), patch, errands);
      }
      if (step >= 0) Step(TimeOf(step), phase, patch, reinterpret_cast<float*>(scratch));
    });
    for (int64_t row = 0; row < shape_.batch; ++row) {
      if (buffers_.d_initial_h != nullptr)
        std::copy_n(dh(row), hidden, buffers_.d_initial_h + row * hidden);
      if (buffers_.d_initial_c != nullptr)
        std::copy_n(dc(row), hidden, buffers_.d_initial_c + row * hidden);
    }
  }

 private:
  float* dh(int64_t row) const { return ScratchAt(row, 0); }
  float* dc(int64_t row) const { return ScratchAt(row, 1); }
  int64_t width() const { return GateCount(shape_.cell) * shape_.hidden; }

  void FetchForStep(Errands& errands, int64_t time, const Patch& patch) const {
    const int64_t hidden = shape_.hidden;
    const int64_t first_row = time * shape_.batch + patch.row;
    Fetch(errands, buffers_.d_fed, first_row, width(), patch);
    Fetch(errands, buffers_.d_recurrent, first_row, width(), patch);
    Fetch(errands, buffers_.saved, first_row, shape_.saved() * hidden, patch);
    Fetch(errands, shape_.cell == Cell::kLstm ? buffers_.cells : buffers_.states,
          Before(time, patch.row), hidden, patch);
    Fetch(errands, buffers_.d_states, first_row, hidden, patch);
  }

  // dh += (the gradient of h R' at `time`) R.
  void PassThroughWeights(int64_t time, const Patch& patch, Errands& errands) const {
    const int64_t hidden = shape_.hidden;
    const float* upstream =
        shape_.cell == Cell::kGruResetAfter ? buffers_.d_recurrent : buffers_.d_fed;
    upstream += (time * shape_.batch + patch.row) * width();
    Products products;
    for (int gate = 0; gate <= GateCount(shape_.cell) - phases(); ++gate) {
      products.push_back({upstream + gate * hidden, width(), hidden, buffers_.weights, gate,
                          dh(patch.row) + patch.unit, scratch_step_, true});
    }
    Multiply(products, time, patch, errands);
  }

  void Step(int64_t time, int phase, const Patch& patch, float* sums) const {
    const int64_t hidden = shape_.hidden;
    const int64_t sums_step = patch.units + kRowPadding;
    if (phase == 1) {
      const float* upstream = buffers_.d_fed + (time * shape_.batch + patch.row) * width();
      Errands none;
      Multiply(
          {{upstream + 2 * hidden, width(), hidden, buffers_.weights, 2, sums, sums_step, false}},
          time, patch, none);
    }
    for (int64_t row = patch.row; row < patch.row + patch.rows; ++row, sums += sums_step) {
      const int64_t index = time * shape_.batch + row;
      const int64_t before = Before(time, row) * hidden + patch.unit;
      const int64_t after = After(time, row) * hidden + patch.unit;
      const BackwardRow at = {
          .units = patch.units,
          .hidden = hidden,
          .d_state = Offset(buffers_.d_states, index * hidden + patch.unit),
          .sums = sums,
          .saved = Offset(buffers_.saved, index * shape_.saved() * hidden + patch.unit),
          .h_before = buffers_.states + before,
          .h_after = buffers_.states + after,
          .c_before = Offset(buffers_.cells, before),
          .c_after = Offset(buffers_.cells, after),
          .dh = dh(row) + patch.unit,
          .dc = dc(row) + patch.unit,
          .d_fed = buffers_.d_fed + index * width() + patch.unit,
          .d_recurrent = Offset(buffers_.d_recurrent, index * width() + patch.unit),
          .peepholes = Offset(buffers_.peepholes, patch.unit),
          .variation = variation()};
      if (buffers_.active == nullptr || buffers_.active[index]) {
        loops_.backward[phase](at);
      } else if (phase == 0) {
        Idle(at);
      }
    }
  }

  void Idle(const BackwardRow& at) const {
    for (int64_t i = 0; at.d_state != nullptr && i < at.units; ++i) at.dh[i] += at.d_state[i];
    for (int gate = 0; gate < GateCount(shape_.cell); ++gate) {
      std::fill_n(at.d_fed + gate * at.hidden, at.units, 0.0F);
      if (at.d_recurrent != nullptr) std::fill_n(at.d_recurrent + gate * at.hidden, at.units, 0.0F);
    }
  }

  const CellLoops& loops_;
  const RecurrenceBackward& buffers_;
};

int64_t BytesOf(int64_t floats) {
  return RoundUp(floats * int64_t{sizeof(float)}, kAlignmentBytes);
}

}  // namespace

bool FeedingStepByStepPays(const RecurrenceShape& shape, int64_t features) {
  const int64_t width = GateCount(shape.cell) * shape.hidden;
  return features > 0 && shape.batch >= kFewestFedRows && shape.hidden >= kFewestFedUnits &&
         width * (shape.hidden + features) <= kMostFedWeights &&
         shape.steps * shape.batch * width >= kFewestFedElements;
}

Recurrence::Recurrence(const RecurrenceShape& shape)
    : shape_(shape),
      blocks_(&FindGemmBlocks<float>()),
      loops_(&FindCellLoops(shape.cell, shape.variation.has_value())) {}

Needs Recurrence::needs() const {
  const int64_t rows = (shape_.features > 0 ? 2 : 1) * std::min(shape_.batch, kMaxRows);
  return {.scratch_bytes = BytesOf(shape_.batch * ScratchRowStep(shape_)),
          .thread_scratch_bytes =
              BytesOf(rows * (GateCount(shape_.cell) * shape_.hidden + kRowPadding)),
          .splits = true};
}

void Recurrence::Forward(const RecurrenceForward& buffers, std::byte* scratch,
                         const Workers& workers) const {
  ForwardStepper(shape_, *blocks_, *loops_, buffers, reinterpret_cast<float*>(scratch))
      .Run(workers);
}

void Recurrence::Backward(const RecurrenceBackward& buffers, std::byte* scratch,
                          const Workers& workers) const {
  BackwardStepper(shape_, *blocks_, *loops_, buffers, reinterpret_cast<float*>(scratch))
      .Run(workers);
}

void PackGates(const Matrix<float>& first, int64_t gate_step, int64_t gates, int64_t depth,
               int64_t hidden, float* packed, const Workers& workers) {
  const GemmBlocks<float>& blocks = FindGemmBlocks<float>();
  const int64_t grain = hidden < 128 ? gates : 1;
  workers.ForRanges(gates, grain, [&](int64_t begin, int64_t end, std::byte* /*scratch*/) {
    for (int64_t gate = begin; gate < end; ++gate) {
      blocks.pack({first.data + gate * gate_step, first.steps}, depth, hidden,
                  packed + gate * blocks.PackedElements(depth, hidden));
    }
  });
}

}  // namespace flatgrad::kernels

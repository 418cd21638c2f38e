#include "flatgrad/ops/kernels/recurrence.h"

#include <algorithm>

#include "flatgrad/ops/kernels/recurrence_cells.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kMaxRows = 48;    // Stepped together; bounds the scratch for their sums.
constexpr int64_t kMaxDepth = 512;  // Of one pass over a panel.
constexpr int64_t kCachedWeights = 192 << 10;  // So many floats stay in the L2 cache.
constexpr int64_t kMeetingWork = 250'000;  // Multiply-adds in the 4 us that threads take to meet.
constexpr int64_t kRowPadding = 16;        // Keeps rows of sums out of each other's cache sets.

// Some rows of the batch, and some of their units.
struct Patch {
  int64_t row;
  int64_t rows;
  int64_t unit;
  int64_t units;
};

template <typename T>
T* Offset(T* pointer, int64_t elements) {
  return pointer == nullptr ? nullptr : pointer + elements;
}

void CopyOrZero(const float* from, float* to, int64_t count) {
  if (from == nullptr) {
    std::fill_n(to, count, 0.0F);
  } else if (from != to) {
    std::copy_n(from, count, to);
  }
}

// What the two passes share. A pass is a sequence of stages, each of which may read all the units
// that earlier ones wrote in its rows.
class Stepper {
 public:
  Stepper(const RecurrenceShape& shape, const GemmBlocks<float>& blocks, const float* weights)
      : shape_(shape), blocks_(blocks), weights_(weights) {}

  // Rows never meet, so threads that share them out need no synchronisation. Only if there are too
  // few do they share out the units, and wait for each other after every stage. Neither changes a
  // sum.
  template <typename Stage>
  void RunStages(int64_t stages, const Workers& workers, Stage stage) const {
    const int64_t batch = shape_.batch;
    const int64_t hidden = shape_.hidden;
    const int64_t threads = workers.threads();
    // Reading the weights takes as long as multiplying a row by them, or four from the L3 cache.
    const auto work = [](int64_t rows, int64_t weights) {
      return (rows + (weights <= kCachedWeights ? 1 : 4)) * weights;
    };
    const int64_t weights = GateCount(shape_.cell) * hidden * hidden;
    const int64_t step_work = work(batch, weights);
    const int64_t unit_parts = std::clamp<int64_t>(2 * step_work / kMeetingWork, 1, threads);
    // At each meeting, every row's state also moves between the cores.
    if (work(batch, weights / unit_parts) + kMeetingWork + 100 * batch * hidden <
        work(DivideRoundingUp(batch, threads), weights)) {
      const int64_t grain = RoundUp(DivideRoundingUp(hidden, unit_parts), blocks_.panel_columns);
      for (int64_t index = 0; index < stages; ++index) {
        workers.ForRanges(hidden, grain, [&](int64_t begin, int64_t end, std::byte* scratch) {
          for (int64_t row = 0; row < batch; row += kMaxRows) {
            stage(index, {row, std::min(kMaxRows, batch - row), begin, end - begin}, scratch);
          }
        });
      }
      return;
    }
    const bool splits = step_work >= DivideRoundingUp(4 * kMeetingWork, stages);
    const int64_t parts =
        std::min(batch, RoundUp(DivideRoundingUp(batch, kMaxRows), splits ? threads : 1));
    workers.For(parts, [&](int64_t part, std::byte* scratch) {
      const int64_t row = batch * part / parts;
      const Patch patch = {row, batch * (part + 1) / parts - row, 0, hidden};
      for (int64_t index = 0; index < stages; ++index) stage(index, patch, scratch);
    });
  }

 protected:
  // c [rows, units] = a [rows, hidden] x the patch's columns of one gate's weights.
  void Multiply(const float* a, int64_t a_step, int gate, const Patch& patch, float* c,
                int64_t c_step, bool accumulate) const {
    const int64_t hidden = shape_.hidden;
    const Panels<float> weights =
        blocks_.Packed(weights_ + gate * blocks_.PackedElements(hidden, hidden), hidden, hidden);
    // Narrow enough to stay close to the core from one tile of rows to the next.
    const int64_t width = patch.rows <= blocks_.tile_rows ? patch.units : 2 * blocks_.panel_columns;
    for (int64_t column = 0; column < patch.units; column += width) {
      const int64_t panel = (patch.unit + column) / blocks_.panel_columns;
      for (int64_t k = 0; k < hidden; k += kMaxDepth) {
        blocks_.multiply({a + k, {a_step, 1}}, weights.From(k, panel), c + column, c_step,
                         patch.rows, std::min(width, patch.units - column),
                         std::min(kMaxDepth, hidden - k), accumulate || k > 0);
      }
    }
  }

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
  const float* weights_;
};

class ForwardStepper : public Stepper {
 public:
  // What the caller does not keep lives in `scratch`, and is overwritten at every step.
  ForwardStepper(const RecurrenceShape& shape, const GemmBlocks<float>& blocks,
                 const CellLoops& loops, const RecurrenceForward& buffers, float* scratch)
      : Stepper(shape, blocks, buffers.weights),
        loops_(loops),
        buffers_(buffers),
        scratch_(scratch) {}

  void Run(const Workers& workers) const {
    const int64_t count = shape_.batch * shape_.hidden;
    const int64_t first = Before(TimeOf(0), 0);
    CopyOrZero(buffers_.initial_h, buffers_.states + first * shape_.hidden, count);
    if (shape_.cell == Cell::kLstm) CopyOrZero(buffers_.initial_c, CellAt(first, 0), count);
    RunStages(shape_.steps * phases(), workers,
              [&](int64_t stage, const Patch& patch, std::byte* scratch) {
                Step(TimeOf(stage / phases()), static_cast<int>(stage % phases()), patch,
                     reinterpret_cast<float*>(scratch));
              });
  }

 private:
  float* CellAt(int64_t kept_row, int64_t row) const {
    return buffers_.cells != nullptr ? buffers_.cells + kept_row * shape_.hidden
                                     : scratch_ + row * shape_.hidden;
  }
  float* SavedAt(int64_t time, int64_t row) const {
    const int64_t width = SavedCount(shape_.cell) * shape_.hidden;
    return buffers_.saved != nullptr ? buffers_.saved + (time * shape_.batch + row) * width
                                     : scratch_ + shape_.batch * shape_.hidden + row * width;
  }

  void Step(int64_t time, int phase, const Patch& patch, float* sums) const {
    const int64_t hidden = shape_.hidden;
    const int gates = GateCount(shape_.cell);
    const int64_t sums_step = gates * patch.units + kRowPadding;
    if (phase == 1) {
      Multiply(SavedAt(time, patch.row) + 3 * hidden, 4 * hidden, 2, patch, sums + 2 * patch.units,
               sums_step, false);
    }
    for (int gate = 0; phase == 0 && gate <= gates - phases(); ++gate) {
      Multiply(buffers_.states + Before(time, patch.row) * hidden, hidden, gate, patch,
               sums + gate * patch.units, sums_step, false);
    }
    for (int64_t row = patch.row; row < patch.row + patch.rows; ++row, sums += sums_step) {
      const int64_t index = time * shape_.batch + row;
      const ForwardRow at = {.units = patch.units,
                             .hidden = hidden,
                             .fed = buffers_.fed + index * gates * hidden + patch.unit,
                             .sums = sums,
                             .bias = Offset(buffers_.bias, patch.unit),
                             .h_before = buffers_.states + Before(time, row) * hidden + patch.unit,
                             .c_before = CellAt(Before(time, row), row) + patch.unit,
                             .h_after = buffers_.states + After(time, row) * hidden + patch.unit,
                             .c_after = CellAt(After(time, row), row) + patch.unit,
                             .saved = SavedAt(time, row) + patch.unit};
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
    for (int i = 0; i < SavedCount(shape_.cell); ++i)
      std::fill_n(at.saved + i * at.hidden, at.units, 0.0F);
  }

  const CellLoops& loops_;
  const RecurrenceForward& buffers_;
  float* scratch_;
};

class BackwardStepper : public Stepper {
 public:
  // The states' gradients are carried in the buffers where they end up.
  BackwardStepper(const RecurrenceShape& shape, const GemmBlocks<float>& blocks,
                  const CellLoops& loops, const RecurrenceBackward& buffers, float* scratch)
      : Stepper(shape, blocks, buffers.weights),
        loops_(loops),
        buffers_(buffers),
        dh_(buffers.d_initial_h != nullptr ? buffers.d_initial_h : scratch),
        dc_(buffers.d_initial_c != nullptr ? buffers.d_initial_c
                                           : scratch + shape.batch * shape.hidden) {}

  void Run(const Workers& workers) const {
    CopyOrZero(buffers_.d_last_h, dh_, shape_.batch * shape_.hidden);
    CopyOrZero(buffers_.d_last_c, dc_, shape_.batch * shape_.hidden);
    const int64_t stages = shape_.steps * phases() + (buffers_.d_initial_h != nullptr ? 1 : 0);
    RunStages(stages, workers, [&](int64_t stage, const Patch& patch, std::byte* scratch) {
      const int64_t step = shape_.steps - 1 - stage / phases();
      const int phase = static_cast<int>(stage % phases());
      if (phase == 0 && stage > 0) PassThroughWeights(TimeOf(step + 1), patch);
      if (step >= 0) Step(TimeOf(step), phase, patch, reinterpret_cast<float*>(scratch));
    });
  }

 private:
  int64_t width() const { return GateCount(shape_.cell) * shape_.hidden; }

  // dh += (the gradient of h R' at `time`) R.
  void PassThroughWeights(int64_t time, const Patch& patch) const {
    const int64_t hidden = shape_.hidden;
    const float* upstream =
        shape_.cell == Cell::kGruResetAfter ? buffers_.d_recurrent : buffers_.d_fed;
    upstream += (time * shape_.batch + patch.row) * width();
    for (int gate = 0; gate <= GateCount(shape_.cell) - phases(); ++gate) {
      Multiply(upstream + gate * hidden, width(), gate, patch,
               dh_ + patch.row * hidden + patch.unit, hidden, true);
    }
  }

  void Step(int64_t time, int phase, const Patch& patch, float* sums) const {
    const int64_t hidden = shape_.hidden;
    const int64_t sums_step = patch.units + kRowPadding;
    if (phase == 1) {
      Multiply(buffers_.d_fed + (time * shape_.batch + patch.row) * width() + 2 * hidden, width(),
               2, patch, sums, sums_step, false);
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
          .saved = Offset(buffers_.saved, index * SavedCount(shape_.cell) * hidden + patch.unit),
          .h_before = buffers_.states + before,
          .h_after = buffers_.states + after,
          .c_before = Offset(buffers_.cells, before),
          .c_after = Offset(buffers_.cells, after),
          .dh = dh_ + row * hidden + patch.unit,
          .dc = dc_ + row * hidden + patch.unit,
          .d_fed = buffers_.d_fed + index * width() + patch.unit,
          .d_recurrent = Offset(buffers_.d_recurrent, index * width() + patch.unit)};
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
  float* dh_;
  float* dc_;
};

int64_t BytesOf(int64_t floats) {
  return RoundUp(floats * int64_t{sizeof(float)}, kAlignmentBytes);
}

}  // namespace

Recurrence::Recurrence(const RecurrenceShape& shape)
    : shape_(shape), blocks_(&FindGemmBlocks<float>()), loops_(&FindCellLoops(shape.cell)) {}

int64_t Recurrence::scratch_bytes() const {
  return BytesOf((2 + SavedCount(shape_.cell)) * shape_.batch * shape_.hidden);
}

int64_t Recurrence::thread_scratch_bytes() const {
  return BytesOf(std::min(shape_.batch, kMaxRows) *
                 (GateCount(shape_.cell) * shape_.hidden + kRowPadding));
}

double Recurrence::flops() const {
  // The activations cost each gate about as much as 30 more steps of depth.
  return 2.0 * GateCount(shape_.cell) *
         static_cast<double>(shape_.steps * shape_.batch * shape_.hidden) *
         static_cast<double>(shape_.hidden + 30);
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

void PackGates(const Matrix<float>& first, int64_t gate_step, int64_t gates, int64_t hidden,
               float* packed, const Workers& workers) {
  const GemmBlocks<float>& blocks = FindGemmBlocks<float>();
  const int64_t grain = hidden < 128 ? gates : 1;
  workers.ForRanges(gates, grain, [&](int64_t begin, int64_t end, std::byte* /*scratch*/) {
    for (int64_t gate = begin; gate < end; ++gate) {
      blocks.pack({first.data + gate * gate_step, first.steps}, hidden, hidden,
                  packed + gate * blocks.PackedElements(hidden, hidden));
    }
  });
}

}  // namespace flatgrad::kernels

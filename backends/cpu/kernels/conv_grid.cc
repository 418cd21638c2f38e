#include "backends/cpu/kernels/conv_grid.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace flatgrad::kernels {
namespace {

// Each part has sums for all the channels, which cost as much as those of some 4 pixels.
constexpr int64_t kPartPixels = 6;
constexpr int64_t kMaxParts = 64;

// One thread is always late, and blocks differ in their zeros and padding: of 64 in ResNet-50, the
// longest takes 1.5 times the mean. So each thread gets several tasks, which others can take over,
// if those take no more than so many times as long as one.
double SlackFor(int threads) { return 1.01 + std::min(0.01 * threads, 0.3); }
// Threads side by side read pixels from each other's caches, in this layer and in the next.
constexpr double kSideBySide = 1.1;

}  // namespace

Grid::Grid(const Layout& layout) : layout_(layout) {
  const auto parts = static_cast<int64_t>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(layout.pixels / kPartPixels, 1, kMaxParts)));
  double least = HUGE_VAL;
  for (int64_t strips = 1; strips <= parts; strips *= 2) {
    const Cells cells = {std::min(layout.rows, parts / strips),
                         WidthFor(strips, layout.column_group)};
    const double time = TimeOf(DivideRoundingUp(layout.rows, cells.down), cells.width);
    if (time < least) cells_ = cells;
    least = std::min(least, time);
  }
  cells_.blocks = DivideRoundingUp(DivideRoundingUp(layout.rows, cells_.down), layout.block_rows);
}

Needs Grid::needs() const {
  return {.epilogue_parts = cells_.down * DivideRoundingUp(layout_.columns, cells_.width),
          .splits = layout_.rows * layout_.columns * layout_.layers > 1};
}

double Grid::TimeOf(int64_t rows, int64_t columns) const {
  const auto height = static_cast<double>(rows);
  const auto width = static_cast<double>(std::min(columns, layout_.columns));
  const auto blocks = static_cast<double>(DivideRoundingUp(rows, layout_.block_rows));
  return height * (width + layout_.row_cost) + blocks * width * layout_.column_cost;
}

int64_t Grid::WidthFor(int64_t strips, int64_t unit) const {
  const int64_t width = RoundUp(DivideRoundingUp(layout_.columns, strips), unit);
  if (width > layout_.column_group) return RoundUp(width, layout_.column_group);
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(width));
}

// Tasks of whole cells, as few as make the last thread finish soonest.
Grid::Tasks Grid::ChooseTasks(const Cells& cells, int64_t threads) const {
  const int64_t cell_rows = DivideRoundingUp(layout_.rows, cells.down);
  const int64_t fewest =
      DivideRoundingUp(cells.down, std::max<int64_t>(layout_.block_rows / cell_rows, 1));
  Tasks best = {.time = HUGE_VAL};
  for (int64_t strips = 1; strips < 2 * std::min(threads, layout_.columns); strips *= 2) {
    const int64_t width = WidthFor(strips, cells.width);
    const int64_t across = DivideRoundingUp(layout_.columns, width) * layout_.layers;
    const int64_t rounds = DivideRoundingUp(fewest * across, threads);
    const int64_t down = std::min(cells.down, rounds * threads / across);
    const int64_t rows =
        DivideRoundingUp(DivideRoundingUp(cells.down, down) * layout_.rows, cells.down);
    const double time =
        static_cast<double>(rounds) * TimeOf(rows, width) * (strips > 1 ? kSideBySide : 1);
    if (time < best.time) best = {down, width, time};
  }
  return best;
}

void Grid::Run(const Workers& workers, const Epilogue* epilogue,
               absl::FunctionRef<void(const Rectangle&, std::byte*)> compute) const {
  const Cells cells = epilogue != nullptr && epilogue->HasSums() ? cells_ : Cells{layout_.rows};
  Tasks tasks = ChooseTasks(cells, workers.threads());
  const double allowed = tasks.time * SlackFor(workers.threads());
  for (int64_t each = 2; workers.threads() > 1 && each <= 4; each *= 2) {
    const Tasks finer = ChooseTasks(cells, each * workers.threads());
    if (finer.time * static_cast<double>(each) > allowed) break;
    tasks = finer;
  }
  const int64_t strips = DivideRoundingUp(layout_.columns, tasks.width);
  const Cut bands = {cells.down, 1, tasks.down};
  const Cut rows = {layout_.rows, 1, cells.down * cells.blocks};
  // Rows vary slowest, so that a thread keeps the same pixels from one layer to the next.
  workers.For(layout_.layers * tasks.down * strips, [&](int64_t task, std::byte* scratch) {
    const Interval band = bands.Part(task / strips % tasks.down);
    // A cell of several blocks is a band of its own.
    for (int64_t block = 0; block < cells.blocks; ++block) {
      const Rectangle rectangle = {{rows.Begin(band.begin * cells.blocks + block),
                                    rows.Begin((band.end - 1) * cells.blocks + block + 1)},
                                   Piece(layout_.columns, tasks.width, task % strips),
                                   task / strips / tasks.down};
      if (rectangle.rows.size() > 0) compute(rectangle, scratch);
    }
  });
}

void Grid::ForEachPart(const Epilogue& epilogue, const Rectangle& done,
                       absl::FunctionRef<void(int64_t, const Rectangle&)> finish) const {
  if (!epilogue.HasSums()) return finish(0, done);
  const Cut rows = {layout_.rows, 1, cells_.down * cells_.blocks};
  const int64_t across = DivideRoundingUp(layout_.columns, cells_.width);
  const int64_t group = layout_.column_group;
  for (int64_t block = DivideRoundingUp(done.rows.begin * rows.parts, rows.size);
       rows.Begin(block) < done.rows.end; ++block) {
    if (rows.Part(block).size() == 0) continue;
    for (int64_t column = done.columns.begin; column < done.columns.end; column += group) {
      finish(block / cells_.blocks * across + column / cells_.width,
             {rows.Part(block), Piece(layout_.columns, group, column / group)});
    }
  }
}

}  // namespace flatgrad::kernels

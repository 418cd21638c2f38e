#include "runtime/compile/recompute.h"

#include <algorithm>
#include <numeric>

namespace flatgrad::runtime {
namespace {

constexpr double kMostCheapFlops = 16;  // For each element of the result.
constexpr int kLongestCheapChain = 8;   // Of lines, so that none reaches back through all layers.
constexpr int64_t kLeastCheapBytes = 16 << 10;

bool IsCheap(const Program& program, const Program::Line& line) {
  const ops::Instruction& instruction = line.instruction;
  const TensorType& result = program.values[line.first_result].type;
  if (result.bytes() < kLeastCheapBytes) return false;
  if (!instruction.primitive)
    return instruction.form == Form::kElement || instruction.form == Form::kCast;
  const double flops = instruction.primitive->Flops(program.TypesOf(instruction.inputs));
  return flops > 0 && flops <= kMostCheapFlops * static_cast<double>(result.size());
}

// Copies a program line by line, with twins of the dropped values before their backward readers.
class Rewriter {
 public:
  Rewriter(const Program& from, std::vector<bool> dropped)
      : from_(from), dropped_(std::move(dropped)), to_{from.values, {}, from.constants} {}

  Program Run(int turn) && {
    std::vector<int> new_line(from_.lines.size());
    for (int index = 0; index < std::ssize(from_.lines); ++index) {
      Program::Line line = from_.lines[index];
      if (index >= turn) {
        AddTwins(line);
        Redirect(line);
      }
      new_line[index] = static_cast<int>(to_.lines.size());
      to_.lines.push_back(std::move(line));
    }
    for (size_t id = 0; id < from_.values.size(); ++id) {
      to_.values[id].line = new_line[from_.values[id].line];
    }
    return std::move(to_);
  }

 private:
  // For all that `reader` needs, in the order of the forward pass, which then fuses as it did.
  void AddTwins(const Program::Line& reader) {
    std::vector<int> lines;
    const auto note_inputs = [&](const Program::Line& line) {
      for (const Id input : line.instruction.inputs) {
        const Program::Value& value = from_.values[input];
        if (dropped_[value.root] && twin_of_.try_emplace(value.line).second) {
          lines.push_back(value.line);
        }
      }
    };
    note_inputs(reader);
    for (size_t next = 0; next < lines.size();) note_inputs(from_.lines[lines[next++]]);
    std::ranges::sort(lines);
    for (const int index : lines) {
      Program::Line twin = from_.lines[index];
      Redirect(twin);
      twin.first_result = twin_of_[index] = static_cast<Id>(to_.values.size());
      twin.recomputes = true;
      for (int result = 0; result < twin.result_count; ++result) {
        Program::Value& value =
            to_.values.emplace_back(from_.values[from_.lines[index].first_result + result]);
        value.root = twin.first_result + result;
        value.line = static_cast<int>(to_.lines.size());
      }
      to_.lines.push_back(std::move(twin));
    }
  }

  void Redirect(Program::Line& line) {
    for (Id& input : line.instruction.inputs) {
      Program::Value view = from_.values[input];
      if (!dropped_[view.root]) continue;
      const Id root = twin_of_.at(view.line) + view.root - from_.lines[view.line].first_result;
      if (view.root == input) {
        input = root;
        continue;
      }
      view.root = root;
      view.line = to_.values[root].line;
      input = static_cast<Id>(to_.values.size());
      to_.values.push_back(std::move(view));
    }
  }

  const Program& from_;
  std::vector<bool> dropped_;
  Program to_;
  absl::flat_hash_map<int, Id> twin_of_;  // From a line to the first result of its twin.
};

}  // namespace

Recomputation::Recomputation(const Program& program, const Liveness& live, int turn)
    : program_(program),
      turn_(turn),
      computed_(live.computed),
      saved_(program.values.size()),
      last_forward_reader_(program.values.size(), -1),
      saved_before_(turn + 1),
      crossing_(turn + 1) {
  for (const int line : live.lines) {
    for (const Id input : program.lines[line].instruction.inputs) {
      const Id root = program.values[input].root;
      if (line < turn) last_forward_reader_[root] = line;
      if (line >= turn) saved_[root] = true;
    }
  }
  for (Id id = 0; id < std::ssize(program.values); ++id) {
    const Program::Value& value = program.values[id];
    if (!computed_[id] || value.line >= turn) continue;
    if (saved_[id]) saved_before_[value.line + 1] += value.type.bytes();
    if (last_forward_reader_[id] < 0) continue;
    crossing_[value.line + 1] += value.type.bytes();
    crossing_[last_forward_reader_[id] + 1] -= value.type.bytes();
  }
  std::partial_sum(saved_before_.begin(), saved_before_.end(), saved_before_.begin());
  std::partial_sum(crossing_.begin(), crossing_.end(), crossing_.begin());
}

// From the end backwards, each cut is at the narrowest place that leaves its segment at least half
// full; of equal ones, at the furthest.
std::vector<bool> Recomputation::Dropped(int64_t segment_bytes) const {
  std::vector<int> segment_end(turn_, turn_);  // For each forward line.
  for (int end = turn_; end > 0;) {
    int cut = end - 1;
    const auto held = [&](int place) { return saved_before_[end] - saved_before_[place]; };
    for (int place = end - 1; place >= 0 && held(place) <= segment_bytes; --place) {
      if (2 * held(cut) < segment_bytes || crossing_[place] <= crossing_[cut]) cut = place;
    }
    std::fill(segment_end.begin() + cut, segment_end.begin() + end, end);
    end = cut;
  }
  std::vector<bool> dropped(program_.values.size());
  for (Id id = 0; id < std::ssize(program_.values); ++id) {
    const int line = program_.values[id].line;
    dropped[id] = computed_[id] && line < turn_ && segment_end[line] < turn_ &&
                  last_forward_reader_[id] < segment_end[line];
  }
  return dropped;
}

Program Recomputation::RewriteCheaply() const {
  std::vector<bool> dropped(program_.values.size());
  std::vector<int> chain(program_.values.size());  // The lines that it takes to get a dropped one.
  for (int index = 0; index < turn_; ++index) {
    const Program::Line& line = program_.lines[index];
    if (!computed_[line.first_result] || !IsCheap(program_, line)) continue;
    int length = 1;
    for (const Id input : line.instruction.inputs) {
      const Id root = program_.values[input].root;
      const bool is_at_hand = !computed_[root] || saved_[root] || dropped[root];
      length = std::max(length, is_at_hand ? chain[root] + 1 : kLongestCheapChain + 1);
    }
    if (length > kLongestCheapChain) continue;
    for (const Id result : line.results()) {
      dropped[result] = true;
      chain[result] = length;
    }
  }
  return Rewriter(program_, std::move(dropped)).Run(turn_);
}

Program Recomputation::Rewrite(int64_t segment_bytes) const {
  return Rewriter(program_, Dropped(segment_bytes)).Run(turn_);
}

}  // namespace flatgrad::runtime

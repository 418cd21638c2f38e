// Checks a finished plan by playing it through.
#include <algorithm>
#include <map>
#include <utility>

#include "backends/cpu/plans/passes.h"
#include "base/refusal.h"

namespace flatgrad::cpu {
namespace {

// Which tasks are sure to be over when another starts. It knows of direct waits, and of those by
// way of the caller's tasks.
class Order {
 public:
  explicit Order(const std::vector<Task>& tasks)
      : tasks_(tasks), after_(tasks.size(), -1), before_(tasks.size(), INT32_MAX) {
    std::vector<int> waits(tasks.size());
    for (int task = 0; task < std::ssize(tasks); ++task) {
      is_live_ &= waits[task] == tasks[task].waits && std::ranges::is_sorted(tasks[task].followers);
      if (tasks[task].on_caller()) after_[task] = before_[task] = task;
      for (const int follower : tasks[task].followers) {
        is_live_ &= follower > task;
        ++waits[follower];
        after_[follower] = std::max(after_[follower], after_[task]);
        if (tasks[follower].on_caller()) before_[task] = std::min(before_[task], follower);
      }
    }
  }

  bool is_live() const { return is_live_; }  // Every task will start.
  bool Precede(absl::Span<const int> earlier, int task) const {
    return std::ranges::all_of(earlier, [&](int other) {
      return other == task || before_[other] <= after_[task] ||
             std::ranges::binary_search(tasks_[other].followers, task);
    });
  }

 private:
  const std::vector<Task>& tasks_;
  // For each task, the last of the caller's that it follows and the first that follows it, or
  // itself.
  std::vector<int> after_;
  std::vector<int> before_;
  bool is_live_ = true;
};

class Verifier {
 public:
  explicit Verifier(const CpuExecutable& plan)
      : plan_(plan), order_(plan.tasks), states_(plan.buffers.size()) {
    for (const Step& step : plan.steps) {
      for (const int buffer : step.writes) ++states_[buffer].writes_left;
    }
  }

  void Run() {
    Expect(order_.is_live(), "a task would wait for ever");
    for (; task_ < std::ssize(plan_.tasks); ++task_) {
      const Range steps = plan_.tasks[task_].steps;
      Expect(steps.begin == step_, "a task is out of order");
      for (; step_ < steps.end; ++step_) Play(plan_.steps[step_]);
    }
    Expect(step_ == std::ssize(plan_.steps), "a step is in no task");
    for (size_t index = 0; index < states_.size(); ++index) {
      const Buffer& buffer = plan_.buffers[index];
      Expect(buffer.kind != Buffer::kOutput || buffer.bytes == 0 || !states_[index].writers.empty(),
             "an output is never written");
    }
  }

 private:
  using Tasks = absl::InlinedVector<int, 2>;
  struct State {
    int writes_left = 0;
    int last_step = -1;
    bool overwritten = false;
    Tasks writers;
    Tasks users;
    Tasks displaced;  // The users of what lay in its bytes.
  };

  // The caller's tasks run in order, so one of them says all that the one before it did.
  void Note(Tasks& tasks) const {
    if (!tasks.empty() && plan_.tasks[tasks.back()].on_caller() && plan_.tasks[task_].on_caller())
      tasks.back() = task_;
    if (tasks.empty() || tasks.back() != task_) tasks.push_back(task_);
  }

  void Expect(bool condition, const char* fault) const {
    if (condition) return;
    RefuseWith(absl::StatusCode::kInternal,
               absl::StrCat("the plan is unsound at step ", step_, ": ", fault));
  }

  void Play(const Step& step) {
    for (const int index : step.reads) {
      State& state = states_[index];
      const Buffer::Kind kind = plan_.buffers[index].kind;
      if (kind == Buffer::kInput || kind == Buffer::kConstant) continue;
      Expect(state.writes_left == 0 && !state.writers.empty(), "it reads what is not yet written");
      Expect(order_.Precede(state.writers, task_), "it reads what another task may be writing");
      Expect(!state.overwritten, "it reads what has been overwritten");
      Note(state.users);
      state.last_step = step_;
    }
    for (const int index : step.writes) {
      const Buffer& buffer = plan_.buffers[index];
      State& state = states_[index];
      Expect(buffer.kind == Buffer::kArena || buffer.kind == Buffer::kOutput,
             "it writes to an input");
      Expect(!state.overwritten, "it adds to what has been overwritten");
      if (buffer.kind == Buffer::kArena && state.writers.empty()) Claim(index, step);
      if (buffer.kind == Buffer::kOutput && state.writers.empty()) ClaimOutput(index, step);
      Expect(order_.Precede(state.displaced, task_),
             "it overwrites what another task may be using");
      --state.writes_left;
      Note(state.writers);
      Note(state.users);
      state.last_step = step_;
    }
  }

  // Takes a buffer's bytes from whichever buffers held them. A piece of one may stay behind.
  void Claim(int index, const Step& step) {
    const Buffer& buffer = plan_.buffers[index];
    const int64_t end = buffer.place + buffer.bytes;
    Expect(buffer.place >= 0 && end <= plan_.arena_bytes, "a buffer lies outside the arena");
    Tasks& displaced = states_[index].displaced;
    auto next = owners_.upper_bound(buffer.place);
    if (next != owners_.begin() && std::prev(next)->second.end > buffer.place) --next;
    while (next != owners_.end() && next->first < end) {
      const auto [begin, owner] = *next;
      State& state = states_[owner.buffer];
      displaced.insert(displaced.end(), state.users.begin(), state.users.end());
      const Buffer& old = plan_.buffers[owner.buffer];
      Expect(state.last_step != step_ ||
                 (old.place == buffer.place && old.bytes == buffer.bytes &&
                  std::ranges::count(step.in_place, std::pair(index, owner.buffer)) > 0),
             "it overwrites its own operand");
      state.overwritten = true;
      next = owners_.erase(next);
      if (begin < buffer.place) owners_[begin] = {buffer.place, owner.buffer};
      if (owner.end > end) next = owners_.emplace(end, owner).first;
    }
    owners_[buffer.place] = {end, index};
  }

  // An output's memory may first hold what the step updates.
  void ClaimOutput(int index, const Step& step) {
    const auto [holder, first] = outputs_.try_emplace(plan_.buffers[index].place, index);
    if (first) return;
    const int old = std::exchange(holder->second, index);
    Expect(std::ranges::count(step.reads, old) > 0, "it overwrites an output");
    states_[index].displaced = states_[old].users;
    states_[old].overwritten = true;
  }

  struct Owner {
    int64_t end;
    int buffer;
  };

  const CpuExecutable& plan_;
  const Order order_;
  std::vector<State> states_;
  std::map<int64_t, Owner> owners_;  // By the first byte.
  std::map<int64_t, int> outputs_;   // The buffer that holds each.
  int task_ = 0;
  int step_ = 0;
};

}  // namespace

absl::Status Verify(const CpuExecutable& plan) {
  return Guarded([&] { Verifier(plan).Run(); });
}

}  // namespace flatgrad::cpu

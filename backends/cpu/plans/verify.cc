// Checks a finished plan by playing it through.
#include <algorithm>
#include <map>
#include <utility>

#include "backends/cpu/plans/passes.h"
#include "base/refusal.h"

namespace flatgrad::cpu {
namespace {

class Verifier {
 public:
  explicit Verifier(const CpuExecutable& plan) : plan_(plan), states_(plan.buffers.size()) {
    for (const Step& step : plan.steps) {
      for (const int buffer : step.writes) ++states_[buffer].writes_left;
    }
  }

  void Run() {
    int next_task = 0;
    for (const Range wave : plan_.waves) {
      first_task_ = wave.begin;
      Expect(wave.begin == next_task, "a wave is out of order");
      for (task_ = wave.begin; task_ < wave.end; ++task_) {
        Expect(plan_.tasks[task_].begin == step_, "a task is out of order");
        for (; step_ < plan_.tasks[task_].end; ++step_) Play(plan_.steps[step_]);
      }
      next_task = wave.end;
    }
    Expect(step_ == std::ssize(plan_.steps), "a step is in no wave");
    for (size_t index = 0; index < states_.size(); ++index) {
      const Buffer& buffer = plan_.buffers[index];
      Expect(buffer.kind != Buffer::kOutput || buffer.bytes == 0 || states_[index].writer.last >= 0,
             "an output is never written");
    }
  }

 private:
  // The last task to do something, and the last other one before it.
  struct Tasks {
    int last = -1;
    int earlier = -1;
    void Note(int task) {
      if (task != last) earlier = std::exchange(last, task);
    }
  };
  struct State {
    int writes_left = 0;
    int last_step = -1;
    bool overwritten = false;
    Tasks writer;
    Tasks user;
  };

  void Expect(bool condition, const char* fault) const {
    if (condition) return;
    RefuseWith(absl::StatusCode::kInternal,
               absl::StrCat("the plan is unsound at step ", step_, ": ", fault));
  }

  bool Concurrent(const Tasks& tasks) const {
    return (tasks.last != task_ ? tasks.last : tasks.earlier) >= first_task_;
  }

  void Play(const Step& step) {
    for (const int index : step.reads) {
      State& state = states_[index];
      const Buffer::Kind kind = plan_.buffers[index].kind;
      if (kind == Buffer::kInput || kind == Buffer::kConstant) continue;
      Expect(state.writes_left == 0 && state.writer.last >= 0, "it reads what is not yet written");
      Expect(!Concurrent(state.writer), "it reads what another task of its wave writes");
      Expect(!state.overwritten, "it reads what has been overwritten");
      state.user.Note(task_);
      state.last_step = step_;
    }
    for (const int index : step.writes) {
      const Buffer& buffer = plan_.buffers[index];
      State& state = states_[index];
      Expect(buffer.kind == Buffer::kArena || buffer.kind == Buffer::kOutput,
             "it writes to an input");
      Expect(!state.overwritten, "it adds to what has been overwritten");
      if (buffer.kind == Buffer::kArena && state.writer.last < 0) Claim(index, step);
      --state.writes_left;
      state.writer.Note(task_);
      state.user.Note(task_);
      state.last_step = step_;
    }
  }

  // Takes a buffer's bytes from whichever buffers held them. A piece of one may stay behind.
  void Claim(int index, const Step& step) {
    const Buffer& buffer = plan_.buffers[index];
    const int64_t end = buffer.place + buffer.bytes;
    Expect(buffer.place >= 0 && end <= plan_.arena_bytes, "a buffer lies outside the arena");
    auto next = owners_.upper_bound(buffer.place);
    if (next != owners_.begin() && std::prev(next)->second.end > buffer.place) --next;
    while (next != owners_.end() && next->first < end) {
      const auto [begin, owner] = *next;
      State& state = states_[owner.buffer];
      Expect(!Concurrent(state.user), "it overwrites what another task of its wave uses");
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

  struct Owner {
    int64_t end;
    int buffer;
  };

  const CpuExecutable& plan_;
  std::vector<State> states_;
  std::map<int64_t, Owner> owners_;  // By the first byte.
  int first_task_ = 0;               // Of the current wave.
  int task_ = 0;
  int step_ = 0;
};

}  // namespace

absl::Status Verify(const CpuExecutable& plan) {
  return Guarded([&] { Verifier(plan).Run(); });
}

}  // namespace flatgrad::cpu

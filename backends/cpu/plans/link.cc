// Finds which tasks of a placed plan must wait for which.
#include <algorithm>

#include "backends/cpu/plans/passes.h"
#include "base/joined.h"
#include "runtime/compile/gaps.h"

namespace flatgrad::cpu {
namespace {

class Linker {
 public:
  explicit Linker(CpuExecutable& plan)
      : plan_(plan), histories_(plan.buffers.size()), awaited_by_(plan.tasks.size(), kNever) {}

  void Run() {
    for (int index = 0; index < std::ssize(plan_.tasks); ++index) {
      std::vector<int> sources;
      for (const Step& step : plan_.StepsIn(plan_.tasks[index].steps)) Note(step, index, sources);
      SortDistinct(sources);
      Connect(sources, index);
    }
  }

 private:
  static constexpr int kNever = INT32_MAX;

  // Tasks that have done something to a buffer.
  struct History {
    BufferIds writers;
    BufferIds users;
    BufferIds tenants;  // The users of the buffers that had its bytes before.
  };

  bool OnCaller(int task) const { return plan_.tasks[task].on_caller(); }

  // Of the caller's tasks in a row, the last stands for all.
  void Add(int task, BufferIds& tasks) const {
    if (!tasks.empty() && (tasks.back() == task || (OnCaller(tasks.back()) && OnCaller(task))))
      tasks.pop_back();
    tasks.push_back(task);
  }

  void Note(const Step& step, int task, std::vector<int>& sources) {
    for (const int buffer : step.reads) {
      History& history = histories_[buffer];
      sources.insert(sources.end(), history.writers.begin(), history.writers.end());
      Add(task, history.users);
    }
    for (const int buffer : step.writes) {
      History& history = histories_[buffer];
      if (history.writers.empty() && plan_.buffers[buffer].kind == Buffer::kArena) MoveIn(buffer);
      sources.insert(sources.end(), history.tenants.begin(), history.tenants.end());
      Add(task, history.writers);
      Add(task, history.users);
    }
  }

  void MoveIn(int id) {
    const Buffer& buffer = plan_.buffers[id];
    BufferIds& tenants = histories_[id].tenants;
    for (const int earlier : holders_.MoveIn(id, buffer.place, buffer.place + buffer.bytes)) {
      const BufferIds& users = histories_[earlier].users;
      tenants.insert(tenants.end(), users.begin(), users.end());
    }
    SortDistinct(tenants);
  }

  // Leaves out what follows from the order of the caller's tasks.
  void Connect(const std::vector<int>& sources, int task) {
    int after = OnCaller(task) ? task : -1;
    for (const int source : sources) {
      if (OnCaller(source)) after = std::max(after, source);
    }
    for (const int source : sources) {
      if (source == task || (OnCaller(source) ? source != after : awaited_by_[source] <= after))
        continue;
      plan_.tasks[source].followers.push_back(task);
      ++plan_.tasks[task].waits;
      if (OnCaller(task)) awaited_by_[source] = task;
    }
  }

  CpuExecutable& plan_;
  std::vector<History> histories_;  // For each buffer.
  std::vector<int> awaited_by_;     // For each task, the first of the caller's that waits for it.
  runtime::Tenants holders_;
};

}  // namespace

void Link(CpuExecutable& plan) {
  if (plan.branches()) Linker(plan).Run();
}

}  // namespace flatgrad::cpu

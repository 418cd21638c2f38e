// Groups a plan's steps into tasks and waves.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/plans/passes.h"
#include "base/joined.h"

namespace flatgrad::cpu {
namespace {

// To share out a loop takes a few moves of a cache line, and its data must often move too.
constexpr double kSplitNs = 1000;
constexpr double kMinShareNs = 1000;  // Of a step, for each thread that takes part.
constexpr double kMinSplitNs = 4000;  // A shorter step stays on one thread.
// To give a task to another thread and get its results back.
constexpr double kHandOverNs = 2000;
// With this much work for each thread, a step keeps the whole team busy.
constexpr double kLargeStepNs = 15000;
constexpr int kTasksPerThread = 4;  // In a wave: enough to even out the errors of the estimates.

// Steps that one thread runs in order.
struct Chain {
  absl::InlinedVector<int, 2> steps;
  int level = 0;
  double cost_ns = 0;
};
using Chains = absl::Span<const Chain>;

double CostOf(Chains chains) {
  return std::transform_reduce(chains.begin(), chains.end(), 0.0, std::plus(),
                               [](const Chain& chain) { return chain.cost_ns; });
}

class Scheduler {
 public:
  Scheduler(CpuExecutable& plan, int threads)
      : plan_(plan),
        threads_(threads),
        writers_(plan.buffers.size()),
        needed_by_(plan.steps.size(), -1),
        position_(plan.steps.size(), -1) {}

  void Run() {
    std::vector<int> small;
    for (int index = 0; index < std::ssize(plan_.steps); ++index) {
      Step& step = plan_.steps[index];
      const double shares = step.cost_ns < kMinSplitNs ? 1 : step.cost_ns / kMinShareNs;
      step.threads = static_cast<int>(std::min<double>(step.threads, shares));
      for (const int buffer : step.writes) writers_[buffer].push_back(index);
      if (step.threads == 1 || step.cost_ns < kLargeStepNs * threads_) {
        small.push_back(index);
        continue;
      }
      const std::vector<Chain> aside = SetAside(small, index);
      AddSmallSteps(small);
      AddLargeStep(index, aside);
      small.clear();
    }
    AddSmallSteps(small);
    std::vector<Step> ordered;
    ordered.reserve(order_.size());
    for (const int index : order_) {
      plan_.uses_threads |= plan_.steps[index].threads > 1;
      ordered.push_back(std::move(plan_.steps[index]));
    }
    plan_.steps = std::move(ordered);
    plan_.uses_threads |= plan_.branches();
  }

 private:
  void AddTask(absl::Span<const int> steps, double seat) {
    const int begin = static_cast<int>(order_.size());
    order_.insert(order_.end(), steps.begin(), steps.end());
    plan_.tasks.push_back({.steps = {begin, static_cast<int>(order_.size())}, .seat = seat});
    ++plan_.waves.back().end;
  }

  void BeginWave() {
    const int task = static_cast<int>(plan_.tasks.size());
    plan_.waves.push_back({task, task});
  }

  void AddSerial(int step) {
    BeginWave();
    AddTask({step}, Task::kCaller);
  }

  template <typename Visit>
  void ForEachSource(int step, Visit visit) const {
    for (const int buffer : plan_.steps[step].reads) std::ranges::for_each(writers_[buffer], visit);
  }

  // A step continues a chain if it is the only reader of the only step that it waits for.
  std::vector<Chain> FindChains(absl::Span<const int> steps) {
    std::vector<BufferIds> sources(steps.size());
    std::vector<int> readers(steps.size());
    for (int local = 0; local < std::ssize(steps); ++local) {
      position_[steps[local]] = local;
      ForEachSource(steps[local], [&](int source) {
        if (position_[source] >= 0) sources[local].push_back(position_[source]);
      });
      SortDistinct(sources[local]);
      for (const int source : sources[local]) ++readers[source];
    }
    std::vector<Chain> chains;
    std::vector<size_t> chain_of(steps.size());
    for (int local = 0; local < std::ssize(steps); ++local) {
      position_[steps[local]] = -1;
      const BufferIds& list = sources[local];
      if (list.size() == 1 && readers[list[0]] == 1) {
        chain_of[local] = chain_of[list[0]];
      } else {
        int level = 0;
        for (const int source : list) level = std::max(level, chains[chain_of[source]].level + 1);
        chain_of[local] = chains.size();
        chains.push_back({.level = level});
      }
      chains[chain_of[local]].steps.push_back(steps[local]);
      chains[chain_of[local]].cost_ns += plan_.steps[steps[local]].cost_ns;
    }
    std::ranges::sort(chains, {},
                      [](const Chain& chain) { return std::pair(chain.level, chain.steps[0]); });
    return chains;
  }

  // Joins neighbours until each is worth handing over, and there are few for each thread.
  std::vector<Chain> Bundle(Chains chains) const {
    const double wanted_ns = std::max(kHandOverNs, CostOf(chains) / (kTasksPerThread * threads_));
    std::vector<Chain> bundles;
    for (const Chain& chain : chains) {
      if (bundles.empty() || bundles.back().cost_ns + chain.cost_ns / 2 > wanted_ns)
        bundles.emplace_back();
      Chain& bundle = bundles.back();
      bundle.steps.insert(bundle.steps.end(), chain.steps.begin(), chain.steps.end());
      bundle.cost_ns += chain.cost_ns;
    }
    return bundles;
  }

  double TimeOn(int threads, const Chain& chain) const {
    double time_ns = 0;
    for (const int index : chain.steps) {
      const Step& step = plan_.steps[index];
      const int used = std::min(threads, step.threads);
      time_ns += step.cost_ns / used + (used > 1 ? kSplitNs : 0);
    }
    return time_ns;
  }

  double TimeInARow(Chains chains) const {
    double time_ns = 0;
    for (const Chain& chain : chains) time_ns += TimeOn(threads_, chain);
    return time_ns;
  }

  // Side by side, each chain splits its steps over its own share of the team.
  int ShareOf(const Chain& chain, double total_ns) const {
    return std::max(1, static_cast<int>(std::lround(threads_ * chain.cost_ns / total_ns)));
  }

  bool PaysSideBySide(Chains chains) const {
    if (chains.size() < 2) return false;
    const double total_ns = CostOf(chains);
    double time_ns = total_ns / threads_;
    for (const Chain& chain : chains)
      time_ns = std::max(time_ns, TimeOn(ShareOf(chain, total_ns), chain));
    return time_ns + kHandOverNs < TimeInARow(chains);
  }

  void AddSideBySide(Chains chains) {
    const double total_ns = CostOf(chains);
    double before_ns = 0;
    BeginWave();
    for (const Chain& chain : Bundle(chains)) {
      const int share = ShareOf(chain, total_ns);
      for (const int index : chain.steps)
        plan_.steps[index].threads = std::min(plan_.steps[index].threads, share);
      const double middle = (before_ns + chain.cost_ns / (2 * share)) / total_ns;
      AddTask(chain.steps, before_ns == 0 ? Task::kCaller : middle);
      before_ns += chain.cost_ns;
    }
  }

  void AddSmallSteps(absl::Span<const int> steps) {
    const std::vector<Chain> chains = threads_ > 1 ? FindChains(steps) : std::vector<Chain>();
    std::vector<Chains> levels;
    for (size_t begin = 0, end = 0; begin < chains.size(); begin = end) {
      while (end < chains.size() && chains[end].level == chains[begin].level) ++end;
      levels.push_back(absl::MakeSpan(chains).subspan(begin, end - begin));
    }
    if (std::ranges::none_of(levels, [&](Chains level) { return PaysSideBySide(level); })) {
      // The given order keeps fewer values alive.
      for (const int index : steps) AddSerial(index);
      return;
    }
    for (const Chains level : levels) {
      if (PaysSideBySide(level)) {
        AddSideBySide(level);
        continue;
      }
      for (const Chain& chain : level) {
        for (const int index : chain.steps) AddSerial(index);
      }
    }
  }

  // Takes out of `small` the steps that `large` does not need, if to wait for them would leave
  // threads idle for longer than it takes to hand them over.
  std::vector<Chain> SetAside(std::vector<int>& small, int large) {
    const auto need = [&](int source) { needed_by_[source] = large; };
    const auto unneeded = [&](int step) { return needed_by_[step] != large; };
    ForEachSource(large, need);
    for (size_t i = small.size(); i-- > 0;) {
      if (!unneeded(small[i])) ForEachSource(small[i], need);
    }
    std::vector<int> others;
    std::ranges::copy_if(small, std::back_inserter(others), unneeded);
    const std::vector<Chain> chains = FindChains(others);
    if (TimeInARow(chains) - CostOf(chains) / threads_ <= kHandOverNs) return {};
    std::erase_if(small, unneeded);
    return Bundle(chains);
  }

  // The caller, in the lowest seat, is the last to get one of the tasks beside it.
  void AddLargeStep(int large, Chains aside) {
    AddSerial(large);
    const auto count = static_cast<double>(aside.size());
    for (size_t i = 0; i < aside.size(); ++i)
      AddTask(aside[i].steps, 1 - (static_cast<double>(i) + 0.5) / (count + 1));
  }

  CpuExecutable& plan_;
  int threads_;
  std::vector<BufferIds> writers_;  // For each buffer, the steps that write it.
  std::vector<int> needed_by_;      // For each step, the latest large one that is known to need it.
  std::vector<int> position_;       // For each step, among those that FindChains is looking at.
  std::vector<int> order_;
};

}  // namespace

void Schedule(CpuExecutable& plan, int threads) { Scheduler(plan, threads).Run(); }

}  // namespace flatgrad::cpu

// Groups a plan's steps into tasks and waves.
#include <algorithm>

#include "backends/cpu/plans/passes.h"
#include "base/joined.h"

namespace flatgrad::cpu {
namespace {

// A fork and join takes 1 to 2 us, and moving data between cores as much again.
constexpr double kMinGainNs = 4000;
// With this much work for each thread, a step loses little by running alone.
constexpr double kLargeStepNs = 15000;

class Scheduler {
 public:
  Scheduler(CpuExecutable& plan, int threads)
      : plan_(plan), threads_(threads), writers_(plan.buffers.size()) {}

  void Run() {
    const int count = static_cast<int>(plan_.steps.size());
    int begin = 0;
    for (int index = 0; index < count; ++index) {
      Step& step = plan_.steps[index];
      step.splits &= step.cost_ns >= 2 * kMinGainNs;
      for (const int buffer : step.writes) writers_[buffer].push_back(index);
      if (!step.splits || step.cost_ns < kLargeStepNs * threads_) continue;
      AddSmallSteps({begin, index});
      AddSerial(index);
      begin = index + 1;
    }
    AddSmallSteps({begin, count});
    std::vector<Step> ordered;
    ordered.reserve(count);
    for (const int index : order_) {
      plan_.uses_threads |= plan_.steps[index].splits;
      ordered.push_back(std::move(plan_.steps[index]));
    }
    plan_.steps = std::move(ordered);
  }

 private:
  struct Chain {
    absl::InlinedVector<int, 2> steps;
    int level = 0;
    double cost_ns = 0;
  };

  void AddSerial(int step) {
    const int position = static_cast<int>(order_.size());
    if (plan_.waves.empty() || plan_.waves.back().size() > 1) {
      const int task = static_cast<int>(plan_.tasks.size());
      plan_.waves.push_back({task, task + 1});
      plan_.tasks.push_back({position, position});
    }
    order_.push_back(step);
    ++plan_.tasks.back().end;
  }

  void AddParallel(absl::Span<const Chain> chains) {
    const int first = static_cast<int>(plan_.tasks.size());
    for (const Chain& chain : chains) {
      const int position = static_cast<int>(order_.size());
      order_.insert(order_.end(), chain.steps.begin(), chain.steps.end());
      plan_.tasks.push_back({position, static_cast<int>(order_.size())});
    }
    plan_.waves.push_back({first, static_cast<int>(plan_.tasks.size())});
    plan_.uses_threads = true;
  }

  // A step continues a chain if it is the only reader of the only step that it waits for.
  std::vector<Chain> FindChains(Range range) const {
    std::vector<BufferIds> sources(range.size());
    std::vector<int> readers(range.size());
    for (int index = range.begin; index < range.end; ++index) {
      BufferIds& list = sources[index - range.begin];
      for (const int buffer : plan_.steps[index].reads) {
        for (const int writer : writers_[buffer]) {
          if (writer >= range.begin) list.push_back(writer - range.begin);
        }
      }
      SortDistinct(list);
      for (const int source : list) ++readers[source];
    }
    std::vector<Chain> chains;
    std::vector<size_t> chain_of(range.size());
    for (int local = 0; local < range.size(); ++local) {
      const BufferIds& list = sources[local];
      if (list.size() == 1 && readers[list[0]] == 1) {
        chain_of[local] = chain_of[list[0]];
      } else {
        int level = 0;
        for (const int source : list) level = std::max(level, chains[chain_of[source]].level + 1);
        chain_of[local] = chains.size();
        chains.push_back({.level = level});
      }
      chains[chain_of[local]].steps.push_back(range.begin + local);
      chains[chain_of[local]].cost_ns += plan_.steps[range.begin + local].cost_ns;
    }
    std::ranges::sort(chains, {},
                      [](const Chain& chain) { return std::pair(chain.level, chain.steps[0]); });
    return chains;
  }

  // Whether chains finish sooner side by side than in a row, where each step may still split.
  bool PaysSideBySide(absl::Span<const Chain> chains) const {
    double total = 0;
    double longest = 0;
    double in_a_row = 0;
    for (const Chain& chain : chains) {
      total += chain.cost_ns;
      longest = std::max(longest, chain.cost_ns);
      for (const int index : chain.steps) {
        const Step& step = plan_.steps[index];
        in_a_row += step.splits ? step.cost_ns / threads_ + kMinGainNs : step.cost_ns;
      }
    }
    return chains.size() > 1 && std::max(longest, total / threads_) + kMinGainNs < in_a_row;
  }

  void AddSmallSteps(Range range) {
    const std::vector<Chain> chains = threads_ > 1 ? FindChains(range) : std::vector<Chain>();
    std::vector<absl::Span<const Chain>> levels;
    for (size_t begin = 0, end = 0; begin < chains.size(); begin = end) {
      while (end < chains.size() && chains[end].level == chains[begin].level) ++end;
      levels.push_back(absl::MakeSpan(chains).subspan(begin, end - begin));
    }
    if (std::ranges::none_of(levels, [&](auto level) { return PaysSideBySide(level); })) {
      // The given order keeps fewer values alive.
      for (int index = range.begin; index < range.end; ++index) AddSerial(index);
      return;
    }
    for (const absl::Span<const Chain> level : levels) {
      if (PaysSideBySide(level)) {
        AddParallel(level);
        continue;
      }
      for (const Chain& chain : level) {
        for (const int index : chain.steps) AddSerial(index);
      }
    }
  }

  CpuExecutable& plan_;
  int threads_;
  std::vector<BufferIds> writers_;  // For each buffer, the steps that write it.
  std::vector<int> order_;
};

}  // namespace

void Schedule(CpuExecutable& plan, int threads) { Scheduler(plan, threads).Run(); }

}  // namespace flatgrad::cpu

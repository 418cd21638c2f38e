#include "runtime/execute/plans/plan_cache.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/team.h"
#include "base/threads.h"

namespace flatgrad::runtime {
namespace {

constexpr size_t kMaxPlans = 1024;  // Enough for the lengths that texts have.
// The latest two stay whatever they weigh, as for a full batch and a last one. The others may add
// so many bytes to those and to the weights: about 100 plans of a transformer with 30 layers.
constexpr size_t kPlansAlwaysKept = 2;
constexpr int64_t kMaxBytesOfOlderPlans = int64_t{128} << 20;

// Idle memory is freed once it is over twice what any of the latest plans needs, and this much
// more.
constexpr size_t kPlansThatKeepMemory = 8;
constexpr int64_t kSpareBytes = int64_t{16} << 20;

bool HaveSameGuards(const Plan& a, const Plan& b) {
  return std::ranges::equal(a.stages, b.stages, &Tensor::Identical, &Plan::EarlyStage::guard,
                            &Plan::EarlyStage::guard);
}

}  // namespace

bool AreInputsOf(const Plan& plan, absl::Span<const Tensor> inputs) {
  return std::ranges::equal(inputs, plan.input_types, {}, &Tensor::type) &&
         std::ranges::all_of(plan.input_guards, [&](const std::pair<int, Tensor>& guard) {
           return inputs[guard.first].Identical(guard.second);
         });
}

void PlanCache::Run(Caller& caller, Lease& lease, const ops::RunControl& control) {
  const auto fits = [&](const Plan& plan) { return caller.Fits(plan); };
  if (!(lease.entry && fits(lease.entry->plan)) && !Switch(lease, fits)) {
    Add(caller, lease, {}, control);
  } else if (!lease.entry->plan.stages.empty()) {
    const int threads = recipe_.backend->device() == nullptr ? ArenaThreads() : 1;
    return Team::With(threads, [&](Team&) {  // All stages share one fork.
      RunStages(caller, lease, control);
      caller.Run(lease);
    });
  }
  caller.Run(lease);
}

// Leaves the plan whose guards are those that the stages gave.
void PlanCache::RunStages(const Caller& caller, Lease& lease, const ops::RunControl& control) {
  RunMemory& memory = *lease.memory;
  caller.Feed(*recipe_.backend, memory);
  for (size_t at = 0;; ++at) {
    at = lease.run->RunStages(at, memory, control);
    if (at == lease.entry->plan.stages.size()) return;
    const std::shared_ptr<const Entry> left = lease.entry;
    const auto& stage = left->plan.stages[at].stage;
    const Tensor seen = GuardOf(*stage, memory);
    const auto goes_on = [&](const Plan& plan) {
      return at < plan.stages.size() && plan.stages[at].stage == stage &&
             plan.stages[at].guard.Identical(seen) && caller.Fits(plan);
    };
    if (Switch(lease, goes_on)) continue;
    std::vector<Plan::EarlyStage> done = left->plan.stages;
    done.resize(at + 1);
    done.back().guard = seen.Clone();
    return Add(caller, lease, done, control);
  }
}

void PlanCache::Release(Lease& lease) {
  {
    const std::lock_guard lock(mutex_);
    if (lease.run) lease.entry->idle.push_back(std::move(lease.run));
    if (lease.memory) idle_memory_.push_back(std::move(lease.memory));
    DropOversizedMemory();
  }
  lease.entry = nullptr;
}

std::shared_ptr<const Plan> PlanCache::PlanFor(const Caller& caller) {
  Lease lease;
  if (!Switch(lease, [&](const Plan& plan) { return caller.Fits(plan); })) {
    Add(caller, lease, {}, {});
  }
  std::shared_ptr<const Plan> plan(lease.entry, &lease.entry->plan);
  Release(lease);
  return plan;
}

bool PlanCache::Switch(Lease& lease, Accept accept) {
  const std::shared_ptr<Entry> left = std::move(lease.entry);  // It may be freed, after the lock.
  {
    const std::lock_guard lock(mutex_);
    if (lease.run) left->idle.push_back(std::move(lease.run));
    const auto found =
        std::ranges::find_if(entries_, [&](const auto& entry) { return accept(entry->plan); });
    if (found == entries_.end()) return false;
    std::rotate(entries_.begin(), found, found + 1);
    lease.entry = entries_.front();
    if (!lease.memory) lease.memory = TakeMemory(lease.entry->plan.working_bytes);
    if (!lease.entry->idle.empty()) {
      lease.run = std::move(lease.entry->idle.back());
      lease.entry->idle.pop_back();
      return true;
    }
  }
  const std::shared_ptr<Entry> entry = std::move(lease.entry);  // The next line may refuse.
  lease.run = std::make_unique<StagedRun>(entry->plan);
  lease.entry = entry;
  return true;
}

// Compiles without the lock, so that other threads keep running. That runs all early stages.
void PlanCache::Add(const Caller& caller, Lease& lease, absl::Span<const Plan::EarlyStage> done,
                    const ops::RunControl& control) {
  const bool had_memory = lease.memory != nullptr;
  if (!had_memory) lease.memory = std::make_unique<RunMemory>();
  const auto entry = std::make_shared<Entry>(
      Entry{Compile(recipe_, caller.Inputs(), *lease.memory, done, control)});
  lease.run = std::make_unique<StagedRun>(entry->plan);
  lease.entry = entry;

  std::vector<std::shared_ptr<Entry>> dropped;  // They are freed after the lock.
  const std::lock_guard lock(mutex_);
  if (!had_memory && !idle_memory_.empty()) {
    std::unique_ptr<RunMemory> idle = TakeMemory(entry->plan.working_bytes);
    if (!entry->plan.stages.empty()) idle->slots.swap(lease.memory->slots);
    lease.memory = std::move(idle);
  }
  const auto twin = std::ranges::find_if(entries_, [&](const auto& other) {
    return caller.Fits(other->plan) && HaveSameGuards(other->plan, entry->plan);
  });
  if (twin != entries_.end()) {
    dropped.push_back(*twin);
    entries_.erase(twin);
  }
  entries_.insert(entries_.begin(), entry);
  for (const size_t kept = PlansWithinBound(); entries_.size() > kept; entries_.pop_back()) {
    dropped.push_back(entries_.back());
  }
}

// The smallest that is large enough, or else the largest. So short calls leave it to a long one.
std::unique_ptr<RunMemory> PlanCache::TakeMemory(int64_t bytes) {
  if (idle_memory_.empty()) return std::make_unique<RunMemory>();
  if (idle_memory_.size() > 1) {
    const auto misfit = [&](const std::unique_ptr<RunMemory>& memory) {
      const int64_t spare = memory->bytes() - bytes;
      return std::pair(spare < 0, std::abs(spare));
    };
    // From the end, where the one that was used last lies.
    std::iter_swap(std::ranges::min_element(idle_memory_.rbegin(), idle_memory_.rend(), {}, misfit),
                   idle_memory_.rbegin());
  }
  std::unique_ptr<RunMemory> memory = std::move(idle_memory_.back());
  idle_memory_.pop_back();
  return memory;
}

size_t PlanCache::PlansWithinBound() const {
  const size_t most = std::min(entries_.size(), kMaxPlans);
  if (most <= kPlansAlwaysKept) return most;
  absl::flat_hash_set<const void*> counted;
  int64_t bytes = 0;
  for (size_t index = 0; index < most; ++index) {
    for (const Burden& burden : entries_[index]->plan.burdens) {
      if (counted.insert(burden.identity).second && index >= kPlansAlwaysKept)
        bytes += burden.bytes;
    }
    if (bytes > kMaxBytesOfOlderPlans) return index;
  }
  return most;
}

void PlanCache::DropOversizedMemory() {
  int64_t needed = 0;
  for (const auto& entry : absl::MakeSpan(entries_).subspan(0, kPlansThatKeepMemory)) {
    needed = std::max(needed, entry->plan.working_bytes);
  }
  std::erase_if(idle_memory_,
                [&](const auto& memory) { return memory->bytes() > 2 * needed + kSpareBytes; });
}

}  // namespace flatgrad::runtime

#include "runtime/execute/plans/plan_cache.h"

#include <algorithm>

namespace flatgrad::runtime {
namespace {

constexpr size_t kMaxPlans = 128;  // Enough for the lengths that sentences have.
// Plans are small, but each idle run holds an arena. Only the latest plans keep theirs.
constexpr size_t kMaxPlansWithArenas = 4;
constexpr int kMaxGuesses = 4;  // After so many wrong plans, compiling is the cheaper way.

bool RunOn(PlanCache::Caller& caller, PlanCache::Lease& lease) {
  if (!lease.run) lease.run = std::make_unique<PlanRun>(lease.entry->plan);
  return caller.Run(lease);
}

bool GuardsStartWith(const Plan& plan, absl::Span<const Tensor> values) {
  return std::ranges::equal(absl::MakeConstSpan(plan.result_guards).subspan(0, values.size()),
                            values, &Tensor::Identical);
}

}  // namespace

void PlanCache::Run(Caller& caller, Lease& lease, const ops::RunControl& control) {
  if (!lease.entry || !caller.Fits(lease.entry->plan)) {
    Release(lease);
    lease = Find([&](const Plan& plan) { return caller.Fits(plan); });
  }
  if (lease.entry && (lease.entry->plan.result_guards.empty() ? RunOn(caller, lease)
                                                              : RunGuarded(caller, lease))) {
    return;
  }
  Release(lease);
  lease = Add(caller, control);
  if (!RunOn(caller, lease)) {
    RefuseWith(absl::StatusCode::kAborted, "a value that decides a shape changed during the run");
  }
}

// A run of the wrong plan tells the true value of one more guard, which leads to the next plan.
bool PlanCache::RunGuarded(Caller& caller, Lease& lease) {
  for (int guess = 0; guess < kMaxGuesses && lease.entry; ++guess) {
    try {
      if (RunOn(caller, lease)) return true;
    } catch (const Refusal& refusal) {
      // A plan whose shapes came from other data may also fail where the right plan would not.
      if (absl::IsCancelled(refusal.status)) throw;
      return false;
    }
    const std::vector<Tensor> seen = lease.run->GuardsSeen();
    Release(lease);
    lease =
        Find([&](const Plan& plan) { return caller.Fits(plan) && GuardsStartWith(plan, seen); });
  }
  return false;
}

void PlanCache::Release(Lease& lease) {
  if (lease.run) {
    const std::lock_guard lock(mutex_);
    lease.entry->idle.push_back(std::move(lease.run));
  }
  lease.entry = nullptr;
}

std::shared_ptr<const Plan> PlanCache::PlanFor(const Caller& caller) {
  Lease lease = Find([&](const Plan& plan) { return caller.Fits(plan); });
  if (!lease.entry) lease = Add(caller, {});
  return {lease.entry, &lease.entry->plan};
}

PlanCache::Lease PlanCache::Find(absl::FunctionRef<bool(const Plan&)> accept) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find_if(entries_, [&](const auto& entry) { return accept(entry->plan); });
  if (found == entries_.end()) return {};
  MoveToFront(found);
  Lease lease{entries_.front()};
  if (!lease.entry->idle.empty()) {
    lease.run = std::move(lease.entry->idle.back());
    lease.entry->idle.pop_back();
  }
  return lease;
}

// Compiles without the lock, so that other threads keep running.
PlanCache::Lease PlanCache::Add(const Caller& caller, const ops::RunControl& control) {
  auto entry =
      std::make_shared<Entry>(Entry{Compile(recipe_, caller.Inputs(), constants_, control)});
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const auto& other) {
    return caller.Fits(other->plan) && GuardsStartWith(other->plan, entry->plan.result_guards);
  });
  if (entries_.size() == kMaxPlans) entries_.pop_back();
  entries_.push_back(entry);
  MoveToFront(entries_.end() - 1);
  return {std::move(entry)};
}

void PlanCache::MoveToFront(std::vector<std::shared_ptr<Entry>>::iterator entry) {
  if (entry == entries_.begin()) return;
  std::rotate(entries_.begin(), entry, entry + 1);
  if (entries_.size() > kMaxPlansWithArenas) entries_[kMaxPlansWithArenas]->idle.clear();
}

}  // namespace flatgrad::runtime

#include "tests/fuzz/bounds.h"

#include <sys/time.h>

#include <csignal>
#include <cstdlib>
#include <new>

#include "backends/cpu/plans/executable.h"
#include "base/refusal.h"
#include "runtime/compile/plan.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the tools' own names.
extern "C" {

const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32:quarantine_size_mb=32:"
         "malloc_context_size=8:detect_stack_use_after_return=0:handle_abort=1";
}
const char* __ubsan_default_options() { return "print_stacktrace=1"; }

// The linker puts this before PlanRun's constructor, which every plan passes: those of folded
// constants, of shapes and of loop bodies too. So a huge plan is still made and verified.
void __real__ZN8flatgrad7runtime7PlanRunC1ERKNS0_4PlanE(void*, const flatgrad::runtime::Plan&);
void __wrap__ZN8flatgrad7runtime7PlanRunC1ERKNS0_4PlanE(void* execution,
                                                        const flatgrad::runtime::Plan& plan) {
  constexpr double kMaxCostNs = 500'000;  // The sanitizers make it about a hundred times that.
  double cost_ns = 0;
  for (const auto& step : dynamic_cast<const flatgrad::cpu::CpuExecutable&>(*plan.executable).steps)
    cost_ns += step.cost_ns;
  flatgrad::Require(cost_ns <= kMaxCostNs, "the plan is too long to fuzz");
  __real__ZN8flatgrad7runtime7PlanRunC1ERKNS0_4PlanE(execution, plan);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

// ASan's own operator aborts where the standard one throws.
void* operator new(size_t bytes) {
  void* block = std::malloc(bytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }

namespace flatgrad::testing {
namespace {

std::atomic<bool> cancelled;

// libFuzzer counts only wall time. With this, a limit on CPU time ends it in good order.
const auto kOnCpuLimit = std::signal(SIGXCPU, [](int) { std::raise(SIGUSR1); });
const auto kOnTimer = std::signal(SIGVTALRM, [](int) { cancelled = true; });

}  // namespace

ops::RunControl BoundedControl() {
  const itimerval second = {.it_value = {.tv_sec = 1}};
  setitimer(ITIMER_VIRTUAL, &second, nullptr);
  cancelled = false;
  return {.cancelled = &cancelled, .max_iterations = 24};
}

}  // namespace flatgrad::testing

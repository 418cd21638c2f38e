// These run only under AddressSanitizer: ./dev sanitize.
#include "backends/cpu/plans/guard_zones.h"

#include <gtest/gtest.h>

#include "backends/cpu/cpu.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "tests/support/checks.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER

namespace flatgrad::testing {
namespace {

constexpr int64_t kBytes = 128;  // Of each tensor and scratch: whole lines, so no padding helps.

using Visit = std::function<void(int64_t, const cpu::KernelCall&)>;

struct Link {
  const Visit* visit;
  int64_t place;

  const char* name() const { return "link"; }
  Attrs Parameters() const { return {{"place", place}}; }
  ops::Types Infer(ops::TypeSpan inputs) const { return {inputs[0]}; }
};

// Runs a chain of four kernels, which call `visit` with their place in it.
void RunChain(const Visit& visit) {
  cpu::Lowerings lowerings;
  lowerings.Add<Link>({.lower = [](const Link& link, const cpu::KernelSpec&) {
    return cpu::Kernel{
        std::bind_front(*link.visit, link.place),
        {.scratch_bytes = kBytes, .thread_scratch_bytes = (link.place + 1) * kBytes}};
  }});
  const auto registry = std::make_shared<ops::OpRegistry>(&ops::BuiltinOps());
  registry->Add({.name = "link",
                 .inputs = {"x"},
                 .attrs = {{"place", 0}},
                 .expand = ops::Expansion(std::function([&](const ops::Call& call) {
                   return ops::EmitPrimitive(ops::Primitive::Of(Link{&visit, call.Int("place")}),
                                             call.inputs());
                 }))});
  GraphBuilder builder;
  std::string value = builder.Input("x");
  for (int place = 0; place < 4; ++place) {
    value = builder.Apply("link", {value}, "", {{"place", place}});
  }
  builder.Output(value);
  Graph graph = Built(std::move(builder));
  graph.custom_ops = registry;
  RunPlan(graph, {{"x", Tensor::Zeros({kFloat32, {kBytes / 4}})}}, cpu::CpuBackend(lowerings));
}

void ExpectOpenExactly(const std::byte* start, int64_t bytes) {
  EXPECT_EQ(__asan_region_is_poisoned(const_cast<std::byte*>(start), bytes), nullptr);
  EXPECT_TRUE(__asan_address_is_poisoned(start - 1));
  EXPECT_TRUE(__asan_address_is_poisoned(start + bytes));
}

TEST(GuardZones, LeaveOpenJustWhatTheRunningStepDeclares) {
  std::vector<const std::byte*> earlier;
  int closed = 0;
  RunChain([&](int64_t place, const cpu::KernelCall& call) {
    const std::vector<const std::byte*> own = {call.inputs[0], call.outputs[0], call.scratch};
    for (const std::byte* buffer : own) ExpectOpenExactly(buffer, kBytes);
    call.workers.For(
        1, [&](int64_t, std::byte* scratch) { ExpectOpenExactly(scratch, (place + 1) * kBytes); });
    for (const std::byte* buffer : earlier) {
      if (std::ranges::count(own, buffer) > 0) continue;
      EXPECT_TRUE(__asan_address_is_poisoned(buffer));
      ++closed;
    }
    earlier = {call.scratch, call.outputs[0]};
    if (place > 0) earlier.push_back(call.inputs[0]);
  });
  EXPECT_GT(closed, 0);
}

TEST(GuardZones, ReportAKernelThatWritesOneByteTooMany) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(RunChain([](int64_t place, const cpu::KernelCall& call) {
                 if (place == 1) call.outputs[0][kBytes] = {};
               }),
               "use-after-poison");
}

}  // namespace
}  // namespace flatgrad::testing

#endif

// These run only under AddressSanitizer: ./dev sanitize.
#include "backends/cpu/plans/guard_zones.h"

#include <gtest/gtest.h>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "tests/support/checks.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER

namespace flatgrad::testing {
namespace {

constexpr int64_t kBytes = 128;  // Of each tensor and scratch: whole lines, so no padding helps.

// Runs a chain of four kernels, which call `visit` with their place in it.
void RunChain(const std::function<void(int64_t, const ops::KernelCall&)>& visit) {
  struct Link : ops::Primitive {
    std::function<void(int64_t, const ops::KernelCall&)> visit;
  };
  const auto make_kernel = [](const ops::KernelSpec& spec) {
    const int64_t place = spec.attrs.at("place").AsInt();
    return ops::Kernel{
        .run = std::bind_front(static_cast<const Link*>(spec.primitive)->visit, place),
        .scratch_bytes = kBytes,
        .thread_scratch_bytes = (place + 1) * kBytes};
  };
  const Link link{{"link", make_kernel}, visit};
  const auto registry = std::make_shared<ops::OpRegistry>(&ops::BuiltinOps());
  registry->Add({.name = "link",
                 .inputs = {"x"},
                 .attrs = {{"place", 0}},
                 .expand = ops::Expansion(std::function([&](const ops::Call& call) {
                   return ops::Emit(link, call.inputs(), {call[0].type()}, call.attrs());
                 }))});
  GraphBuilder builder;
  std::string value = builder.Input("x");
  for (int place = 0; place < 4; ++place) {
    value = builder.Apply("link", {value}, "", {{"place", place}});
  }
  builder.Output(value);
  Graph graph = Built(std::move(builder));
  graph.custom_ops = registry;
  RunPlan(graph, {{"x", Tensor::Zeros({kFloat32, {kBytes / 4}})}});
}

void ExpectOpenExactly(const std::byte* start, int64_t bytes) {
  EXPECT_EQ(__asan_region_is_poisoned(const_cast<std::byte*>(start), bytes), nullptr);
  EXPECT_TRUE(__asan_address_is_poisoned(start - 1));
  EXPECT_TRUE(__asan_address_is_poisoned(start + bytes));
}

TEST(GuardZones, LeaveOpenJustWhatTheRunningStepDeclares) {
  std::vector<const std::byte*> earlier;
  int closed = 0;
  RunChain([&](int64_t place, const ops::KernelCall& call) {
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
  EXPECT_DEATH(RunChain([](int64_t place, const ops::KernelCall& call) {
                 if (place == 1) call.outputs[0][kBytes] = {};
               }),
               "use-after-poison");
}

}  // namespace
}  // namespace flatgrad::testing

#endif

#include "tests/backends/cuda/helpers.h"

#include <set>

#include "absl/strings/match.h"
#include "backends/reference/reference.h"

namespace flatgrad::testing {
namespace {

using cuda::Buffer;
using cuda::GpuExecutable;
using cuda::Touch;

// For each step, all that have ended before it starts. It reads only streams, waits and sequences.
std::vector<std::set<int>> EndedBefore(const GpuExecutable& plan) {
  std::vector<std::set<int>> before(plan.list.steps.size());
  std::vector<std::set<int>> by_end_of(plan.launches.size());
  std::set<int> earlier_segments;
  for (const cuda::Segment& segment : plan.segments) {
    std::map<int, int> tails;
    std::set<int> all = earlier_segments;
    for (int index = segment.begin; index < segment.end; ++index) {
      const cuda::Launch& launch = plan.launches[index];
      std::set<int> ended = earlier_segments;
      std::vector<int> sources = launch.waits;
      if (tails.contains(launch.stream)) sources.push_back(tails[launch.stream]);
      tails[launch.stream] = index;
      for (const int source : sources)
        ended.insert(by_end_of[source].begin(), by_end_of[source].end());
      by_end_of[index] = ended;
      for (const std::vector<int>& sequence : launch.steps) {
        for (auto step = sequence.begin(); step != sequence.end(); ++step) {
          before[*step] = ended;
          before[*step].insert(sequence.begin(), step);
          by_end_of[index].insert(*step);
          all.insert(*step);
        }
      }
    }
    if (segment.host_launch) {
      const int step = plan.launches[*segment.host_launch].steps[0][0];
      before[step] = all;
      all.insert(step);
    }
    earlier_segments = std::move(all);
  }
  return before;
}

void ExpectNoRace(const GpuExecutable& plan) {
  const std::vector<std::set<int>> before = EndedBefore(plan);
  const auto& [steps, buffers] = std::tie(plan.list.steps, plan.list.buffers);
  for (int later = 0; later < std::ssize(steps); ++later) {
    for (int earlier = 0; earlier < later; ++earlier) {
      if (before[later].contains(earlier)) continue;
      for (const Touch& a : steps[earlier].touches()) {
        for (const Touch& b : steps[later].touches()) {
          const Buffer& x = plan.list.buffers[a.place.buffer];
          const Buffer& y = plan.list.buffers[b.place.buffer];
          const bool overlap = x.kind == Buffer::kArena && y.kind == Buffer::kArena &&
                               x.place < y.place + y.bytes && y.place < x.place + x.bytes;
          const bool races = &x == &y ? (a.writes && b.reads) || (a.reads && b.writes)
                                      : overlap && !before[earlier].contains(later);
          ASSERT_FALSE(races) << steps[earlier].label << " and " << steps[later].label;
        }
      }
    }
  }
  for (const Buffer& buffer : buffers) {
    if (buffer.kind == Buffer::kArena) {
      EXPECT_LE(buffer.place + buffer.bytes, plan.arena_bytes);
    }
  }
}

// libm's reduction of a huge angle is the one thing that needs memory, and less than this.
void ExpectNoSpills(const GpuExecutable& plan) {
  const cuda::Gpu::Scope scope(*plan.settings.gpu);
  for (const cuda::Launch& launch : plan.launches) {
    if (launch.kernel == nullptr) continue;
    int bytes = 0;
    cuda::Must(cuda::Driver().cuFuncGetAttribute(&bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
                                                 launch.kernel),
               "it was tested");
    EXPECT_LE(bytes, 40) << plan.FirstStep(launch).label;
  }
}

}  // namespace

Graph GpuTest::Finish(GraphBuilder::Names outputs, bool gradient) {
  for (const absl::string_view output : outputs) builder_.Output(output);
  const Graph graph = Built(std::exchange(builder_, GraphBuilder()));
  return gradient ? GradientGraph(graph, fed_) : graph;
}

void GpuTest::Start(const Graph& graph, int64_t memory_limit) {
  session_ = nullptr;
  backend_ = std::make_unique<cuda::GpuBackend>(settings_);
  session_ = OrRefuse(runtime::Session::Create(std::make_shared<Graph>(graph), graph.outputs, {},
                                               memory_limit, *backend_));
}

std::vector<Tensor> GpuTest::InputsFrom(const NamedTensors& fed) const {
  std::vector<Tensor> inputs;
  for (const Leaf* leaf : session_->inputs())
    inputs.push_back(fed.at(session_->graph().NameOf(leaf->value)));
  return inputs;
}

std::vector<Tensor> GpuTest::Run(const NamedTensors& fed) const {
  std::vector<Tensor> outputs;
  OrRefuse(session_->Run(InputsFrom(fed), outputs));
  return outputs;
}

const GpuExecutable& GpuTest::PlanFor(const NamedTensors& fed) const {
  return dynamic_cast<const GpuExecutable&>(
      *OrRefuse(session_->PlanFor(InputsFrom(fed)))->executable);
}

const GpuExecutable& GpuTest::Check(const Graph& graph, const NamedTensors& fed, double tolerance) {
  Start(graph);
  const std::vector<Tensor> want = RunPlan(graph, fed, reference::ReferenceBackend());
  const std::vector<Tensor> first = Run(fed);
  const std::vector<Tensor> replayed = Run(fed);
  for (size_t index = 0; index < want.size(); ++index) {
    EXPECT_TRUE(
        Close(first[index], want[index], std::max(tolerance, 5 * ToleranceOf(want[index].dtype()))))
        << "output " << index;
    EXPECT_TRUE(replayed[index].Identical(first[index])) << "output " << index;
  }
  const GpuExecutable& plan = PlanFor(fed);
  ExpectNoRace(plan);
  ExpectNoSpills(plan);
  return plan;
}

int StepsWith(const GpuExecutable& plan, absl::string_view text) {
  return static_cast<int>(std::ranges::count_if(plan.list.steps, [&](const cuda::Step& step) {
    return absl::StrContains(step.label, text);
  }));
}

}  // namespace flatgrad::testing

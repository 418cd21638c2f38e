// How long a text model takes to plan for a new sequence length, and whether that packs any weight
// again. Every input is fed as ones of shape [1, length].
#include <algorithm>
#include <cstdio>

#include "absl/container/flat_hash_set.h"
#include "backends/cpu/kernels/loop_meter.h"
#include "backends/cpu/plans/executable.h"
#include "base/refusal.h"
#include "io/models/model_file.h"
#include "runtime/compile/plan.h"
#include "runtime/execute/sessions/request.h"

namespace flatgrad::runtime {
namespace {

void Measure(const std::string& path) {
  Graph graph = OrRefuse(LoadGraph(path));
  std::vector<ValueId> outputs = graph.outputs;
  const Request request = RequestValues(std::move(graph), std::move(outputs));
  const auto session = OrRefuse(Session::Create(request.graph, request.results));
  absl::flat_hash_set<const std::byte*> seen;
  for (const Leaf& leaf : request.graph->leaves) seen.insert(leaf.data.data());
  for (const int64_t length : {32, 33, 7, 128, 61, 200, 2, 256, 17, 512, 1}) {
    std::vector<Tensor> inputs;
    for (const Leaf* leaf : session->inputs()) {
      inputs.push_back(
          Tensor::FromInts({leaf->dtype.value_or(kInt64), {1, length}}, Ints(length, 1)));
    }
    const int64_t start_ns = kernels::NowNs();
    const std::shared_ptr<const Plan> plan = OrRefuse(session->PlanFor(inputs));
    const auto elapsed_ms = static_cast<double>(kernels::NowNs() - start_ns) / 1e6;
    double new_bytes = 0;
    for (const Tensor& constant :
         dynamic_cast<const cpu::CpuExecutable&>(*plan->executable).constants) {
      if (seen.insert(constant.data()).second) new_bytes += static_cast<double>(constant.bytes());
    }
    std::printf("length %3d: planned in %6.2f ms, with %7.2f MB newly derived from constants\n",
                static_cast<int>(length), elapsed_ms, new_bytes / 1e6);
  }
}

}  // namespace
}  // namespace flatgrad::runtime

int main(int argc, char** argv) {
  const absl::Status status = flatgrad::GuardedStatus([&] {
    flatgrad::Require(argc == 2, "usage: replan_benchmark MODEL");
    flatgrad::runtime::Measure(argv[1]);
  });
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 2;
}

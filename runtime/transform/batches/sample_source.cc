#include "runtime/transform/batches/sample_source.h"

#include "runtime/transform/batches/samples_first.h"

namespace flatgrad::runtime {

Graph ForSamplesOf(const Graph& model, const SampleSource& data) {
  Graph graph = SamplesFirst(model);
  for (const auto& [name, array] : data.whole()) graph.FindLeaf(graph.Find(name))->data = array;
  return graph;
}

}  // namespace flatgrad::runtime

#include "runtime/train/records/checksums.h"

#include <numeric>

namespace flatgrad::runtime {
namespace {

// Enough pictures to decode side by side, and few enough to stay in the last cache.
constexpr int64_t kBytesHashedAtOnce = int64_t{8} << 20;

void AddNodes(const Graph& graph, Checksum& checksum) {
  for (const Node& node : graph.nodes) {
    checksum.AddWord(node.op);
    checksum.AddWord(node.attrs.ToString());
    for (const ValueIds* values : {&node.inputs, &node.outputs}) {
      checksum.AddWord(absl::StrCat(values->size()));
      for (const ValueId value : *values)
        checksum.AddWord(value == kNoValue ? "" : graph.NameOf(value));
    }
  }
}

}  // namespace

std::string FingerprintOfNodes(const Graph& graph) {
  Checksum checksum;
  AddNodes(graph, checksum);
  for (const Graph& function : graph.functions) AddNodes(function, checksum);
  return checksum.Text();
}

std::string FingerprintOfLeaves(const Graph& graph) {
  NamedTensors leaves;
  const auto add = [&](const Graph& scope, const std::string& prefix) {
    for (const Leaf& leaf : scope.leaves) {
      if (leaf.data) leaves[prefix + scope.NameOf(leaf.value)] = leaf.data;
    }
  };
  add(graph, "");
  for (const Graph& function : graph.functions) add(function, function.name + "()");
  return FingerprintOf(leaves);
}

std::string FingerprintOf(const NamedTensors& arrays) {
  Checksum checksum;
  for (const auto& [name, array] : arrays) {
    checksum.AddArray(name, array.type());
    checksum.Add(BytesOf(array));
  }
  return checksum.Text();
}

std::string FingerprintOf(const Dataset& data) {
  Checksum checksum;
  for (const auto& [name, array] : data.samples()) {
    const TensorType& type = array->type();
    checksum.AddArray(name, type);
    const int64_t count = type.shape.empty() ? 1 : data.size();
    const int64_t bytes = type.bytes() / count;
    std::vector<int64_t> samples(std::clamp<int64_t>(
        kBytesHashedAtOnce / (bytes + static_cast<int64_t>(sizeof(int64_t))), 1, count));
    Tensor rows = Tensor::Uninitialized(BatchType(type, std::ssize(samples)));
    for (int64_t first = 0; first < count; first += std::ssize(samples)) {
      samples.resize(std::min(std::ssize(samples), count - first));
      std::iota(samples.begin(), samples.end(), first);
      if (array->is_ragged()) rows.SetToZero();  // These may not fill it.
      array->Read(samples, rows.mutable_data());
      checksum.Add(BytesOf(rows).substr(0, samples.size() * bytes));
    }
  }
  for (const auto& [name, array] : data.whole()) {
    checksum.AddArray(name, array.type());
    checksum.Add(BytesOf(array));
  }
  return checksum.Text();
}

}  // namespace flatgrad::runtime

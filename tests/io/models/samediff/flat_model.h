// Writes SameDiff files for the tests, as its Java code does.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/models/samediff/file/container.h"

namespace flatgrad::importers::samediff {

using schema::OpType;
using schema::VarType;

struct TestVariable {
  std::string name;
  VarType kind = VarType::Array;
  DType dtype = kFloat64;
  Tensor values;
  std::vector<std::string> waits;
};

// The attributes are i, t, b and d (integers, reals, bools, dimensions), scalar, number, and any
// other for a property.
struct TestNode {
  std::string op;
  OpType type = OpType::Custom;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attrs attrs;
  std::vector<std::string> waits;
};

enum class Layout : uint8_t { kBigEndian, kColumnMajor, kPlain, kAppended };

struct FlatModel {
  std::vector<TestVariable> variables;
  std::vector<TestNode> nodes;
  std::vector<std::string> losses;
  std::string training;
  std::map<std::string, NamedTensors> updater_states;  // By variable, and then by key.

  void AddLeaf(const std::string& name, VarType kind, const Tensor& values);
  void AddInput(const std::string& name, DType dtype = kFloat64);
  // Lines such as "f t = switch x p i=3 ^awaited". An output is float64, or as in "p:bool".
  void AddNodes(absl::string_view text);

  // With kAppended the arrays are not in the FlatBuffer, but added to `appended`.
  std::string Bytes(Layout layout = Layout::kBigEndian, std::string* appended = nullptr) const;
  Graph Read() const;  // Throws a Refusal.
};

Graph ReadBytes(std::string bytes);
// By name. Throws a Refusal.
std::vector<Tensor> RunOutputs(Graph graph, const std::vector<std::string>& names,
                               const NamedTensors& fed = {});

}  // namespace flatgrad::importers::samediff

#include "tests/io/models/samediff/flat_model.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "io/files/raw_tensor.h"
#include "io/models/model_file.h"
#include "tests/fuzz/seeds.h"
#include "tests/support/checks.h"
#include "tests/support/sample.h"

namespace flatgrad::importers::samediff {
namespace {

using flatbuffers::Offset;

int8_t CodeOf(DType dtype) {
  constexpr DType kByCode[] = {kBool,  kBool,  kBool,  kFloat16, kBool,   kFloat32, kFloat64, kInt8,
                               kInt16, kInt32, kInt64, kUInt8,   kUInt16, kUInt32,  kUInt64};
  return static_cast<int8_t>(std::find(kByCode + 1, std::end(kByCode), dtype) - kByCode);
}

class Writer {
 public:
  Writer(const FlatModel& model, Layout layout, std::string* appended)
      : model_(model), layout_(layout), appended_(appended) {
    int id = 0;
    for (const TestNode& node : model.nodes) {
      ++id;
      for (int i = 0; i < std::ssize(node.outputs); ++i) ids_[node.outputs[i]] = {id, i};
    }
    for (const TestVariable& variable : model.variables) ids_.try_emplace(variable.name, ++id, 0);
  }

  std::string Write() {
    std::vector<Offset<schema::FlatVariable>> variables;
    for (const TestVariable& variable : model_.variables) variables.push_back(Write(variable));
    std::vector<Offset<schema::FlatNode>> nodes;
    for (const TestNode& node : model_.nodes) nodes.push_back(Write(node));
    std::ranges::reverse(nodes);  // Real files are in no order either.
    std::vector<Offset<schema::UpdaterState>> states;
    for (const auto& [variable, state] : model_.updater_states) {
      std::vector<Offset<flatbuffers::String>> keys;
      std::vector<Offset<schema::FlatArray>> arrays;
      for (const auto& [key, values] : state) {
        keys.push_back(out_.CreateString(key));
        arrays.push_back(Write(values));
      }
      states.push_back(schema::CreateUpdaterStateDirect(out_, variable.c_str(), &keys, &arrays));
    }
    const auto losses = Strings(model_.losses);
    out_.Finish(schema::CreateFlatGraphDirect(out_, &variables, &nodes, nullptr, nullptr, &losses,
                                              model_.training.c_str(), &states));
    return {reinterpret_cast<const char*>(out_.GetBufferPointer()), out_.GetSize()};
  }

 private:
  std::vector<Offset<flatbuffers::String>> Strings(const std::vector<std::string>& texts) {
    std::vector<Offset<flatbuffers::String>> strings;
    for (const std::string& text : texts) strings.push_back(out_.CreateString(text));
    return strings;
  }

  Offset<schema::IntPair> IdOf(const std::string& name) {
    const auto [node, index] = ids_.contains(name) ? ids_.at(name) : std::pair(999, 0);
    return schema::CreateIntPair(out_, node, index);
  }

  // kColumnMajor only marks the elements, as they are, as lying in that order.
  Offset<schema::FlatArray> Write(const Tensor& values) {
    std::vector<int64_t> shape(values.shape().begin(), values.shape().end());
    std::vector<uint8_t> bytes(values.data<uint8_t>(), values.data<uint8_t>() + values.bytes());
    const int8_t dtype = CodeOf(values.dtype());
    if (layout_ == Layout::kPlain)
      return schema::CreateFlatArrayDirect(out_, &shape, &bytes, dtype);
    if (layout_ == Layout::kAppended) {
      absl::StrAppend(appended_, BytesOf(values));
      return schema::CreateFlatArrayDirect(out_, &shape, nullptr, dtype, 0, nullptr, false,
                                           std::ssize(*appended_) - values.bytes(), values.bytes());
    }
    const int width = SizeOf(values.dtype());
    for (auto at = bytes.begin(); at != bytes.end(); at += width) std::reverse(at, at + width);
    shape.insert(shape.begin(), values.rank());
    Ints strides = DenseStrides(values.shape());
    for (int64_t axis = 0, stride = 1; layout_ == Layout::kColumnMajor && axis < values.rank();
         ++axis) {
      strides[axis] = std::exchange(stride, stride * values.shape()[axis]);
    }
    shape.insert(shape.end(), strides.begin(), strides.end());
    shape.insert(shape.end(), {0, 1, layout_ == Layout::kColumnMajor ? 'f' : 'c'});
    return schema::CreateFlatArrayDirect(out_, &shape, &bytes, dtype, /*byte_order=*/1);
  }

  Offset<schema::FlatVariable> Write(const TestVariable& variable) {
    const auto waits = Strings(variable.waits);
    return schema::CreateFlatVariableDirect(
        out_, IdOf(variable.name), variable.name.c_str(), CodeOf(variable.dtype), nullptr,
        variable.values ? Write(variable.values) : 0, variable.kind, &waits);
  }

  Offset<schema::FlatNode> Write(const TestNode& node) {
    std::vector<Offset<schema::IntPair>> inputs;
    for (const std::string& input : node.inputs) inputs.push_back(IdOf(input));
    std::map<std::string, std::vector<double>> lists;
    std::vector<Offset<schema::FlatProperty>> properties;
    for (const auto& [name, value] : node.attrs) {
      lists[name] = value.AsFloats();
      const std::vector<uint8_t> flag = {!lists[name].empty() && lists[name][0] != 0};
      properties.push_back(schema::CreateFlatPropertyDirect(out_, name.c_str(), &flag));
    }
    const std::vector<int64_t> integers(lists["i"].begin(), lists["i"].end());
    const std::vector<uint8_t> bools(lists["b"].begin(), lists["b"].end());
    const std::vector<int32_t> dimensions(lists["d"].begin(), lists["d"].end());
    const auto scalar =
        lists.contains("scalar") ? Write(Tensor::Scalar(kFloat64, lists["scalar"][0])) : 0;
    const int64_t number = lists.contains("number") ? node.attrs.at("number").AsInt() : 0;
    const auto waits = Strings(node.waits);
    return schema::CreateFlatNodeDirect(out_, ids_.at(node.outputs[0]).first,
                                        node.outputs[0].c_str(), node.type, number, &properties,
                                        nullptr, &inputs, &lists["t"], &integers, &bools,
                                        &dimensions, node.op.c_str(), nullptr, scalar, &waits);
  }

  const FlatModel& model_;
  Layout layout_;
  std::string* appended_;
  flatbuffers::FlatBufferBuilder out_;
  std::map<std::string, std::pair<int, int>> ids_;
};

}  // namespace

void FlatModel::AddLeaf(const std::string& name, VarType kind, const Tensor& values) {
  variables.push_back({name, kind, values.dtype(), values});
}

void FlatModel::AddInput(const std::string& name, DType dtype) {
  variables.push_back({name, VarType::Placeholder, dtype});
}

void FlatModel::AddNodes(absl::string_view text) {
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> sides = absl::StrSplit(line, " = ");
    TestNode node;
    for (const absl::string_view word : absl::StrSplit(sides.first, ' ', absl::SkipEmpty())) {
      const std::pair<std::string, std::string> output = absl::StrSplit(word, ':');
      node.outputs.push_back(output.first);
      variables.push_back(
          {output.first, VarType::Array, DTypeNamed(output.second).value_or(kFloat64)});
    }
    std::string attrs;
    for (absl::string_view word : absl::StrSplit(sides.second, ' ', absl::SkipEmpty())) {
      if (node.op.empty()) {
        node.op = std::string(word);
      } else if (absl::ConsumePrefix(&word, "^")) {
        node.waits.emplace_back(word);
      } else if (absl::StrContains(word, '=')) {
        absl::StrAppend(&attrs, " ", word);
      } else {
        node.inputs.emplace_back(word);
      }
    }
    node.attrs = testing::ParseSample(attrs, kFloat64).value().attrs;
    for (const char* logic : {"switch", "merge", "enter", "exit", "next_iteration", "loop_cond"}) {
      if (node.op == logic) node.type = OpType::Logic;
    }
    nodes.push_back(std::move(node));
  }
}

std::string FlatModel::Bytes(Layout layout, std::string* appended) const {
  return Writer(*this, layout, appended).Write();
}

Graph FlatModel::Read() const { return ReadBytes(Bytes()); }

Graph ReadBytes(std::string bytes) {
  const SharedBytes file = SharedBytes::Own(std::move(bytes));
  Graph graph = OrRefuse(ReadGraph(file, "."));
  testing::KeepSeed("samediff", file.view);
  return graph;
}

std::vector<Tensor> RunOutputs(Graph graph, const std::vector<std::string>& names,
                               const NamedTensors& fed) {
  graph.outputs.clear();
  for (const std::string& name : names) {
    graph.outputs.push_back(graph.Find(name));
    Require(graph.outputs.back() != kNoValue, "no value is named ", name);
  }
  return testing::RunPlan(graph, fed);
}

}  // namespace flatgrad::importers::samediff

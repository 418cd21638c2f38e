#include "tests/io/exports/saved.h"

#include <onnx/checker.h>

#include <cstdlib>
#include <filesystem>

#include "io/arrays/array_file.h"
#include "io/exports/onnx_export.h"
#include "io/models/model_file.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

onnx::ModelProto Parsed(const std::string& path) {
  onnx::ModelProto model;
  EXPECT_TRUE(model.ParseFromString(std::string(ReadFile(path).view)));
  return model;
}

// Terms of size 1 that cancel leave their rounding, however small the result is.
bool IsNearZero(const Tensor& got, const Tensor& wanted, double tolerance) {
  return got.type() == wanted.type() && IsFloat(got.dtype()) &&
         std::ranges::equal(got.ToDoubles(), wanted.ToDoubles(),
                            [&](double a, double b) { return std::abs(a - b) < tolerance / 10; });
}

void KeepCase(const std::string& model, const NamedTensors& fed, const NamedTensors& right) {
  const char* folder = std::getenv("FLATGRAD_SAVED_CASES");
  if (folder == nullptr) return;
  static int count = 0;
  const std::string test = ::testing::UnitTest::GetInstance()->current_test_info()->name();
  const std::string stem = absl::StrCat(folder, "/", test.substr(test.find('/') + 1), "-", count++);
  std::filesystem::copy_file(model, stem + ".onnx");
  NamedTensors arrays = fed;
  for (const auto& [name, array] : right) arrays["right:" + name] = array;
  OrRefuse(SaveArrayFile(arrays, stem + ".npz"));
}

}  // namespace

Saved::Saved(Graph graph, const NamedTensors& example) : graph_(std::move(graph)) {
  warnings = ExportOnnx(graph_, example, runtime::SessionEvaluator(), folder_.Path("out.onnx"));
  const onnx::ModelProto model = Parsed(folder_.Path("out.onnx"));
  if (model.opset_import(0).version() == 17) {  // Debian 12's libonnx knows no later one.
    EXPECT_NO_THROW(onnx::checker::check_model(model));
  }
  read = OrRefuse(LoadGraph(folder_.Path("out.onnx")));
}

void Saved::ExpectSame(const NamedTensors& fed, double tolerance) const {
  const std::vector<Tensor> wanted = RunReference(graph_, fed);
  const std::vector<Tensor> got = RunPlan(read, fed);
  NamedTensors right;
  for (size_t index = 0; index < wanted.size(); ++index) {
    const std::string& name = graph_.NameOf(graph_.outputs[index]);
    right[name] = wanted[index];
    const auto place = std::ranges::find(read.outputs, read.Find(name));
    ASSERT_NE(place, read.outputs.end()) << name;
    const Tensor& result = got[place - read.outputs.begin()];
    if (IsNearZero(result, wanted[index], tolerance)) continue;
    EXPECT_TRUE(Close(result, wanted[index], std::max(tolerance, ToleranceOf(result.dtype()))))
        << name;
  }
  KeepCase(folder_.Path("out.onnx"), fed, right);
}

int Saved::Count(absl::string_view onnx_op) const {
  return static_cast<int>(std::ranges::count(Parsed(folder_.Path("out.onnx")).graph().node(),
                                             onnx_op, &onnx::NodeProto::op_type));
}

Shape Saved::ShapeOf(absl::string_view input) const {
  return read.FindLeaf(read.Find(input))->shape.value();
}

Graph WithGradients(Graph graph, const std::vector<std::string>& wrt) {
  std::vector<runtime::Seed> seeds;
  for (const ValueId output : graph.outputs)
    seeds.push_back({graph.Append("square", {output}, "square")});
  std::vector<ValueId> values;
  values.reserve(wrt.size());
  for (const std::string& name : wrt) values.push_back(graph.Find(name));
  graph.outputs = runtime::AppendGradients(graph, seeds, values);
  return graph;
}

}  // namespace flatgrad::testing

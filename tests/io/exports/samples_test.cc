// Every op's own samples, saved as ONNX with and without their gradients.
#include <cstdlib>

#include "base/one_of.h"
#include "base/random.h"
#include "ops/language/registry.h"
#include "tests/io/exports/saved.h"
#include "tests/support/checks.h"
#include "tests/support/sample.h"

namespace flatgrad::testing {
namespace {

// Those with a sample that docs/saving-onnx.md says is refused.
bool MayBeRefused(absl::string_view op) {
  return IsOneOf(op, {"bitcast", "dequantize_gguf", "max_roi_pool", "non_max_suppression",
                      "non_max_suppression_v3", "unique"}) ||
         IsOneOf(op, {"cholesky", "eig", "log_matrix_determinant", "logdet", "lstsq", "lu",
                      "matrix_inverse", "qr", "solve", "sqrtm", "svd", "triangular_solve"}) ||
         IsOneOf(op, {"betainc", "igamma", "igammac", "random_gamma", "random_poisson", "zeta"});
}

// All samples take over a minute, so they run only when their files are kept (saved.h).
bool SweepsAll() { return std::getenv("FLATGRAD_SAVED_CASES") != nullptr; }

Graph Declared(Graph graph, const NamedTensors& fed, bool free) {
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) continue;
    const Tensor& array = fed.at(graph.NameOf(leaf.value));
    leaf.dtype = array.dtype();
    leaf.shape = free && IsFloat(array.dtype()) ? Shape(array.rank(), kAnySize) : array.shape();
  }
  return graph;
}

// Sizes that were equal stay so, since they may have to be.
NamedTensors Resized(const Saved& saved, NamedTensors fed, int64_t (*resize)(int64_t)) {
  for (auto& [name, array] : fed) {
    if (saved.read.Find(name) == kNoValue) continue;
    Shape shape = saved.ShapeOf(name);
    for (int axis = 0; axis < array.rank(); ++axis) {
      if (shape[axis] == kAnySize) shape[axis] = resize(array.shape()[axis]);
    }
    if (shape == array.shape()) continue;
    array = RandomTensor({array.dtype(), shape}, RandomKey(1, name), 0.1, 0.9);
  }
  return fed;
}

class SavedOp : public ::testing::TestWithParam<const char*> {
 protected:
  const ops::Op& op() const { return *ops::BuiltinOps().Find(GetParam()); }

  // A setting that is a float must be stored, so a refused graph is tried again with constants.
  void ForEachGraph(ops::DTypes dtypes,
                    absl::FunctionRef<void(const Graph&, const NamedTensors&, DType)> check) const {
    for (const char* text : op().samples) {
      for (int index = 0; index < kDTypeCount; ++index) {
        const auto dtype = static_cast<DType>(index);
        if ((op().dtypes & dtypes & ops::Only(dtype)) == 0) continue;
        if (!SweepsAll() && text != op().samples.front()) continue;
        const std::optional<Sample> sample = ParseSample(text, dtype);
        if (!sample) continue;
        SCOPED_TRACE(absl::StrCat("sample ", text, " in ", NameOf(dtype)));
        const auto check_both = [&](Feed feed, bool stores_all) {
          auto [graph, fed] = MakeCase(op(), op().name, *sample, feed);
          if (stores_all)
            graph.leaves[0] = {LeafKind::kConstant,
                               graph.leaves[0].value,
                               {},
                               {},
                               std::exchange(fed, {}).at("x0")};
          check(graph, fed, dtype);
          if (!IsFloat(dtype) || !Differentiable(op(), *sample, RunReference(graph, fed))) return;
          if (std::ranges::none_of(fed, [](auto& x) { return IsFloatTensor(x.second); })) return;
          SCOPED_TRACE("its gradients");
          const absl::StatusOr<Graph> gradients =
              Guarded([&, &g = graph, &f = fed] { return GradientGraph(g, f); });
          if (gradients.ok()) check(*gradients, fed, dtype);
        };
        absl::Status status = Guarded([&] { check_both(Feed::kPlain, false); });
        for (const bool stores_all : {false, op().name == "range" || op().name == "nonzero"}) {
          if (!status.ok())
            status = Guarded([&] { check_both(Feed::kMostlyConstant, stores_all); });
        }
        EXPECT_TRUE(status.ok() || MayBeRefused(op().name)) << status;
        if (HasFailure()) return;
      }
    }
  }
};

TEST_P(SavedOp, GivesTheSameResults) {
  using ops::Only;
  ForEachGraph(
      Only(kFloat16) | Only(kFloat32) | Only(kFloat64) | Only(kBool) | Only(kInt8) | Only(kInt64) |
          Only(kUInt64),
      [](const Graph& graph, const NamedTensors& fed, DType dtype) {
        Saved(Declared(graph, fed, /*free=*/false), fed).ExpectSame(fed, ToleranceOf(dtype));
      });
}

// It may refuse a size, but never gets one wrong.
TEST_P(SavedOp, IsRightForEachSizeThatItLeavesFree) {
  if (!SweepsAll() && IsOneOf(op().name, {"ctc_loss", "gru", "hardmax", "lstm", "lstmBlock",
                                          "matrix_determinant", "max_pool"})) {
    GTEST_SKIP() << "its traces for the largest sizes take seconds";
  }
  ForEachGraph(ops::Only(kFloat32), [](const Graph& graph, const NamedTensors& fed, DType) {
    const Saved saved(Declared(graph, fed, /*free=*/true), fed);
    saved.ExpectSame(fed);
    for (const auto resize :
         {+[](int64_t) { return int64_t{1}; }, +[](int64_t n) { return n + 7; }}) {
      const NamedTensors other = Resized(saved, fed, resize);
      Guarded([&] {
        // flatgrad computes nothing for an empty result, and so would skip the file's check.
        if (RunReference(graph, other)[0].size() > 0) saved.ExpectSame(other, 1e-4);
      }).IgnoreError();
    }
  });
}

std::vector<const char*> PublicOps() {
  std::vector<const char*> names;
  for (const ops::Op& op : ops::BuiltinOps().ops()) {
    if (!op.internal) names.push_back(op.name.c_str());
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Ops, SavedOp, ::testing::ValuesIn(PublicOps()),
                         [](const auto& each) { return std::string(each.param); });

}  // namespace
}  // namespace flatgrad::testing

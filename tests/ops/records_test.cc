// The tests that every op's record generates.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "io/models/fg/fg.h"
#include "ops/language/registry.h"
#include "ops/primitives/interpret.h"
#include "ops/primitives/strides.h"
#include "runtime/debug/check.h"
#include "tests/support/checks.h"
#include "tests/support/sample.h"

namespace flatgrad::testing {
namespace {

using ops::Op;

void ExpectElementwiseReference(const Op& op, const Sample& sample, const Tensor& result) {
  Tensor want = result.Clone();
  std::vector<Tensor> operands;
  for (const Tensor& input : sample.inputs) {
    const Ints strides =
        ops::BroadcastStrides(input.shape(), DenseStrides(input.shape()), result.shape());
    operands.push_back(ops::GatherStrided(input, result.shape(), strides, 0));
  }
  for (int64_t i = 0; i < result.size(); ++i) {
    std::vector<double> x;
    x.reserve(operands.size());
    for (const Tensor& operand : operands) x.push_back(operand.DoubleAt(i));
    const double y = op.reference(x);
    if (IsFloat(want.dtype())) {
      want.Set(i, y);
    } else {  // Through int64, so that it wraps.
      const Tensor wrapped = Tensor::Scalar(kInt64, y).Cast(want.dtype());
      std::copy_n(wrapped.data(), wrapped.bytes(), want.mutable_data() + i * wrapped.bytes());
    }
  }
  EXPECT_TRUE(Close(result, want, ToleranceOf(result.dtype()))) << "against the record's reference";
}

// Stated numbers need no more than 7 digits.
void ExpectStated(const std::vector<Tensor>& got, const std::vector<Tensor>& stated, DType dtype) {
  ASSERT_GE(got.size(), stated.size());
  for (size_t index = 0; index < stated.size(); ++index) {
    if (!stated[index]) continue;
    const double tolerance =
        std::max({ToleranceOf(dtype), ToleranceOf(stated[index].dtype()), 1e-6});
    EXPECT_TRUE(Close(got[index], stated[index], tolerance)) << "against stated value " << index;
  }
}

class Record : public ::testing::TestWithParam<const char*> {
 protected:
  const Op& op() const { return *ops::BuiltinOps().Find(GetParam()); }

  // Graphs may not name internal ops, so those are tested through the ops that use them.
  void ForEachSample(ops::DTypes dtypes,
                     absl::FunctionRef<void(const Sample&, DType)> check) const {
    for (const char* text : op().samples) {
      for (int index = 0; index < kDTypeCount; ++index) {
        const auto dtype = static_cast<DType>(index);
        if ((op().dtypes & dtypes & ops::Only(dtype)) == 0) continue;
        SCOPED_TRACE(absl::StrCat("sample ", text, " in ", NameOf(dtype)));
        const absl::Status status = Guarded([&] {
          if (const std::optional<Sample> sample = ParseSample(text, dtype)) check(*sample, dtype);
        });
        EXPECT_TRUE(status.ok()) << status;
        if (HasFailure()) return;
      }
    }
  }

  DType MainDType() const {
    for (const DType dtype : {kFloat32, kInt32, kInt64, kUInt8, kInt8}) {
      if ((op().dtypes & ops::Only(dtype)) != 0) return dtype;
    }
    return kBool;
  }
};

TEST_P(Record, HasADocAndAnIndependentAnswer) {
  EXPECT_STRNE(op().doc, "");
  const auto states_results = [](absl::string_view text) {
    return text.find("->") != absl::string_view::npos;
  };
  EXPECT_FALSE(op().samples.empty());
  EXPECT_TRUE(op().reference != nullptr || std::ranges::any_of(op().samples, states_results));
}

TEST_P(Record, GivesTheRightValuesPlainStridedAndFolded) {
  ForEachSample(ops::kAllTypes, [&](const Sample& sample, DType dtype) {
    const Case plain = MakeCase(op(), op().name, sample);
    const std::vector<Tensor> results =
        ExpectPlanMatchesReference(plain.graph, plain.fed, ToleranceOf(dtype));
    ExpectStated(results, sample.results, dtype);
    if (op().reference != nullptr && sample.attrs.empty())
      ExpectElementwiseReference(op(), sample, results[0]);
    for (const Feed feed : {Feed::kStrided, Feed::kMostlyConstant}) {
      const Case other = MakeCase(op(), op().name, sample, feed);
      const std::vector<Tensor> again = RunPlan(other.graph, other.fed);
      for (size_t i = 0; i < again.size(); ++i) {
        EXPECT_TRUE(Close(again[i], results[i],
                          std::max(ToleranceOf(dtype), ToleranceOf(again[i].dtype()))))
            << (feed == Feed::kStrided ? "strided" : "with constant operands");
      }
    }
  });
}

TEST_P(Record, HasAPartnerThatAgreesWithTheReference) {
  ForEachSample(ops::kFloats, [&](const Sample& sample, DType dtype) {
    Case plain = MakeCase(op(), op().name, sample);
    if (!Differentiable(op(), sample, RunPlan(plain.graph, plain.fed))) return;
    for (const Feed feed : {Feed::kPlain, Feed::kStrided}) {
      Case test = MakeCase(op(), op().name, sample, feed);
      const Graph gradient = GradientGraph(test.graph, test.fed);
      ExpectPlanMatchesReference(gradient, test.fed, 5 * ToleranceOf(dtype));
    }
    if (sample.gradients.empty()) return;
    const Graph gradient = GradientGraph(plain.graph, plain.fed, /*ones=*/true);
    std::vector<Tensor> computed = RunPlan(gradient, plain.fed);
    for (size_t index = 0; index < sample.inputs.size(); ++index) {
      if (!IsFloatTensor(sample.inputs[index]))
        computed.insert(computed.begin() + static_cast<int>(index), Tensor());
    }
    ExpectStated(computed, sample.gradients, dtype);
  });
}

TEST_P(Record, HasFirstAndSecondDerivativesThatMatchFiniteDifferences) {
  ForEachSample(ops::Only(kFloat64), [&](const Sample& sample, DType) {
    Case test = MakeCase(op(), op().name, sample);
    const std::vector<Tensor> results = RunPlan(test.graph, test.fed);
    const auto narrow = [](const Tensor& tensor) {
      return IsFloatTensor(tensor) && tensor.dtype() != kFloat64;
    };
    if (sample.kink || !Differentiable(op(), sample, results) ||
        std::ranges::any_of(results, narrow) || std::ranges::any_of(sample.inputs, narrow)) {
      return;
    }
    ExpectGradientsMatchDifferences(test.graph, test.fed);
    SCOPED_TRACE("second order");
    const Graph gradient = GradientGraph(test.graph, test.fed);
    ExpectGradientsMatchDifferences(gradient, test.fed);
  });
}

// Samples hold ties, poles and empty arrays, and those that hold NaN do give NaN.
TEST_P(Record, RaisesNoFalseAlarmInTheDebugger) {
  ForEachSample(ops::Only(MainDType()), [&](const Sample& sample, DType) {
    const Case test = MakeCase(op(), op().name, sample);
    const CheckResult result = OrRefuse(Check(test.graph, test.graph.outputs, test.fed));
    for (const Finding& fault : result.faults) EXPECT_EQ(fault.kind, "non_finite") << fault.message;
  });
}

TEST_P(Record, GivesTheSameBitsUnderEverySynonymAndAfterSaving) {
  ForEachSample(ops::Only(MainDType()), [&](const Sample& sample, DType) {
    const Case test = MakeCase(op(), op().name, sample);
    const std::vector<Tensor> results = RunPlan(test.graph, test.fed);
    std::string saved;
    WriteFg(test.graph, [&](absl::string_view bytes) { absl::StrAppend(&saved, bytes); });
    std::vector<Graph> twins = {ReadFg(SharedBytes::Own(std::move(saved)))};
    for (const char* synonym : op().synonyms)
      twins.push_back(MakeCase(op(), synonym, sample).graph);
    for (const Graph& twin : twins) {
      EXPECT_TRUE(std::ranges::equal(RunPlan(twin, test.fed), results, &Tensor::Identical));
    }
  });
}

TEST_P(Record, RefusesItsBadUsesByName) {
  for (const ops::Rejection& rejection : op().rejects) {
    SCOPED_TRACE(rejection.sample);
    const Case test = MakeCase(op(), op().name, ParseSample(rejection.sample, MainDType()).value());
    const absl::Status status = Guarded([&] { RunPlan(test.graph, test.fed); });
    EXPECT_THAT(std::string(status.message()),
                ::testing::AllOf(::testing::HasSubstr(rejection.message),
                                 ::testing::HasSubstr("node \"y0\"")));
  }
}

// Copies of `sample`, each with `extreme` in one integer attribute or at an end of one list.
std::vector<Sample> WithExtreme(const Op& op, const Sample& sample, int64_t extreme) {
  std::vector<Sample> copies;
  for (const ops::AttrSpec& spec : op.attrs) {
    if (spec.type == AttrType::kInt) copies.emplace_back(sample).attrs.Set(spec.name, extreme);
    if (spec.type != AttrType::kInts) continue;
    const Attr* given = sample.attrs.Find(spec.name);
    Ints list = given != nullptr ? given->AsInts() : Ints();
    list.resize(std::max<size_t>(list.size(), 1));
    (extreme < 0 ? list.front() : list.back()) = extreme;
    copies.emplace_back(sample).attrs.Set(spec.name, list);
  }
  for (size_t index = 0; index < sample.inputs.size(); ++index) {
    const Tensor& input = sample.inputs[index];
    if (!input || !IsInteger(input.dtype()) || input.size() == 0) continue;
    Tensor& changed = copies.emplace_back(sample).inputs[index] = input.Cast(kInt64).Clone();
    changed.mutable_data<int64_t>()[extreme < 0 ? 0 : input.size() - 1] = extreme;
  }
  return copies;
}

TEST_P(Record, AnswersOrRefusesByNameWhateverItsIntegersHold) {
  ForEachSample(ops::Only(MainDType()), [&](const Sample& sample, DType) {
    for (const int64_t extreme : {INT64_MIN, INT64_MAX}) {
      for (const Sample& changed : WithExtreme(op(), sample, extreme)) {
        const Case test = MakeCase(op(), op().name, changed);
        const absl::Status status = Guarded([&] { RunPlan(test.graph, test.fed); });
        if (status.ok()) continue;
        EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
        EXPECT_THAT(std::string(status.message()), ::testing::HasSubstr("node \"y0\""));
      }
    }
  });
}

std::vector<const char*> PublicOps() {
  std::vector<const char*> names;
  for (const Op& op : ops::BuiltinOps().ops()) {
    if (!op.internal) names.push_back(op.name.c_str());
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Ops, Record, ::testing::ValuesIn(PublicOps()),
                         [](const auto& param) { return std::string(param.param); });

}  // namespace
}  // namespace flatgrad::testing

// Recurrences that depart from the usual cells, against their definitions.
#include "tests/ops/families/plan_check.h"

namespace flatgrad::runtime {
namespace {

using Names = std::vector<std::string>;
using Recurrent = PlanCheck;

TEST_F(Recurrent, EveryActivationAndLimitRunsAsOneStepEachWay) {
  struct Kind {
    const char* op;
    int64_t gates;
    Attrs attrs;
  };
  const std::vector<double> alphas = {0.3, 0.6, 0.9};
  for (Kind kind : {
           Kind{"rnn", 1, {{"activations", Names{"Softplus", "ThresholdedRelu"}}}},
           {"rnn", 1, {{"activations", Names{"Relu", "LeakyRelu"}}, {"clip", 0.7}}},
           {"gru", 3, {{"activations", Names{"HardSigmoid", "Elu", "Softsign", "Affine"}}}},
           {"gru", 3, {{"linear_before_reset", 1}, {"clip", 0.7}}},
           {"lstm", 4, {{"cell_clip", 0.4}, {"input_forget", true}}},
           {"lstm",
            4,
            {{"activations",
              Names{"HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Relu", "Elu"}},
             {"clip", 1.1}}},
       }) {
    SCOPED_TRACE(kind.op + kind.attrs.ToString());
    kind.attrs.Set("direction", "bidirectional");
    kind.attrs.Set("activation_alpha", alphas);
    const int64_t width = kind.gates * 19;
    Feed("x", Random({4, 3, 5}));
    Feed("w", Random({2, width, 5}));
    Feed("r", Random({2, width, 19}, 0.3));
    Feed("b", Random({2, 2 * width}));
    Feed("lengths", Tensor::FromInts({kInt32, {3}}, {4, 0, 2}));
    Feed("h", Random({2, 3, 19}));
    Names wrt = {"x", "w", "r", "b", "h"};
    Names results = {"y", "y_h"};
    if (kind.gates == 4) {
      wrt.insert(wrt.end(), {Feed("c", Random({2, 3, 19})), Feed("p", Random({2, 3 * 19}))});
      results.emplace_back("y_c");
      builder_.AddNode(kind.op, {"x", "w", "r", "b", "lengths", "h", "c", "p"}, {"y", "y_h", "y_c"},
                       kind.attrs);
    } else {
      builder_.AddNode(kind.op, {"x", "w", "r", "b", "lengths", "h"}, {"y", "y_h"}, kind.attrs);
    }
    const Names kernels = Check(results, wrt);
    EXPECT_EQ(std::ranges::count(kernels, "recurrence"), 2);
    EXPECT_EQ(std::ranges::count(kernels, "recurrence_bp"), 2);
  }
}

}  // namespace
}  // namespace flatgrad::runtime

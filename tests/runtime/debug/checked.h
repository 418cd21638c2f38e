// Writes small graphs in a line or two, and checks them.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/refusal.h"
#include "runtime/debug/check.h"
#include "tests/support/checks.h"

namespace flatgrad {
inline void PrintTo(const Finding& finding, std::ostream* out) {
  *out << finding.kind << " " << finding.node << ": " << finding.message;
}
}  // namespace flatgrad

namespace flatgrad::testing {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

inline Tensor Floats(const std::vector<double>& values) {
  return Tensor::FromDoubles({kFloat32, {std::ssize(values)}}, values);
}

// "x y: z = multiply x y; w = add z 0.5: w" is the inputs, the nodes and the outputs. A word that
// is a number is a constant, and "_" is left out. `attrs` go to the nodes of their names.
inline Graph Written(absl::string_view text, const std::string& name = "",
                     const std::map<std::string, Attrs>& attrs = {}) {
  const auto words = [](absl::string_view part) {
    std::vector<absl::string_view> list = absl::StrSplit(part, ' ', absl::SkipEmpty());
    std::ranges::replace(list, absl::string_view("_"), absl::string_view());
    return list;
  };
  const std::vector<absl::string_view> parts = absl::StrSplit(text, ':');
  GraphBuilder builder(name);
  absl::flat_hash_set<absl::string_view> numbers;
  for (const absl::string_view input : words(parts[0])) builder.Input(input);
  for (const absl::string_view line : absl::StrSplit(parts[1], ';')) {
    const std::pair<absl::string_view, absl::string_view> sides = absl::StrSplit(line, '=');
    const std::vector<absl::string_view> outputs = words(sides.first);
    const std::vector<absl::string_view> call = words(sides.second);
    for (const absl::string_view word : call) {
      double number = 0;
      if (absl::SimpleAtod(word, &number) && numbers.insert(word).second) {
        builder.Constant(word, Tensor::Scalar(kFloat32, number));
      }
    }
    const auto found = attrs.find(std::string(outputs[0]));
    builder.AddNode(call[0], absl::MakeSpan(call).subspan(1), outputs,
                    found == attrs.end() ? Attrs() : found->second);
  }
  for (const absl::string_view output : words(parts[2])) builder.Output(output);
  return Built(std::move(builder));
}

inline CheckResult Checked(const Graph& graph, const NamedTensors& inputs,
                           const CheckOptions& options = {}) {
  const absl::StatusOr<CheckResult> result =
      Check(graph, graph.losses.empty() ? graph.outputs : graph.losses, inputs, options);
  EXPECT_TRUE(result.ok()) << result.status();
  return result.value_or(CheckResult());
}

// Each as "KIND NODE".
inline std::vector<std::string> Listed(const std::vector<Finding>& findings) {
  std::vector<std::string> list;
  for (const Finding& finding : findings) list.push_back(finding.kind + " " + finding.node);
  return list;
}

// The one fault, which its reproduction must show too.
inline Finding OnlyFault(const Graph& graph, const NamedTensors& inputs,
                         const CheckOptions& options = {}) {
  const CheckResult result = Checked(graph, inputs, options);
  EXPECT_EQ(result.faults.size(), 1) << result.Text();
  if (result.faults.empty()) return {};
  const Finding& fault = result.faults[0];
  if (fault.kind != "mismatch" && fault.reproduction) {
    EXPECT_EQ(Listed(Checked(*fault.reproduction, {}, {.ieee = options.ieee}).faults),
              Listed({fault}));
  }
  return fault;
}

}  // namespace flatgrad::testing

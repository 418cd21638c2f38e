// Small graphs written as lines of text, and sessions of them.
#pragma once

#include <set>

#include "absl/strings/str_split.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/session.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {

using Words = std::vector<absl::string_view>;

inline Words WordsOf(absl::string_view text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

// "y z = op a b". An input "_" is left out, and one like "#2" or "$0.5" is an int64 or a float64.
struct Line {
  Line(const char* words, Attrs given = {}) : text(words), attrs(std::move(given)) {}
  const char* text;
  Attrs attrs;
};

inline Graph Function(const char* name, const char* inputs, const std::vector<Line>& lines,
                      const char* outputs, std::vector<Graph> functions = {}) {
  GraphBuilder builder(name);
  for (const absl::string_view input : WordsOf(inputs)) builder.Input(input);
  std::set<std::string> numbers;
  for (const Line& line : lines) {
    const Words sides = absl::StrSplit(line.text, '=');
    Words operands = WordsOf(sides[1]);
    for (absl::string_view& operand : operands) {
      if (operand == "_") {
        operand = "";
      } else if ((operand[0] == '#' || operand[0] == '$') && numbers.emplace(operand).second) {
        builder.Constant(operand, Tensor::Scalar(operand[0] == '#' ? kInt64 : kFloat64,
                                                 std::stod(std::string(operand.substr(1)))));
      }
    }
    builder.AddNode(operands[0], absl::MakeSpan(operands).subspan(1), WordsOf(sides[0]),
                    line.attrs);
  }
  for (const absl::string_view output : WordsOf(outputs)) builder.Output(output);
  for (Graph& function : functions) builder.AddFunction(std::move(function));
  return Built(std::move(builder));
}

inline Tensor Real(double value) { return Tensor::Scalar(kFloat64, value); }
inline Tensor Count(double value) { return Tensor::Scalar(kInt64, value); }
inline Tensor Random(Shape shape, uint64_t key = 1) {
  return RandomTensor({kFloat64, std::move(shape)}, key, -1, 1);
}

inline std::unique_ptr<runtime::Session> Open(const Graph& graph) {
  return OrRefuse(runtime::Session::Create(std::make_shared<Graph>(graph), graph.outputs));
}

}  // namespace flatgrad::testing
